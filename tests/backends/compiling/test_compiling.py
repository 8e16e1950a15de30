"""Compilers run in workers: in parallel, within limits, and never at the daemon's cost."""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

from arenad.client import CompileError, QuotaExceeded, SessionTimeout
from fixtures.harness import MiB, is_gone, wait_for, wait_until_quiet
from fixtures.kernels import ENDLESS_TO_COMPILE, assert_device_works, assert_session_works, backend, source_for


@pytest.fixture
def stuck(tmp_path):
    """A source at which a C compiler waits for ever, using no CPU."""
    os.mkfifo(tmp_path / "never-written")
    return f'#include "{tmp_path}/never-written"'


def unique(device="cpu:0", body=""):
    return source_for(device, f"{body}\nK(k{time.time_ns()})(void) {{}}")


def compilers(daemon):
    return [process for worker in daemon.process.children() for process in worker.children()]


def test_compiler_that_hangs_is_stopped_and_the_session_goes_on(start_daemon, device):
    daemon = start_daemon({"backends": [backend(device)]})
    with daemon.client.session(device) as session:
        session.compile(unique(device))
        workers = daemon.process.children()
        with pytest.raises(CompileError, match="time limit of 500 ms") as caught:
            session.compile(ENDLESS_TO_COMPILE, timeout=0.5)
        assert caught.value.log
        assert any(map(is_gone, workers))
        assert_session_works(session)


@pytest.mark.linux
def test_compiler_that_eats_memory_is_stopped(start_daemon):
    daemon = start_daemon({"limits": {"compile_memory": "200MiB"}})
    with daemon.client.session("cpu:0") as session:
        with pytest.raises(CompileError, match=r"memory limit of 200\.0 MiB"):
            session.compile('#include "/dev/zero"')
        assert_session_works(session)


@pytest.mark.parametrize("victim", ["worker", "compiler"])
@pytest.mark.linux
def test_worker_or_compiler_that_is_killed_fails_only_that_compile(start_daemon, stuck, victim):
    daemon = start_daemon()
    with daemon.client.session("cpu:0") as session, ThreadPoolExecutor() as pool:
        compiling = pool.submit(session.compile, stuck)
        compiler = wait_for(lambda: compilers(daemon), "the compiler")[0]
        family = [compiler, *wait_for(compiler.children, "the compiler's back end")]
        (compiler.parent() if victim == "worker" else compiler).kill()
        assert isinstance(compiling.exception(), CompileError) == (victim == "compiler")
        assert "SIGKILL" in str(compiling.exception())
        wait_for(lambda: all(map(is_gone, family)), "the compiler's processes to end")
        assert_session_works(session)


@pytest.mark.linux
def test_crash_of_a_used_worker_is_blamed_on_the_source_only_if_a_new_one_crashes_too(start_daemon, stuck):
    daemon = start_daemon()
    with daemon.client.session("cpu:0") as session, ThreadPoolExecutor() as pool:
        session.compile(unique())
        compiling = pool.submit(session.compile, stuck)
        for _ in range(2):
            worker = wait_for(lambda: compilers(daemon), "the compiler")[0].parent()
            assert not compiling.done()
            worker.send_signal(signal.SIGSEGV)
            wait_for(lambda worker=worker: not worker.is_running(), "the worker to be reaped")
        assert "SIGSEGV" in str(compiling.exception())


@pytest.mark.linux
def test_compilers_that_a_worker_has_started_stand_still_during_a_measurement(start_daemon, stuck, tmp_path):
    daemon = start_daemon()
    wait = f'#include <unistd.h>\nvoid k(void) {{ while (access("{tmp_path}/go", F_OK)) usleep(1000); }}'
    with ThreadPoolExecutor() as pool, daemon.client.session("cpu:0") as timed, daemon.client.session("cpu:0") as other:
        kernel = timed.compile(wait).kernel("k")
        pool.submit(other.compile, stuck)
        compiler = wait_for(lambda: compilers(daemon), "the compiler")[0]
        family = [compiler.parent(), compiler, *wait_for(compiler.children, "the compiler's back end")]
        wait_until_quiet(compiler)  # It cannot stop in the middle of a vfork.
        measuring = pool.submit(kernel.benchmark, max_samples=1)
        wait_for(lambda: all(p.status() == psutil.STATUS_STOPPED for p in family), "all of them to be suspended")
        (tmp_path / "go").touch()
        assert measuring.result()
        wait_for(lambda: all(p.status() != psutil.STATUS_STOPPED for p in family), "all of them to go on")


def test_worker_that_does_not_read_its_job_is_ended_at_the_time_limit(start_daemon):
    daemon = start_daemon()
    with daemon.client.session("cpu:0") as session:
        session.compile(f"// {time.time_ns()}")
        for worker in daemon.process.children():
            worker.suspend()
        with pytest.raises(CompileError, match="time limit"):
            session.compile(f"// {time.time_ns()}" + " " * (1 << 20), timeout=1)
        assert_session_works(session)


def test_idle_worker_that_was_killed_costs_nobody_a_compile(start_daemon):
    daemon = start_daemon()
    with daemon.client.session("cpu:0") as session:
        session.compile(unique())
        for worker in daemon.process.children():
            worker.kill()
            wait_for(lambda worker=worker: is_gone(worker), "the worker to die")
        assert session.compile(unique()).kernels


@pytest.mark.linux
def test_compiles_run_side_by_side_up_to_their_limit_and_end_with_their_sessions(start_daemon, stuck):
    daemon = start_daemon({"limits": {"compile_workers": 3}})
    assert_device_works(daemon.client, "cpu:0")
    with ThreadPoolExecutor(4) as pool, daemon.connect() as client:
        hangs = [pool.submit(client.session("cpu:0").compile, stuck) for _ in range(2)]
        wait_for(lambda: len(compilers(daemon)) == 2, "two compilers")
        with client.session("cpu:0") as session:
            assert session.compile(unique()).kernels
        hangs.append(pool.submit(client.session("cpu:0").compile, stuck))
        running = wait_for(lambda: len(found := compilers(daemon)) == 3 and found, "three compilers")
        with client.session("cpu:0", lifetime=1) as fourth, pytest.raises(SessionTimeout):
            fourth.compile(unique())
        assert len(daemon.process.children()) == 3
        assert_device_works(daemon.client, "cpu:0")  # from the cache
    assert all(hang.exception() for hang in hangs)
    daemon.wait_until_empty()
    wait_for(lambda: all(map(is_gone, running)), "the compilers to end")
    assert not list(daemon.scratch.glob("worker-*"))


def test_repeat_is_served_without_a_worker_and_a_damaged_entry_is_built_again(start_daemon, tmp_path):
    source = "int k(void) { return 42; }"
    with start_daemon(state=tmp_path).client.session("cpu:0") as session:
        session.compile(source)
    daemon = start_daemon(state=tmp_path)
    with daemon.client.session("cpu:0") as session:
        session.compile(source)
        assert daemon.process.children() == []
        for entry in (tmp_path / "cache/builds").iterdir():
            entry.write_bytes(entry.read_bytes()[:-100] + bytes(100))
        assert session.compile(source).kernel("k").launch(returns=np.int32) == 42
        assert daemon.process.children()


def test_cache_stays_within_its_limit(start_daemon, tmp_path):
    daemon = start_daemon({"limits": {"compile_cache": "1MiB"}}, state=tmp_path)
    with daemon.client.session("cpu:0") as session:
        for _ in range(8):
            session.compile(unique(body="char table[300000] = {1};"))
            sizes = [entry.stat().st_size for entry in (tmp_path / "cache/builds").iterdir()]
            assert 300_000 < sum(sizes) <= MiB


def test_sizes_of_sources_and_binaries_are_limited(start_daemon):
    daemon = start_daemon({"limits": {"source_size": "6MiB", "binary_size": "1MiB"}})
    with daemon.client.session("cpu:0") as session:
        assert session.compile(f"/* {'x' * 5 * MiB} */ void k(void) {{}}").kernels == ("k",)
        for key, attempt in [
            ("source_size", lambda: session.compile("", headers={"big.h": " " * (6 * MiB + 1)})),
            ("source_size", lambda: session.compile(" " * 30 * MiB)),
            ("binary_size", lambda: session.load(bytes(MiB + 1))),
            ("binary_size", lambda: session.compile("char table[2 << 20] = {1};")),
        ]:
            with pytest.raises(QuotaExceeded, match=f"limits.{key}"):
                attempt()
        assert_session_works(session)


def test_endless_stream_of_errors_gives_a_bounded_log(daemon):
    with daemon.client.session("cpu:0") as session, pytest.raises(CompileError) as caught:
        session.compile(f"#error {'long ' * 200}\n" * 2000)
    assert caught.value.log.endswith("[log cut]") and len(caught.value.log) < 300_000
