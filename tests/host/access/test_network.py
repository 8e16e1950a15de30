"""A daemon and its clients on two hosts: network namespaces, joined by one link and to nothing else."""

import contextlib
import json
import os
import secrets
import select
import subprocess
import sys
import time

import psutil
import pytest

from fixtures.harness import ARENAD, ROOT, TESTS, TOKEN, Daemon, MiB, clean_environment, wait_for
from fixtures.instance import NO_TOKEN, Instance
from fixtures.needs import need, need_program

pytestmark = [pytest.mark.slow, pytest.mark.linux]
# These exist inside the two namespaces only. The certificate names the first.
SERVER, SERVER_ALIAS, CLIENT = "192.0.2.1", "192.0.2.2", "192.0.2.100"
PROXIES = {name: None for name in os.environ if name.lower().endswith("_proxy")}


def ip(*arguments):
    subprocess.run(["ip", *arguments], check=True, timeout=60)


class Host:
    def __init__(self, role):
        self.name = f"arenad-{role}-{secrets.token_hex(4)}"
        self.prefix = ["ip", "netns", "exec", self.name]

    def ip(self, *arguments):
        ip("-n", self.name, *arguments)

    def start(self, *command, **env):
        env = clean_environment(**PROXIES, PYTHONPATH=TESTS, **env)
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        return subprocess.Popen([*self.prefix, *command], env=env, text=True, **pipes)

    def run(self, *command, status=0, **env):
        with running(self.start(*command, **env)) as process:
            said = process.communicate(timeout=150)[0]
        assert process.returncode == status and "Traceback" not in said, said
        return said


@contextlib.contextmanager
def running(process):
    with process:
        try:
            yield process
        finally:
            process.kill()


@contextlib.contextmanager
def cut_off(host):
    host.ip("link", "set", "wire", "down")
    try:
        yield time.monotonic()
    finally:
        host.ip("link", "set", "wire", "up")


class FarDaemon(Daemon):
    def __init__(self, host, state, config, env=NO_TOKEN):
        super().__init__(state, config, env, command=(*host.prefix, *ARENAD, "serve"))

    def connect(self):
        """This process has no route to it."""


@pytest.fixture(scope="module")
def hosts():
    need_program("ip", "iproute2")
    need(os.geteuid() == 0, "iproute2, and root to use it")
    server, client = Host("server"), Host("client")
    with contextlib.ExitStack() as stack:
        for host in (server, client):
            ip("netns", "add", host.name)
            stack.callback(ip, "netns", "delete", host.name)
        server.ip("link", "add", "wire", "type", "veth", "peer", "name", "wire", "netns", client.name)
        for host, address in ((server, SERVER), (server, SERVER_ALIAS), (client, CLIENT)):
            host.ip("address", "add", f"{address}/24", "dev", "wire")
            for link in ("lo", "wire"):
                host.ip("link", "set", link, "up")
        yield server, client


@pytest.fixture(scope="module")
def client(hosts):
    return hosts[1]


@pytest.fixture(scope="module")
def instance(tmp_path_factory):
    return Instance(tmp_path_factory.mktemp("instance"), "--host", SERVER, "--mutual")


@pytest.fixture(scope="module")
def stranger(tmp_path_factory):
    return Instance(tmp_path_factory.mktemp("stranger"), "--host", SERVER, "--port", 7452)


@pytest.fixture(scope="module")
def far(hosts, state, instance):
    with FarDaemon(hosts[0], state, instance.settings(listen="0.0.0.0:7451")) as daemon:
        yield daemon


def refusal(client, *options, **env):
    return client.run(*ARENAD, "status", *options, status=1, **env)


def test_client_with_the_bundle_tunes_over_tls(far, client, instance):
    said = client.run(sys.executable, ROOT / "examples/tune_saxpy.py", ARENAD_BUNDLE=instance.places.bundle("client"))
    assert "UNROLL=0: SessionTimeout" in said and "UNROLL=3: KernelFault" in said and "Best: UNROLL=" in said
    assert {(event["holder"], event["peer"].partition(":")[0]) for event in far.events("session_opened")} == {
        ("client", CLIENT)
    }


def test_no_token_is_refused(far, client, instance, tmp_path):
    options = ["--address", f"{SERVER}:7451"]
    for part in ("ca", "cert", "key"):
        (tmp_path / part).write_text(getattr(instance.bundle(), part))
        options += [f"--{part}", tmp_path / part]
    assert "needs a token, and this client has none" in refusal(client, *options)


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("token", "refused the token from the bundle"),
        ("ca", "its certificate is not signed by the CA from the bundle"),
        ("host", f"its certificate is not for the host name '{SERVER_ALIAS}'"),
        ("no-certificate", "needs a client certificate, and this client has none"),
        ("foreign-certificate", "refused this client's certificate: it is not from the CA"),
        ("expired-certificate", "refused this client's certificate: it expired on"),
        ("foreign-key", "key is not the key of its certificate"),
        ("plain", "uses TLS, and this client sent plain text"),
    ],
)
def test_client_with_one_thing_wrong_is_told_which(far, client, instance, stranger, fault, words):
    other = stranger.bundle()
    changes = {
        "token": {"token": other.token},
        "ca": {"ca": other.ca},
        "host": {"address": f"{SERVER_ALIAS}:7451"},
        "no-certificate": {"cert": None, "key": None},
        "foreign-certificate": {"cert": other.cert, "key": other.key},
        "expired-certificate": {"cert": instance.redated(instance.bundle().cert.encode(), -9, -1).decode()},
        "foreign-key": {"key": other.key},
        "plain": {"ca": None, "cert": None, "key": None},
    }
    assert words in refusal(client, "--bundle", instance.altered_bundle(fault, **changes[fault]))


def test_expired_certificate_is_named_on_both_sides(hosts, client, state, stranger):
    stranger.redate(-9, -1)
    with FarDaemon(hosts[0], state, stranger.settings(listen="0.0.0.0:7452")) as daemon:
        assert "its certificate has expired" in refusal(client, "--bundle", stranger.places.bundle("client"))
        assert daemon.events("certificate_expired")


def test_plain_text_needs_the_opt_in_and_a_tls_client_does_not_fall_back_to_it(hosts, client, state, instance):
    address = f"{SERVER}:7453"
    assert "tls.allow_plaintext" in hosts[0].run(
        *ARENAD, "serve", "--listen", address, status=2, ARENAD_STATE_DIR=state
    )
    config = {"listen": address, "backends": "cpu", "tls": {"allow_plaintext": True}}
    with FarDaemon(hosts[0], state, config, env=None):
        bundle = instance.altered_bundle("for-plain", address=address, token=TOKEN)
        assert "it answers in plain text" in refusal(client, "--bundle", bundle)
        assert "cpu:0" in client.run(*ARENAD, "status", "--address", address, ARENAD_TOKEN=TOKEN)


DOWNLOAD_FOR_EVER = """
import sys
from arenad.client import connect
with connect(bundle=sys.argv[1]) as client, client.session("cpu:0") as idle, client.session("cpu:0") as busy:
    buffer = busy.alloc(64 << 20, "u1")
    buffer.download()
    print(idle.id, busy.id, flush=True)
    for _ in range(1000):
        buffer.download()
"""


def test_cutting_the_link_in_the_middle_of_a_download_frees_every_session(far, client, instance):
    """Pings then queue up behind data that will never be sent."""
    with running(client.start(sys.executable, "-c", DOWNLOAD_FOR_EVER, instance.places.bundle("client"))) as tuner:
        idle, busy = map(int, tuner.stdout.readline().split())
        with cut_off(client) as cut:
            assert far.ending_of(busy, seconds=20)["reason"] == far.ending_of(idle)["reason"] == "disconnect"
            print(f"released {time.monotonic() - cut:.1f} s after the cut")


def test_cutting_the_link_frees_the_arena_within_20_s(far, hosts, client, instance):
    def status():
        return json.loads(hosts[0].run(*ARENAD, "status", "--json", "--bundle", instance.places.bundle("admin")))

    def next_line():
        assert select.select([tuner.stdout], [], [], 90)[0], "the client says nothing"
        return tuner.stdout.readline()

    bundle = instance.places.bundle("client")
    script = [sys.executable, "-m", "fixtures.hold_and_hang", f"{SERVER}:7451", "cpu:0", bundle]
    with running(client.start(*script)) as tuner:
        session = int(next_line())
        before = wait_for(lambda: [s for s in [status()] if s["sessions"][0]["state"] == "running"], "the launch", 60)[
            0
        ]
        held = psutil.Process(before["pid"]).memory_info().rss
        with cut_off(client) as cut:
            ending = far.ending_of(session, seconds=20)
            print(f"released {time.monotonic() - cut:.1f} s after the cut")
            assert next_line().startswith("SessionLost: the connection")
            print(f"the client knew after {time.monotonic() - cut:.1f} s")
    assert ending["reason"] == "disconnect" and ending["reclaimed"]["buffer_bytes"] >= 256 * MiB
    assert psutil.Process(before["pid"]).memory_info().rss < held - 200 * MiB
    after = status()
    assert (after["boot_id"], after["sessions"]) == (before["boot_id"], [])
