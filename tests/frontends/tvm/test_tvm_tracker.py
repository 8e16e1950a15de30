"""The daemon at TVM's own tracker."""

import json
import signal
import subprocess
import sys

import pytest

from fixtures.harness import TESTS, wait_for
from fixtures.tvm_rpc.stock import Tracker, address_of, connect, error_of, load, load_tvm

pytestmark = [pytest.mark.linux, pytest.mark.slow]


@pytest.fixture(scope="module")
def tracker():
    with Tracker() as tracker:
        yield tracker


def claim(tracker, key):
    """Asks for a slot, and does not go there. Gives its host, port and key."""
    base, session = load_tvm().rpc.base, tracker.session()
    base.sendjson(session._sock, [base.TrackerCode.REQUEST, key, "", 1])
    return base.recvjson(session._sock)[1]


def test_metaschedule_tunes_a_matrix_multiply_with_every_trial_valid(start_tvm, tracker):
    daemon = start_tvm({"key": "tuned", "tracker": tracker.address})
    tracker.wait_for_free("tuned", 1)
    command = [sys.executable, TESTS / "fixtures/tvm_rpc/metaschedule.py", str(tracker.port), "tuned", "8"]
    printed = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    trials = json.loads(printed.splitlines()[-1])
    # MetaSchedule records a failed trial as 1e10 seconds.
    assert len(trials) == 8 and all(len(times) == 2 and 0 < min(times) <= max(times) < 10 for times in trials)
    daemon.wait_until_empty()
    status = daemon.client.status()
    assert (status.restarts, sum(status.endings.values())) == (0, 8)


def test_slot_is_offered_again_however_its_session_ends(start_tvm, tracker):
    daemon = start_tvm({"key": "board", "tracker": tracker.address}, timeouts={"launch": "200ms"})
    tracker.wait_for_free("board", 1)
    (server,) = [server for server in tracker.session().summary()["server_info"] if server["key"] == "server:board"]
    assert server["addr"] == ["127.0.0.1", address_of(daemon).port]
    for function in ("greet", "endless", "crash"):
        remote = tracker.session().request("board", session_timeout=0)
        assert tracker.free("board") == 0
        called = load(remote, "by_hand.so")[function]
        called() if function == "greet" else error_of(called)
        del remote, called
        tracker.wait_for_free("board", 1)
    assert connect(daemon, "board").cpu().exist and tracker.free("board") == 1


def test_key_from_the_tracker_works_once_and_one_that_is_never_used_is_replaced(start_tvm, tracker):
    daemon = start_tvm({"key": "once", "tracker": tracker.address, "custom_addr": "localhost"})
    host, _, used = claim(tracker, "once")
    assert host == "localhost" and connect(daemon, used).cpu().exist
    assert "cannot find server that matches" in error_of(connect, daemon, used)
    abandoned = claim(tracker, "once")[2]
    tracker.wait_for_free("once", 1)
    assert "cannot find server that matches" in error_of(connect, daemon, abandoned)


def test_daemon_registers_again_after_either_side_restarts(start_tvm):
    tracker = Tracker()
    daemon = start_tvm({"key": "again", "tracker": tracker.address})
    wait_for(lambda: daemon.events("tracker_unreachable"), "a warning")
    with tracker:
        tracker.wait_for_free("again", 1)
        daemon.process.send_signal(signal.SIGKILL)
        wait_for(lambda: len(daemon.events("tracker_joined")) == 2, "the next daemon to register")
        tracker.wait_for_free("again", 1)
        held = tracker.session().request("again", max_retry=1)
    with tracker:
        wait_for(lambda: len(daemon.events("tracker_joined")) == 3, "the daemon to register again")
        assert tracker.free("again") == 0  # Its session has outlived the tracker.
        del held
        tracker.wait_for_free("again", 1)
        assert tracker.session().request("again", max_retry=1).cpu().exist
        assert daemon.stop() == 0
        tracker.wait_for_free("again", 0)
