"""However a session ends, its code stops, all that it held is released, and its client is told why."""

import contextlib
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

from arenad.client import KernelFault, SessionClosed, SessionLost, SessionTimeout, Totals
from fixtures.harness import PYTHON, TESTS, Daemon, MiB, mappings, wait_for, wait_until_quiet
from fixtures.kernels import assert_device_works, assert_session_works, backend, compile_common, launch, source_for

HELD = 256 * MiB


class Witness:
    """Asks the OS about the daemon's process: before a session, while it holds its things, and after."""

    def __init__(self, daemon, device):
        assert_device_works(daemon.client, device)
        self.device, self.process, self.scratch = device, daemon.process, daemon.scratch
        self.rss = self.process.memory_info().rss

    def libraries(self):
        return [line for line in mappings(self.process) if "/module-" in line]

    def files(self):
        return [*self.scratch.glob("module-*"), *self.scratch.glob("pocl/*/*/program.bc")]

    def sees_it_held(self):
        assert self.process.memory_info().rss - self.rss > HELD * 0.9
        assert self.files()
        assert bool(self.libraries()) == (backend(self.device) == "cpu")

    def sees_it_released(self):
        assert self.process.memory_info().rss - self.rss < HELD * 0.05
        assert (self.libraries(), self.files()) == ([], [])
        wait_until_quiet(self.process)


@pytest.fixture(scope="module")
def daemon(state):
    with Daemon(state, {"timeouts": {"keepalive": "4s"}}) as daemon:
        yield daemon
        assert daemon.client.status().restarts == 0


@pytest.fixture
def witness(daemon, device):
    return Witness(daemon, device)


def hold(session, witness):
    session.alloc(HELD, np.uint8).fill(1)
    module, out = compile_common(session), session.alloc(1, np.int32)
    launch(session, module, "poke", out, np.int64(0))
    witness.sees_it_held()
    return module, out


def assert_all_is_back(daemon, witness, session_id, reason):
    event = daemon.ending_of(session_id)
    assert (event["reason"], event["device"]) == (reason, witness.device)
    assert event["peer"].startswith("127.0.0.1:")
    assert event["reclaimed"].items() >= {"buffers": 2, "buffer_bytes": HELD + 4, "modules": 1, "files": 1}.items()
    witness.sees_it_released()
    assert daemon.client.status().totals == Totals(0, 0, 0, 0)
    assert_device_works(daemon.client, witness.device)


@contextlib.contextmanager
def hanging_client(daemon, witness):
    command = [PYTHON, "-m", "fixtures.hold_and_hang", daemon.address, witness.device]
    with psutil.Popen(command, cwd=TESTS, stdout=subprocess.PIPE, text=True) as process:
        try:
            session_id = int(process.stdout.readline())
            daemon.wait_until_running()
            witness.sees_it_held()
            yield process, session_id
        finally:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()


def test_close_has_released_everything_when_it_returns(daemon, device, witness):
    with daemon.client.session(device) as session:
        _, out = hold(session, witness)
    witness.sees_it_released()
    assert_all_is_back(daemon, witness, session.id, "close")
    with pytest.raises(SessionClosed):
        out.download()


def test_launch_timeout_stops_the_kernel_and_releases_everything(daemon, device, witness):
    with daemon.client.session(device) as session:
        module, out = hold(session, witness)
        with pytest.raises(SessionTimeout, match=r"launch timeout of 200 ms.*2 buffers \(256\.0 MiB\) and 1 module"):
            launch(session, module, "endless", out, timeout=0.2)
    assert_all_is_back(daemon, witness, session.id, "launch_timeout")


def test_idle_timeout_releases_everything_without_the_client(daemon, device, witness):
    with daemon.client.session(device, idle=2) as session:
        _, out = hold(session, witness)
        assert_all_is_back(daemon, witness, session.id, "idle_timeout")
        with pytest.raises(SessionTimeout, match=r"idle timeout of 2 s.*256\.0 MiB"):
            out.download()


def test_lifetime_stops_the_kernel_and_releases_everything(daemon, device, witness):
    with daemon.client.session(device, lifetime=3) as session:
        module, out = hold(session, witness)
        with pytest.raises(SessionTimeout, match="lifetime of 3 s"):
            launch(session, module, "endless", out, timeout=150)
    assert_all_is_back(daemon, witness, session.id, "session_timeout")


def test_fault_releases_everything(daemon, device, witness):
    with daemon.client.session(device) as session:
        module, _ = hold(session, witness)
        with pytest.raises(KernelFault, match=r"'wild' used a null pointer.*256\.0 MiB"):
            launch(session, module, "wild", np.int64(0))
    assert_all_is_back(daemon, witness, session.id, "fault")


def test_killed_client_has_its_kernel_stopped_and_everything_released(daemon, witness):
    with hanging_client(daemon, witness) as (process, session_id):
        process.kill()
        assert_all_is_back(daemon, witness, session_id, "disconnect")


def test_silent_client_loses_everything_and_learns_why_when_it_wakes(daemon, witness):
    with hanging_client(daemon, witness) as (process, session_id):
        process.suspend()
        assert_all_is_back(daemon, witness, session_id, "disconnect")
        process.resume()
        told = process.stdout.readline()
    assert told.startswith("SessionLost") and "stopped answering pings" in told


@pytest.mark.linux
def test_shutdown_stops_the_kernel_and_releases_everything_before_the_process_ends(start_daemon, device):
    config = {"backends": [backend(device)]}
    daemon = start_daemon(config, command=[sys.executable, TESTS / "doubles/lingering_daemon.py"])
    witness = Witness(daemon, device)
    with hanging_client(daemon, witness) as (process, session_id):
        daemon.supervisor.send_signal(signal.SIGUSR1)
        assert process.stdout.readline().startswith("SessionLost: the daemon is shutting down")
    assert daemon.ending_of(session_id)["reason"] == "shutdown"
    assert wait_for(lambda: daemon.events("stopped"), "the shutdown")[0]["all_released"]
    witness.sees_it_released()


def test_sigterm_tells_every_client_and_the_next_daemon_works(start_daemon, device):
    daemon = start_daemon({"backends": [backend(device)]})
    witness = Witness(daemon, device)
    with daemon.client.session(device) as idle, hanging_client(daemon, witness) as (process, session_id):
        assert daemon.stop() == 0
        assert process.stdout.readline().startswith("SessionLost: the daemon is shutting down")
        with pytest.raises(SessionLost, match="shutting down"):
            idle.alloc(1, np.uint8)
    assert daemon.ending_of(session_id)["reclaimed"]["buffer_bytes"] == HELD + 4
    assert not witness.process.is_running() and not witness.scratch.exists()
    start_daemon({"backends": [backend(device)], "listen": daemon.address})
    assert_device_works(daemon.client, device)


@pytest.mark.slow
@pytest.mark.linux
def test_default_keepalive_drops_a_silent_peer_within_20_s_and_keeps_a_quiet_one(start_daemon):
    daemon = start_daemon()
    with daemon.client.session("cpu:0") as quiet, daemon.connect() as client, client.session("cpu:0") as unused:
        nap = quiet.compile("#include <unistd.h>\nint nap(int seconds) { return sleep(seconds); }").kernel("nap")
        with hanging_client(daemon, Witness(daemon, "cpu:0")) as (process, session_id), ThreadPoolExecutor() as pool:
            # This call is quiet while it waits for the device, and then while it runs: five of the client's pings.
            call = pool.submit(nap.launch, [np.int32(30)], timeout=60, returns=np.int32)
            process.suspend()
            assert daemon.ending_of(session_id, seconds=20)["reason"] == "disconnect"
            assert call.result() == 0
        assert_session_works(unused)


def test_every_later_call_raises_the_error_that_ended_the_session(daemon, device):
    with daemon.client.session(device) as session:
        module, out = compile_common(session), session.alloc(1, np.int32)
        with pytest.raises(SessionTimeout) as first:
            launch(session, module, "endless", out, timeout=0.05)
        calls = [out.download, out.free, module.unload, lambda: module.kernel("add"), lambda: session.compile("")]
        for call in [*calls, lambda: session.alloc(1, np.int32), lambda: session.batch().__enter__()]:
            with pytest.raises(SessionTimeout) as later:
                call()
            assert str(later.value) == str(first.value)


def test_waiting_for_the_device_does_not_count_and_the_other_session_is_untouched(daemon, device):
    client = daemon.client
    with client.session(device) as hog, client.session(device) as patient, ThreadPoolExecutor() as pool:
        module, kept = compile_common(patient), patient.upload(np.arange(4, dtype=np.int32))
        hang = pool.submit(launch, hog, compile_common(hog), "endless", hog.alloc(1, np.int32), timeout=3)
        daemon.wait_until_running()
        launch(patient, module, "poke", kept, np.int64(0), timeout=1)
        assert isinstance(hang.exception(), SessionTimeout)
        assert kept.download().tolist() == [7, 1, 2, 3]


def test_session_can_copy_compile_and_end_while_another_hangs(daemon, device):
    client = daemon.client
    with ThreadPoolExecutor() as pool, client.session(device) as hog:
        hang = pool.submit(launch, hog, compile_common(hog), "endless", hog.alloc(1, np.int32), timeout=150)
        daemon.wait_until_running()
        with client.session(device) as other:
            assert other.upload(np.int32(5)).download() == 5
            assert other.compile(source_for(device, f"K(k{time.time_ns()})(void) {{}}")).kernels
        with client.session(device, lifetime=1) as queued, pytest.raises(SessionTimeout, match="lifetime"):
            launch(queued, compile_common(queued), "poke", queued.alloc(1, np.int32), np.int64(0))
        assert [status.id for status in client.status().sessions] == [hog.id]
        assert not hang.done()
    assert isinstance(hang.exception(), SessionClosed)
    daemon.wait_until_empty()


def test_sessions_run_side_by_side_in_the_daemons_own_process(daemon, device):
    process, all_open = daemon.process, threading.Barrier(17)
    assert_device_works(daemon.client, device)
    children = set(process.children())

    def work(seed):
        with daemon.client.session(device) as session:
            assert_session_works(session, seed)
            all_open.wait(60)
            all_open.wait(60)

    with ThreadPoolExecutor(16) as pool:
        results = pool.map(work, range(16))
        all_open.wait(60)
        totals, during = daemon.client.status().totals, set(process.children())
        all_open.wait(60)
        list(results)
    assert totals.sessions == 16 and during <= children


@pytest.mark.parametrize("work", ["batch", "benchmark"])
def test_long_batch_or_benchmark_gives_way_to_other_sessions(daemon, work):
    def batch():
        with hog.batch():
            for _ in range(10_000):
                nap.launch()

    with ThreadPoolExecutor() as pool, daemon.client.session("cpu:0") as hog:
        nap = hog.compile("#include <unistd.h>\nvoid nap(void) { usleep(100000); }").kernel("nap")
        busy = pool.submit(batch if work == "batch" else lambda: nap.benchmark(min_samples=10_000))
        daemon.wait_until_running()
        assert_device_works(daemon.client, "cpu:0")
        assert not busy.done()
    daemon.wait_until_empty()
