"""However a session ends, its kernel stops and the driver has everything back."""

import contextlib
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

from arenad.client import KernelFault, SessionLost, SessionTimeout
from fixtures.gpus import REAL
from fixtures.harness import TESTS, MiB, wait_for
from fixtures.kernels import assert_device_works, compile_common, launch
from fixtures.sweeps import MODES, assert_each_has_its_status, candidate, problem

pytestmark = [pytest.mark.slow]
HELD = 256 * MiB


def hold(session):
    session.alloc(HELD, np.uint8).fill(1)
    return compile_common(session), session.alloc(1, np.int32)


@contextlib.contextmanager
def hanging_client(daemon):
    command = [sys.executable, "-m", "fixtures.hold_and_hang", daemon.address, "cuda:0"]
    with psutil.Popen(command, cwd=TESTS, stdout=subprocess.PIPE, text=True) as process:
        try:
            process.stdout.readline()
            daemon.wait_until_running()
            if daemon.driver:
                wait_for(lambda: daemon.ledger().running_kernels, "the kernel")
            yield process
        finally:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()


def close(gpu):
    with gpu.client.session("cuda:0") as session:
        hold(session)


def launch_timeout(gpu):
    with gpu.client.session("cuda:0") as session, pytest.raises(SessionTimeout, match=r"200 ms.*256\.0 MiB"):
        module, out = hold(session)
        launch(session, module, "endless", out, timeout=0.2)


def idle_timeout(gpu):
    with gpu.client.session("cuda:0", idle=2) as session, pytest.raises(SessionTimeout, match="idle"):
        _, out = hold(session)
        gpu.wait_until_empty()
        out.download()


def session_timeout(gpu):
    with gpu.client.session("cuda:0", lifetime=5) as session, pytest.raises(SessionTimeout, match="lifetime"):
        module, out = hold(session)
        launch(session, module, "endless", out, timeout=150)


def fault(gpu):
    with gpu.client.session("cuda:0") as session, pytest.raises(KernelFault, match="'wild' used an illegal address"):
        launch(session, hold(session)[0], "wild", np.int64(0))


def killed(gpu):
    with hanging_client(gpu):
        pass


def silent(gpu):
    with hanging_client(gpu) as process:
        process.suspend()
        gpu.wait_until_empty()


def operator(gpu):
    with hanging_client(gpu) as process:
        gpu.client.end_session(gpu.client.status().sessions[0])
        assert process.stdout.readline().startswith("SessionLost")


HARMFUL = [launch_timeout, session_timeout, fault, killed, silent, operator]


@pytest.mark.gpu
@pytest.mark.parametrize(
    "end", [close, idle_timeout, *(pytest.param(e, marks=pytest.mark.destructive) for e in HARMFUL)]
)
def test_ending_gives_everything_back(gpu, end):
    assert_device_works(gpu.client, "cuda:0")
    boot_id, before = gpu.boot_id, gpu.client.driver_memory()["cuda:0"]
    end(gpu)
    gpu.assert_holds_nothing()
    assert gpu.client.driver_memory()["cuda:0"] - before < HELD / 20
    if not (REAL and end is fault):  # On hardware that may take a restart.
        event = gpu.events("session_ended")[-1]
        assert (gpu.boot_id, event["reason"]) == (boot_id, "disconnect" if end in (killed, silent) else end.__name__)
        assert event["reclaimed"]["buffer_bytes"] == HELD + 4
    assert_device_works(gpu.client, "cuda:0")


@pytest.mark.gpu
@pytest.mark.destructive
def test_sweep_gives_each_kind_of_failure_its_status(gpu):
    candidates = [c for status in MODES for c in (candidate(status), candidate("ok"))]
    with gpu.client.sweeper(**problem("cuda:0")) as sweeper:
        assert_each_has_its_status(list(sweeper.run(candidates)), candidates)
    assert REAL or sweeper.resumes == 0


def test_shutdown_stops_the_kernel_and_releases_everything_before_the_process_ends(start_gpu):
    daemon = start_gpu()
    pid = daemon.process.pid
    with hanging_client(daemon) as process:
        assert daemon.stop() == 0
        assert process.stdout.readline().startswith("SessionLost: the daemon is shutting down")
    left = daemon.driver.ledger(pid)
    assert (left.bytes, left.modules, left.streams, left.pinned_buffers, left.running_kernels) == (0, 0, 0, 0, 0)


def test_hang_leaves_other_sessions_their_memory(gpu):
    with gpu.client.session("cuda:0") as other, ThreadPoolExecutor() as pool:
        kept = other.upload(np.arange(4, dtype=np.int32))
        for result in [pool.submit(launch_timeout, gpu) for _ in range(2)]:
            result.result()
        assert kept.download().tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("body", "words"),
    [("*(int *)(x + 1) = 1;", "misaligned address"), ("__trap();", "trapped"), ("assert(*x);", "failed an assertion")],
)
def test_sticky_error_is_blamed_on_its_kernel_and_cured_by_a_new_context(gpu, body, words):
    contexts = gpu.ledger().contexts_created
    with gpu.client.session("cuda:0") as innocent, gpu.client.session("cuda:0") as guilty:
        kept = innocent.alloc(MiB, np.uint8)
        with pytest.raises(KernelFault, match=words):
            launch(guilty, guilty.compile(f"__global__ void k(char *x) {{ {body} }}"), "k", guilty.alloc(8, np.int8))
        gpu.wait_until_empty()
        with pytest.raises(SessionLost, match=r"another session's kernel faulted.*not at fault"):
            kept.download()
    assert gpu.ledger().contexts_created == contexts + 1
    assert_device_works(gpu.client, "cuda:0")


def test_sticky_error_from_nowhere_blames_no_kernel(gpu, session):
    module, out = compile_common(session), session.alloc(1, np.int32)
    gpu.driver.set(inject_error=719)
    with pytest.raises(SessionLost, match="not at fault"):
        launch(session, module, "poke", out, np.int64(0))
    assert_device_works(gpu.client, "cuda:0")


def test_sticky_error_that_outlasts_the_context_restarts_the_daemon_with_the_right_blame(start_gpu):
    daemon = start_gpu(sticky="process")
    with daemon.client.session("cuda:0") as innocent:
        kept = innocent.alloc(1, np.uint8)
        fault(daemon)
        with pytest.raises(SessionLost):
            kept.download()
    candidates = [candidate(status) for status in ("ok", "crash", "ok")]
    assert_each_has_its_status(list(daemon.client.sweep(**problem("cuda:0"), candidates=candidates)), candidates)
    assert daemon.client.status().restarts == 2
    assert "a new context on cuda:0 does not work" in daemon.events("restarting")[0]["why"]
    daemon.assert_holds_nothing()


@pytest.mark.parametrize("guard", ["off", "auto"])
def test_kernel_that_cannot_be_stopped_restarts_the_daemon_with_the_right_blame(start_gpu, guard):
    daemon = start_gpu({"guard": guard, "timeouts": {"grace": "200ms"}})
    assert daemon.client.devices()[0].guarded == (guard == "auto")
    daemon.driver.set(ignore_flag=True)
    with daemon.client.session("cuda:0") as innocent:
        launch_timeout(daemon)
        with pytest.raises(SessionLost):
            innocent.alloc(1, np.uint8)
    daemon.driver.reset()
    assert (
        "kernel 'endless' could not be stopped"
        in wait_for(lambda: daemon.events("restarting"), "the restart")[0]["why"]
    )
    assert_device_works(daemon.client, "cuda:0")
    daemon.assert_holds_nothing()
