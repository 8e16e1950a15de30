"""Watching and steering a daemon: holders, `arenad end`, and metrics."""

import http.client
import json
import os
import select
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families

from arenad.client import AuthError, InvalidArgument, SessionLost, SessionTimeout, connect
from arenad.server import system
from arenad.shared.address import Address
from fixtures.harness import ARENAD, TOKEN, MiB, clean_environment, wait_for
from fixtures.instance import Instance, arenad
from fixtures.kernels import assert_device_works, compile_common, launch
from fixtures.sweeps import MODES, assert_each_has_its_status, candidate, problem

pytestmark = pytest.mark.slow
METRICS = {"metrics": {"listen": "127.0.0.1:0"}}
HOSTILE = 'a\x1b[2J\x9b\u202e\n{"event": "stopped"} [red]%s'


@pytest.fixture
def instance(tmp_path):
    return Instance(tmp_path / "instance", "--mutual")


def metrics_address(daemon):
    where = Address.parse(daemon.events("serving")[0]["metrics"])
    return where.host, where.port


def scrape(daemon):
    """Each series' value, by its name and its labels' values."""
    connection = http.client.HTTPConnection(*metrics_address(daemon), timeout=60)
    connection.request("GET", "/metrics")
    families = text_string_to_metric_families(connection.getresponse().read().decode())
    return {(s.name.removeprefix("arenad_"), *s.labels.values()): s.value for f in families for s in f.samples}


def test_holder_is_shown_and_an_operator_ends_the_session_and_its_kernel(start_daemon, instance):
    instance.run("token", "add", "alice")
    daemon = instance.serve(start_daemon, log={"level": "debug"})
    as_admin = ["--address", daemon.address, "--bundle", instance.places.bundle("admin")]
    with (
        ThreadPoolExecutor() as pool,
        connect(daemon.address, bundle=instance.places.bundle("alice"), timeout=30) as alice,
        alice.session("cpu:0") as session,
    ):
        call = pool.submit(launch, session, compile_common(session), "endless", session.alloc(1, np.int32), timeout=150)
        assert daemon.wait_until_running().holder == "alice"
        assert "alice@127.0.0.1:" in arenad("status", *as_admin)
        assert json.loads(arenad("status", "--json", *as_admin))["sessions"][0]["holder"] == "alice"
        assert "has ended" in arenad("end", session.id, "--reason", "maintenance", *as_admin)
        with pytest.raises(SessionLost, match=r"admin, at 127.0.0.1:\d+, ended this session: 'maintenance'.*1 buffer"):
            call.result()
    ending = daemon.ending_of(session.id)
    assert (ending["reason"], ending["holder"]) == ("operator", "alice")
    assert f"no session {session.id} is open" in arenad("end", session.id, *as_admin, status=1)
    assert_device_works(daemon.client, "cpu:0")
    assert not any(instance.bundle(name).token in daemon.log_file.read_text() for name in ("admin", "alice"))


def test_idle_client_learns_who_ended_its_session_and_another_boots_number_ends_nothing(daemon):
    with daemon.client.session("cpu:0") as session:
        with pytest.raises(InvalidArgument, match="no session"):
            daemon.client.end_session(session.id, boot_id="an earlier one")
        daemon.client.end_session(daemon.client.status().sessions[0])
        with pytest.raises(SessionLost, match=r"default, at .* ended this session\."):
            session.alloc(1, np.uint8)


def test_administrators_status_finds_the_daemon_with_no_options(start_daemon, tmp_path, monkeypatch):
    monkeypatch.setattr(system, "is_administrator", lambda: True)
    monkeypatch.setattr(system, "machine_config_root", lambda: tmp_path)
    instance = Instance(tmp_path / "arenad")
    daemon = instance.serve(start_daemon)
    instance.altered_bundle("admin", address=daemon.address)  # as if `init` had known the port
    assert daemon.boot_id in arenad("status")
    assert daemon.boot_id in arenad("status", "--address", daemon.address)
    assert "cannot read the bundle" in arenad("status", "--instance", "gpu7", status=1)


def test_named_tokens_replace_the_state_folders_and_join_the_variables(start_daemon, instance, tmp_path):
    daemon = start_daemon({"auth": {"tokens": str(instance.places.tokens)}}, state=tmp_path / "state")
    for token in (TOKEN, instance.bundle().token):
        connect(daemon.address, token=token, timeout=30).close()
    with pytest.raises(AuthError):  # What the file holds is no way in.
        connect(daemon.address, token=instance.places.tokens.read_text().split()[-1], timeout=30)
    assert not (tmp_path / "state" / "token").exists()


def test_clients_text_stays_text_in_the_log_and_in_what_others_are_told(daemon):
    with daemon.client.session("cpu:0") as session:
        daemon.client.end_session(session.id, reason=HOSTILE + "x" * 100_000)
        with pytest.raises(SessionLost) as told:
            session.alloc(1, np.uint8)
    assert str(told.value).isprintable() and len(str(told.value)) < 400
    assert daemon.ending_of(session.id)["detail"].isprintable() and not daemon.events("stopped")


def test_metrics_count_what_happened_and_survive_a_restart(start_daemon):
    daemon = start_daemon(METRICS)
    client, at_first = daemon.client, scrape(daemon)
    with ThreadPoolExecutor() as pool, client.session("cpu:0") as hog, client.session("cpu:0") as patient:
        patient.upload(np.ones(MiB, np.uint8)).download()
        figures = scrape(daemon)
        assert (figures["sessions", "cpu:0"], figures["held_bytes", "cpu:0"]) == (2, MiB)
        module, out = compile_common(patient), patient.alloc(1, np.float32)
        call = pool.submit(launch, hog, compile_common(hog), "endless", hog.alloc(1, np.int32), timeout=3)
        daemon.wait_until_running()
        launch(patient, module, "add", out, out, out, np.int32(1))
        with pytest.raises(SessionTimeout):
            call.result()
    with pytest.raises(AuthError):
        connect(daemon.address, token="wrong", timeout=30)
    with pytest.raises(InvalidArgument):
        client.session(HOSTILE)
    daemon.wait_until_empty()

    figures = scrape(daemon)
    assert figures.keys() == at_first.keys()
    expected = {
        ("sessions", "cpu:0"): 0,
        ("held_bytes", "cpu:0"): 0,
        ("sessions_opened_total", "cpu:0"): 2,
        ("teardowns_total", "cpu:0", "close"): 1,
        ("teardowns_total", "cpu:0", "launch_timeout"): 1,
        ("reclaimed_bytes_total", "cpu:0"): MiB + 8,
        ("stop_seconds_count", "cpu:0"): 1,
        ("teardown_seconds_count", "cpu:0"): 2,
        ("refusals_total", "token"): 1,
        ("restarts_total",): 0,
    }
    assert expected.items() <= figures.items()
    assert figures["device_wait_seconds_sum", "cpu:0"] > 0 and figures["device_wait_seconds_count", "cpu:0"] >= 2
    assert all(MiB < figures["network_bytes_total", way] < 2 * MiB for way in ("received", "sent"))

    daemon.process.kill()
    wait_for(lambda: daemon.events("serving")[1:], "the next daemon", 120)
    assert scrape(daemon)["restarts_total",] == 1


def test_metrics_count_a_sweeps_hangs_and_crashes_apart_from_sessions(start_daemon):
    daemon = start_daemon(METRICS)
    at_first, candidates = scrape(daemon), [candidate(status) for status in MODES]
    assert_each_has_its_status(list(daemon.client.sweep(candidates=candidates, **problem("cpu:0"))), candidates)
    daemon.wait_until_empty()

    figures = scrape(daemon)
    assert figures.keys() == at_first.keys()
    assert {key: value for key, value in figures.items() if value and key[0].endswith("teardowns_total")} == {
        ("teardowns_total", "cpu:0", "close"): 1,
        ("candidate_teardowns_total", "cpu:0", "close"): 2,
        ("candidate_teardowns_total", "cpu:0", "launch_timeout"): 1,
        ("candidate_teardowns_total", "cpu:0", "fault"): 1,
    }
    assert figures["stop_seconds_count", "cpu:0"] == 1
    assert figures["teardown_seconds_count", "cpu:0"] == 5


def test_log_does_not_say_that_the_client_closed_a_candidate(start_daemon):
    daemon = start_daemon({"log": {"level": "debug"}})
    list(daemon.client.sweep(candidates=[candidate("ok")], **problem("cpu:0")))
    [session] = wait_for(lambda: daemon.events("session_ended"), "the sweep's end")

    assert session["detail"] == "the client closed the session."
    assert [event["detail"] for event in daemon.events("candidate_ended")] == ["the sweep was done with the candidate."]


def test_bad_or_silent_scrapers_harm_nothing(start_daemon):
    daemon = start_daemon(METRICS)
    boot_id, threads = daemon.boot_id, daemon.process.num_threads()
    for request in (b"\x16\x03\x01\xff\r\n\r\n", b"POST /metrics HTTP/1.1\r\n\r\n", b"GET /other HTTP/1.0\r\n\r\n"):
        with socket.create_connection(metrics_address(daemon), 60) as connection:
            connection.sendall(request)
            assert b"arenad_sessions" not in connection.makefile("rb").read()
    silent = [socket.create_connection(metrics_address(daemon), 60) for _ in range(24)]
    assert daemon.process.num_threads() <= threads + 20
    assert scrape(daemon)["sessions", "cpu:0"] == 0  # once the first of them have been dropped
    for connection in silent:
        connection.close()
    assert daemon.boot_id == boot_id


def test_metrics_port_in_use_is_a_clear_error(start_daemon):
    with socket.create_server(("127.0.0.1", 0)) as holder, pytest.raises(AssertionError, match="cannot serve metrics"):
        start_daemon({"metrics": {"listen": f"127.0.0.1:{holder.getsockname()[1]}"}})


@pytest.mark.linux
def test_watch_redraws_a_table_on_a_terminal(daemon):
    terminal, far_end = os.openpty()
    env, shown = clean_environment(ARENAD_TOKEN=TOKEN, TERM="xterm", COLUMNS=200), bytearray()

    def shows(text):
        shown.extend(os.read(terminal, 1 << 16) if select.select([terminal], [], [], 0.1)[0] else b"")
        return text in shown

    with subprocess.Popen(
        [*ARENAD, "status", "--watch", "--address", daemon.address], stdout=far_end, env=env
    ) as watch:
        try:
            wait_for(lambda: shows(b"0 sessions"), "the first table", 60)
            with daemon.client.session("cpu:0"):
                wait_for(lambda: shows(b"default@127.0.0.1"), "the session's row", 60)
            assert b"\x1b[2K" in shown  # It erases the old table, and does not scroll.
        finally:
            watch.kill()
            os.close(terminal)
            os.close(far_end)
