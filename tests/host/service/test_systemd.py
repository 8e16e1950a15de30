"""`arenad init`, `arenad service` and the shipped unit, under a real systemd. Each test leaves the service running."""

import contextlib
import json
import re
import subprocess

import pytest

from fixtures.harness import ROOT, wait_for
from fixtures.systemd.booted import boot

pytestmark = [pytest.mark.linux, pytest.mark.slow, pytest.mark.timeout(600)]

CONFIG, BUNDLE, UNIT = "/etc/arenad/arenad.yaml", "/etc/arenad/client.bundle", "/etc/systemd/system/arenad.service"


@pytest.fixture(scope="module")
def fresh(tmp_path_factory):
    with boot(tmp_path_factory.mktemp("machine")) as machine:
        # In place of NVIDIA's, which notes who ran it.
        loader = machine.path("/usr/local/sbin/nvidia-modprobe")
        loader.write_text('#!/bin/sh\necho "$(id -u) $*" >/run/nvidia-modprobe\n')
        loader.chmod(0o755)
        yield machine


@pytest.fixture(scope="module")
def machine(fresh):
    # With the umask of a hardened root, under which no other account could enter the folder.
    fresh.run("sh", "-c", "umask 077 && arenad init --host gpu1.test")
    installed = service(fresh, "install")
    assert "cpu:0" in installed.stdout and "opencl:0" in installed.stdout and not installed.stderr
    return fresh


def service(machine, *arguments, **options):
    return machine.run("arenad", "service", *arguments, **options)


def status(machine, *options):
    return json.loads(machine.run("arenad", "status", "--json", *options).stdout)


def tune(machine, *arguments, bundle=BUNDLE):
    return machine.run("python", "/opt/tests/tuner.py", bundle, *arguments).stdout


@contextlib.contextmanager
def endless_session(machine):
    command = machine.command("python", "/opt/tests/tuner.py", BUNDLE, "hold")
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as client:
        try:
            wait_for(lambda: [s for s in status(machine)["sessions"] if s["state"] == "running"], "a launch", 90)
            yield client
        finally:
            client.kill()


@contextlib.contextmanager
def changed(machine, path, text):
    """As an editor that replaces the file, which leaves it to root alone."""
    file = machine.path(path)
    original = file.read_text()
    file.unlink()
    file.touch(0o600)
    file.write_text(text)
    try:
        yield
    finally:
        file.write_text(original)


def wait_for_restart(machine, old_pid):
    def replaced():
        return machine.show("arenad", "MainPID") != old_pid and machine.show("arenad", "SubState") == "running"

    wait_for(replaced, "systemd to restart the service", 120)


def test_install_explains_a_missing_config_and_changes_nothing(fresh):
    assert "arenad init --instance early" in service(fresh, "install", "--instance", "early", status=2).stderr
    assert "arenad-early" not in fresh.path("/etc/passwd").read_text()
    assert "not installed" in service(fresh, "start", "--instance", "early", status=1).stderr
    assert "sudo" in service(fresh, "install", user="alice", status=1).stderr


def test_service_is_ready_enabled_and_unprivileged(machine):
    daemon = status(machine)
    assert all(device["guarded"] for device in daemon["devices"])
    assert machine.show("arenad", "UnitFileState") == "enabled"
    assert machine.show("arenad", "StatusText").endswith("at 0.0.0.0:7451")
    process = machine.run("ps", "-o", "user=,supgrp=", daemon["pid"]).stdout
    assert re.split(r"[\s,]+", process.strip())[0] == "arenad" and "video" in process and "render" in process
    assert machine.path("/run/nvidia-modprobe").read_text() == "0 -u -c 0\n"
    shown = json.loads(service(machine, "status", "--json").stdout)
    assert (shown["state"], shown["config"], str(shown["pid"])) == (
        "running",
        CONFIG,
        machine.show("arenad", "MainPID"),
    )


def test_kernels_compile_and_run_and_the_journal_has_json(machine):
    tune(machine, "work", "cpu:0", "opencl:0")
    wait_for(lambda: len(machine.events("arenad", "session_ended")) >= 2, "the journal")
    assert all(json.loads(line)["event"] for line in machine.journal("arenad"))


def test_kernel_can_write_only_to_the_services_own_folders(machine):
    machine.run("install", "-d", "-m777", "/srv/open", "/home/open")
    paths = ["/var/lib/arenad/file", "/srv/open/file", "/home/open/file", CONFIG]
    assert tune(machine, "attempt", *paths).split() == paths[:1]


def test_secrets_are_for_the_service_alone_and_stay_so_through_renewal(machine):
    machine.run("arenad", "cert", "renew")
    machine.run("arenad", "token", "add", "bob")
    for name in ("arenad.yaml", "server.key", "tokens.yaml"):
        assert machine.can_read("arenad", f"/etc/arenad/{name}") and not machine.can_read(
            "alice", f"/etc/arenad/{name}"
        )
    for name in ("ca.key", "admin.bundle", "client.bundle", "bob.bundle"):
        assert not machine.can_read("arenad", f"/etc/arenad/{name}")
    machine.run("systemctl", "reload", "arenad")
    bob = ("arenad", "status", "--bundle", "/etc/arenad/bob.bundle")
    wait_for(lambda: machine.run(*bob, status=None).returncode == 0, "the new token to work", 60)


def test_reload_takes_a_good_config_and_refuses_a_bad_one(machine):
    good, boot_id = machine.path(CONFIG).read_text(), status(machine)["boot_id"]
    with changed(machine, CONFIG, good + "limits: {source_size: 10}\nguard: off\n"):
        assert "guard" in service(machine, "reload").stderr
        machine.path(CONFIG).write_text(good + "limts: {}\n")
        assert "Did you mean 'limits'" in service(machine, "reload", status=2).stderr
        assert "Did you mean 'limits'" in service(machine, "restart", status=2).stderr
        machine.path(CONFIG).write_text(good.replace("server.pem", "tokens.yaml"))
        assert "keeps its old settings" in service(machine, "reload", status=2).stderr
        machine.path(CONFIG).write_text(good.replace("server.key", "/var/lib/arenad/server.key"))
        assert "the service can change" in service(machine, "reload", status=1).stderr
        assert "QuotaExceeded" in machine.run("python", "/opt/tests/tuner.py", BUNDLE, "work", "cpu:0", status=1).stderr
    service(machine, "reload")
    tune(machine, "work", "cpu:0")
    assert status(machine)["boot_id"] == boot_id


def test_killed_service_is_restarted(machine):
    pid = machine.show("arenad", "MainPID")
    machine.run("kill", "-KILL", pid)
    wait_for_restart(machine, pid)
    tune(machine, "work", "cpu:0")


def test_watchdog_spares_a_live_supervisor_and_replaces_a_frozen_one(machine):
    override = machine.path(f"{UNIT}.d/watchdog.conf")
    override.parent.mkdir()
    override.write_text("[Service]\nWatchdogSec=6\n")
    machine.run("systemctl", "daemon-reload")
    service(machine, "restart")
    pid = machine.show("arenad", "MainPID")

    def fed_for():
        moments = ("WatchdogTimestampMonotonic", "ActiveEnterTimestampMonotonic")
        fed, began = (int(machine.show("arenad", moment)) for moment in moments)
        return (fed - began) / 1e6

    wait_for(lambda: fed_for() > 6, "the watchdog to be fed for longer than its period", 60)
    override.unlink()
    machine.run("kill", "-STOP", pid)
    wait_for_restart(machine, pid)
    assert machine.show("arenad", "NRestarts") == "1"
    assert "Watchdog timeout" in machine.run("journalctl", "-u", "arenad").stdout
    machine.run("systemctl", "daemon-reload")
    service(machine, "restart")


def test_instances_keep_apart_and_install_warns_of_a_device_that_the_account_lacks(machine):
    boot_id, second = status(machine)["boot_id"], ("--instance", "gpu1")
    machine.run("arenad", "init", *second)
    driver = next(machine.path("/etc/OpenCL/vendors").iterdir())
    driver.chmod(0o600)
    try:
        warning = service(machine, "install", *second).stderr
    finally:
        driver.chmod(0o644)
    assert "fewer devices" in warning and "opencl:0" in warning
    assert [device["id"] for device in status(machine, *second)["devices"]] == ["cpu:0"]
    assert not machine.can_read("arenad", "/etc/arenad/gpu1/server.key")
    assert not machine.can_read("arenad-gpu1", "/etc/arenad/server.key")
    service(machine, "uninstall", *second)
    assert status(machine)["boot_id"] == boot_id


def test_failed_start_says_why_and_is_not_retried(machine):
    machine.path("/srv/clash 100%.yaml").write_text("listen: 127.0.0.1:7451\nbackends: [cpu]\nguard: off\n")
    clash = ("--instance", "clash")
    assert "7451" in service(machine, "install", *clash, "--config", "/srv/clash 100%.yaml", status=1).stderr
    shown = json.loads(service(machine, "status", *clash, "--json", status=1).stdout)
    assert shown["state"] in ("failed", "stopped") and shown["config"] == "/srv/clash 100%.yaml"
    service(machine, "uninstall", *clash)
    assert "arenad" not in machine.run("systemctl", "--failed").stdout


@pytest.mark.parametrize(("folder", "why"), [("/root", "sandbox hides"), ("/srv/closed", "may not enter /srv/closed")])
def test_install_explains_an_interpreter_out_of_the_accounts_reach(machine, folder, why):
    unit = machine.path(UNIT).read_text()
    machine.run("install", "-d", "-m700", folder)
    machine.run("cp", "-a", "/opt/arenad", f"{folder}/venv")
    refusal = machine.run(f"{folder}/venv/bin/python", "-m", "arenad.cli", "service", "install", status=1).stderr
    assert why in refusal and "venv /opt/arenad" in refusal
    assert machine.path(UNIT).read_text() == unit


def test_unit_is_the_shipped_one_and_is_valid_and_little_exposed(machine):
    assert machine.path(UNIT).read_text() == (ROOT / "deploy/arenad.service").read_text()
    verdict = machine.run("systemd-analyze", "verify", UNIT)
    assert verdict.stdout + verdict.stderr == ""
    exposure = float(
        re.search(
            r"exposure level.*: ([\d.]+)", machine.run("systemd-analyze", "security", "--offline=yes", UNIT).stdout
        )[1]
    )
    print(f"exposure: {exposure}")
    assert exposure <= 4.0
    # As systemd has worked them out, since other settings imply these.
    harmless = {
        "DevicePolicy": "auto",
        "DeviceAllow": "",
        "PrivateDevices": "no",
        "PrivateUsers": "no",
        "ProcSubset": "all",
    }
    assert {name: machine.show("arenad", name) for name in harmless} == harmless


def test_stop_tells_clients_and_leaves_nothing_running(machine):
    with endless_session(machine) as client:
        service(machine, "stop")
        assert "shutting down" in client.communicate(timeout=60)[0]
    assert (machine.show("arenad", "Result"), machine.show("arenad", "ExecMainStatus")) == ("success", "0")
    assert wait_for(lambda: machine.events("arenad", "stopped"), "the journal")[-1]["all_released"]
    assert not machine.run("ps", "-u", "arenad", "-o", "pid=", status=1).stdout
    assert not list(machine.path("/var/lib/arenad/run").iterdir())
    assert "stopped" in service(machine, "status", status=1).stdout
    service(machine, "start")


def test_install_and_uninstall_can_be_repeated_and_keep_the_users_files(machine):
    def files():
        return {path: path.read_bytes() for path in machine.path("/etc/arenad").rglob("*") if path.is_file()}

    before, pid = files(), machine.show("arenad", "MainPID")
    service(machine, "install")
    assert f"Would delete {UNIT}" in service(machine, "uninstall", "--dry-run").stdout
    assert machine.show("arenad", "MainPID") == pid
    service(machine, "uninstall")
    assert "not installed" in service(machine, "uninstall").stdout
    assert machine.show("arenad", "LoadState") == "not-found"
    assert not list(machine.path("/etc/systemd/system").rglob("arenad.service"))
    assert not machine.run("ps", "-u", "arenad", "-o", "pid=", status=1).stdout
    service(machine, "install")
    assert files() == before and status(machine)["devices"]
