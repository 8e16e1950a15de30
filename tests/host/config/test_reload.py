"""SIGHUP: what a running daemon takes from its config, and what it refuses."""

import json
import signal

import numpy as np
import pytest

from arenad.client import AuthError, QuotaExceeded, ServerBusy, SessionTimeout, connect
from fixtures.harness import MiB, wait_for
from fixtures.instance import Instance
from fixtures.kernels import assert_device_works, assert_session_works, compile_common, launch

pytestmark = [pytest.mark.slow, pytest.mark.linux]


@pytest.fixture
def instance(tmp_path):
    return Instance(tmp_path / "instance")


def reload(daemon, changes=None, *, expect="reloaded", process=None):
    """`changes` are sections that replace the config's, or the file's whole text. Returns the awaited event."""
    file = daemon.log_file.with_name("config.yaml")
    if changes is not None:
        file.write_text(changes if isinstance(changes, str) else json.dumps(json.loads(file.read_text()) | changes))
    before = len(daemon.events(expect))
    (process or daemon.supervisor).send_signal(signal.SIGHUP)
    return wait_for(lambda: daemon.events(expect)[before:], expect)[0]


def restart(daemon):
    before = len(daemon.events("serving"))
    daemon.process.kill()
    wait_for(lambda: daemon.events("serving")[before:], "the next daemon", 120)


def join(daemon, bundle):
    return connect(daemon.address, bundle=bundle, timeout=30)


def test_limits_and_timeouts_change_and_open_sessions_go_on(start_daemon):
    daemon = start_daemon({"limits": {"sessions": 1}})
    client, boot_id = daemon.client, daemon.boot_id
    with client.session("cpu:0") as old:
        kept = old.upload(np.full(4 * MiB, 7, np.uint8))
        limits = {"sessions": 2, "session_memory": "1MiB", "device_memory": "6MiB"}
        event = reload(daemon, {"limits": limits, "timeouts": {"launch": "50ms"}})
        assert set(event["changed"]) == {"timeouts.launch", *(f"limits.{key}" for key in limits)}
        with client.session("cpu:0") as new:
            with pytest.raises(ServerBusy, match="limit of 2"):
                client.session("cpu:0")
            with pytest.raises(QuotaExceeded, match="session_memory"):
                new.alloc(2 * MiB, np.uint8)
            with pytest.raises(SessionTimeout, match="50 ms"):
                launch(new, compile_common(new), "endless", new.alloc(1, np.int32))
        with pytest.raises(QuotaExceeded, match=r"6\.0 MiB.*device_memory"):
            old.alloc(3 * MiB, np.uint8)
        assert (kept.download() == 7).all()
    assert daemon.boot_id == boot_id


def test_limits_on_compiles_change(start_daemon):
    daemon = start_daemon()
    reload(daemon, {"limits": {"binary_size": 100, "compile_workers": 1}})
    with daemon.client.session("cpu:0") as session:
        with pytest.raises(QuotaExceeded, match="binary_size"):
            compile_common(session)
        reload(daemon, {"limits": {}})
        assert_session_works(session)


def test_session_limit_can_rise_far_past_the_one_at_the_start(start_daemon):
    daemon = start_daemon({"limits": {"sessions": 1}})
    reload(daemon, {"limits": {"sessions": 300}})
    sessions = [daemon.client.session("cpu:0") for _ in range(300)]
    reload(daemon, {"limits": {"sessions": 1}})
    assert daemon.client.status().totals.sessions == len(sessions)


def test_log_level_changes_for_open_sessions_too(start_daemon):
    def is_busy():
        try:
            daemon.client.session("cpu:0").close()
        except ServerBusy:
            return True
        return False

    daemon = start_daemon()
    with daemon.client.session("cpu:0"):
        reload(
            daemon,
            {"log": {"level": "warning"}, "limits": {"sessions": 1}, "guard": "off"},
            expect="reload_needs_restart",
        )
        wait_for(is_busy, "the reload")
        ended = len(daemon.events("session_ended"))
    assert len(daemon.events("session_ended")) == ended
    with daemon.client.session("cpu:0") as session:
        reload(daemon, {"log": {"level": "info"}})
    assert daemon.ending_of(session.id)["reason"] == "close"


def test_tokens_come_and_go_and_a_removed_holders_session_goes_on(start_daemon, instance):
    daemon = instance.serve(start_daemon)
    with join(daemon, instance.places.bundle("client")) as client, client.session("cpu:0") as session:
        instance.run("token", "add", "alice")
        instance.run("token", "remove", "client")
        with pytest.raises(AuthError, match="reload"):
            join(daemon, instance.places.bundle("alice"))
        assert reload(daemon, process=daemon.process)["changed"] == ["tokens"]
        join(daemon, instance.places.bundle("alice")).close()
        with pytest.raises(AuthError, match="refused the token"):
            client.session("cpu:0")
        assert_session_works(session)


def test_removed_token_opens_no_session_on_a_stream_that_it_has_kept(start_daemon, instance):
    daemon = instance.serve(start_daemon)
    with join(daemon, instance.places.bundle("client")) as client:
        with client.session("cpu:0"):
            instance.run("token", "add", "alice")
            instance.run("token", "remove", "client")
            reload(daemon, process=daemon.process)
        with pytest.raises(AuthError, match="refused the token"):
            client.session("cpu:0")
    assert len(daemon.events("session_opened")) == 1


def test_renewed_certificate_is_served_at_once_and_an_expired_one_is_refused(start_daemon, instance):
    instance.redate(-9, 3)
    daemon = instance.serve(start_daemon)
    assert daemon.events("certificate_expiring")
    with daemon.client.session("cpu:0") as session:
        instance.redate(-9, -1)
        assert "expired" in reload(daemon, expect="reload_refused")["why"]
        daemon.connect().close()
        instance.redate(3, 9)
        assert reload(daemon)["changed"] == ["certificates"]
        with pytest.raises(AuthError, match="not valid yet"):
            daemon.connect()
        instance.run("cert", "renew")
        reload(daemon)
        daemon.connect().close()
        assert_session_works(session)


def test_certificate_is_renewed_while_mutual_tls_waits_for_a_restart(start_daemon, instance):
    daemon = instance.serve(start_daemon)
    instance.run("cert", "renew")
    tls = instance.settings()["tls"] | {"client_ca": str(instance.places.ca)}
    assert reload(daemon, {"tls": tls})["changed"] == ["certificates"]
    assert daemon.events("reload_needs_restart")[0]["keys"] == ["tls.client_ca"]
    daemon.connect().close()


def test_nothing_is_taken_from_a_bad_config_and_the_old_one_outlasts_a_restart(start_daemon, instance):
    daemon = instance.serve(start_daemon, limits={"sessions": 5})
    reload(daemon, good := instance.settings(limits={"sessions": 1}))
    instance.run("token", "add", "alice")
    wanted = good | {"limits": {"sessions": 9}}
    for wrong, words in [
        (wanted | {"lisen": 1}, "Did you mean 'listen'"),
        (wanted | {"auth": {"tokens": "missing.yaml"}}, "cannot read the tokens file"),
        (wanted | {"tls": good["tls"] | {"key": str(instance.places.ca_key)}}, "belong together"),
        (wanted | {"tls": None, "listen": "192.0.2.1:1"}, "not a loopback address"),
    ]:
        assert words in reload(daemon, json.dumps(wrong), expect="reload_refused")["why"]
    for empty in ("", "# only its first line\n"):
        assert "empty" in reload(daemon, empty, expect="reload_refused")["why"]
    for path in (instance.places.key, instance.places.tokens):
        path.write_text("damaged")
    restart(daemon)
    with daemon.client.session("cpu:0"), pytest.raises(ServerBusy, match="limit of 1"):
        daemon.client.session("cpu:0")
    with pytest.raises(AuthError, match="token"):
        join(daemon, instance.places.bundle("alice"))


def test_keys_that_need_a_restart_are_named_and_keep_their_values(start_daemon, instance):
    daemon = instance.serve(start_daemon)
    changes = {"listen": "127.0.0.2:0", "guard": "off", "tls": None, "timeouts": {"keepalive": 5, "idle": 500}}
    assert reload(daemon, changes)["changed"] == ["timeouts.idle"]
    (named,) = daemon.events("reload_needs_restart")
    assert set(named["keys"]) == {"listen", "guard", "timeouts.keepalive", "tls.cert", "tls.key"}
    restart(daemon)
    first, second = daemon.events("serving")
    assert all(first[key] == second[key] for key in ("address", "metrics", "guarded", "tls"))
    assert_device_works(daemon.client, "cpu:0")
