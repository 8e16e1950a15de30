"""However a TVM client's session ends, its code stops, all that it held is released, and it is told why."""

import signal
import struct
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from fixtures.harness import TESTS, MiB, clean_environment, wait_for, wait_until_quiet
from fixtures.tvm_rpc import raw
from fixtures.tvm_rpc.stock import address_of, connect, empty, error_of, load, module_file, tensor

pytestmark = pytest.mark.linux


def footprint(daemon):
    process = daemon.process
    files = [path for path in daemon.scratch.rglob("*") if path.is_file()]
    libraries = [line for line in daemon.mappings() if "/module-" in line]
    return {"files": files, "libraries": libraries, "handles": process.num_fds()}


@pytest.mark.slow
def test_hundred_clients_that_time_out_or_are_killed_leave_nothing(start_tvm):
    daemon = start_tvm()
    boot_id = daemon.boot_id

    def run_clients(count):
        arguments = address_of(daemon).port, module_file("by_hand.so"), count
        command = [sys.executable, TESTS / "fixtures/tvm_rpc/victim.py", *map(str, arguments)]
        subprocess.run(command, check=True, env=clean_environment(TVM_USE_RUNTIME_LIB=1))
        daemon.wait_until_empty()
        wait_until_quiet(daemon.process)

    load(connect(daemon), "by_hand.so")  # The worker's start would take the first client's time.
    run_clients(4)
    before, rss, mappings = footprint(daemon), daemon.rss(), len(daemon.mappings())
    threads = daemon.process.num_threads()
    run_clients(100)

    endings = daemon.events("session_ended")[-100:]
    assert [ending["reason"] for ending in endings].count("session_timeout") == 25
    assert {ending["reason"] for ending in endings} == {"session_timeout", "disconnect"}
    # On an overloaded machine a client can time out before it holds everything.
    assert sum((e["reclaimed"]["buffer_bytes"], e["reclaimed"]["modules"]) == (64 * MiB, 1) for e in endings) >= 90
    wait_for(lambda: footprint(daemon) == before, "the files and handles to go")
    assert not before["libraries"]
    assert daemon.rss() < rss + 16 * MiB
    assert len(daemon.mappings()) < mappings + 25  # libc keeps a few threads' stacks.
    assert daemon.process.num_threads() <= threads + 2
    assert daemon.boot_id == boot_id


@pytest.mark.parametrize("function", ["endless", "last_hangs", "all_hang"])
def test_endless_function_is_stopped_and_its_client_gets_tvms_own_error(daemon, function):
    bystander = tensor(np.arange(4), connect(daemon).cpu())
    load(connect(daemon), "by_hand.so")
    remote = connect(daemon, timeout=1)
    kept = empty((MiB,), remote.cpu())
    message = error_of(load(remote, "by_hand.so")[function])
    assert message.startswith("RPCSessionTimeoutError") and "lifetime of 1 s" in message and "4.0 MiB" in message
    assert error_of(remote.remove, "by_hand.so") == error_of(kept.numpy) == message  # as MetaSchedule tidies up
    wait_until_quiet(daemon.process)
    assert bystander.numpy().tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("function", "cause"),
    [("crash", "null pointer"), ("last_crashes", "null pointer"), ("overrun", "past the end of argument 1")],
)
def test_crash_costs_one_session(daemon, function, cause):
    bystander = tensor(np.arange(4), connect(daemon).cpu())
    remote = connect(daemon)
    message = error_of(load(remote, "by_hand.so")[function], 0, empty((5,), remote.cpu(), "int32"))
    assert f"KernelFault: kernel '{function}'" in message and cause in message
    wait_until_quiet(daemon.process)
    assert bystander.numpy().tolist() == [0, 1, 2, 3]


def test_workspaces_are_charged_and_released(daemon):
    rss, remote = daemon.rss(), connect(daemon)
    load(remote, "by_hand.so")["hog"](256 * MiB)
    assert daemon.rss() < rss + 64 * MiB  # The module was dropped.
    hog = load(remote, "by_hand.so")["hog"]
    hog(256 * MiB)
    assert daemon.rss() > rss + 200 * MiB
    del remote, hog
    daemon.wait_until_empty()
    assert daemon.rss() < rss + 64 * MiB


def test_servers_own_deadlines_hold_and_a_longer_session_timeout_raises_the_launch_timeout(start_tvm):
    daemon = start_tvm(timeouts={"launch": "100ms", "launch_max": "300ms", "idle": "2s"})
    assert "launch timeout of 100 ms" in error_of(load(connect(daemon), "by_hand.so")["endless"])
    assert "launch timeout of 300 ms" in error_of(load(connect(daemon, timeout=60), "by_hand.so")["endless"])
    idle = connect(daemon)
    daemon.wait_until_empty()
    message = error_of(idle.download, "anything")
    assert message.startswith("RPCSessionTimeoutError") and "idle timeout of 2 s" in message


def test_client_is_not_idle_while_it_waits_for_a_call(start_tvm):
    module_file("by_hand.so")  # Building it would count as idle.
    remote = connect(start_tvm(timeouts={"idle": "1s"}))
    timer = load(remote, "by_hand.so").time_evaluator("echo", remote.cpu(), repeat=1, cooldown_interval_ms=1500)
    assert len(timer(1).results) == 1 and remote.listdir(".") == "by_hand.so"


def test_client_that_comes_back_late_with_a_large_file_is_told_of_its_timeout_but_keeps_nobody_out(start_tvm):
    daemon = start_tvm(limits={"connections": 2})
    ousted, late = connect(daemon, timeout=2), connect(daemon, timeout=2)
    late.upload(bytearray(1), "first")  # From now on an upload is one packet.
    daemon.wait_until_empty()
    time.sleep(1.5)  # longer than a connection is kept after any other ending
    assert connect(daemon).cpu().exist
    assert error_of(late.upload, bytearray(32 * MiB), "second").startswith("RPCSessionTimeoutError")
    assert error_of(ousted.download, "anything").startswith("RPCSessionTimeoutError")


def test_evaluator_that_would_take_hours_shares_the_device_and_ends_with_its_client(daemon):
    with raw.Raw(daemon) as client:
        module = client.load("a.so", module_file("by_hand.so").read_bytes())
        numbers = map(raw.integer, (1, 0, 1, 1, 1 << 30, 100, 0, 1, 0))
        timer = client.call(
            "runtime.RPCTimeEvaluator", raw.pointer(module, 73), raw.text("echo"), *numbers, raw.text("")
        )
        client.socket.sendall(raw.packet(raw.CALL, struct.pack("<Q", timer) + raw.values(raw.NONE)))
        session = daemon.wait_until_running()
        assert load(connect(daemon), "by_hand.so")["echo"](5) == 5
    assert daemon.ending_of(session.id)["reason"] == "disconnect"


def test_operator_and_shutdown_tell_the_client(start_tvm):
    daemon = start_tvm()
    ended, running = connect(daemon), raw.Raw(daemon)
    daemon.client.end_session(daemon.client.status().sessions[0].id)
    assert "SessionLost: " in error_of(ended.download, "anything")
    endless = running.function(running.load("a.so", module_file("by_hand.so").read_bytes()), "all_hang")
    with ThreadPoolExecutor() as pool, running:
        message = pool.submit(error_of, running.call, endless)
        daemon.wait_until_running()
        assert daemon.stop() == 0
        assert "SessionLost: the daemon is shutting down" in message.result()
    assert daemon.events("stopped")[0]["all_released"]


def test_with_no_guard_a_hang_is_answered_and_the_next_daemon_has_the_same_port(start_tvm):
    daemon = start_tvm(guard="off", timeouts={"launch": "200ms", "grace": "100ms"})
    address, remote = address_of(daemon), connect(daemon)
    load(remote, "by_hand.so")["exchange"](empty((8,), remote.cpu(), "int32"))  # Its threads end without a guard.
    message = error_of(load(remote, "by_hand.so")["all_hang"])
    assert message.startswith("RPCSessionTimeoutError") and "the daemon restarts to stop it" in message
    wait_for(lambda: len(daemon.events("serving")) == 2, "the next daemon")
    daemon.process.send_signal(signal.SIGKILL)
    wait_for(lambda: len(daemon.events("serving")) == 3, "the third daemon")
    assert address_of(daemon) == address
    assert load(connect(daemon), "by_hand.so")["echo"](5) == 5


def test_client_beyond_the_session_limit_is_told(start_tvm):
    daemon = start_tvm(limits={"sessions": 1})
    first = connect(daemon)
    assert "ServerBusy: the daemon already serves its limit of 1" in error_of(connect, daemon)
    del first
    daemon.wait_until_empty()
    assert connect(daemon).cpu().exist
