"""The client's own behaviour."""

import gc
import pickle
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

from arenad.client import (
    ArenadError,
    CompileError,
    InvalidArgument,
    ServerUnavailable,
    SessionClosed,
    SessionLost,
    Timing,
    connect,
)
from fixtures.harness import ROOT, TOKEN, MiB, wait_for
from fixtures.kernels import assert_device_works, assert_session_works, compile_common, launch


@pytest.fixture
def session(daemon):
    with daemon.client.session("cpu:0") as session:
        yield session


def test_client_imports_neither_the_server_nor_a_gpu_package():
    script = "import sys, arenad.client; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert "arenad.client" in modules
    assert not [name for name in modules if name.startswith(("arenad.server", "arenad.cli.", "pyopencl", "pydantic"))]


@pytest.mark.parametrize(
    ("script", "needless"),
    [
        ("import arenad.client", "cryptography ml_dtypes optuna platformdirs psutil rich structlog typer yaml"),
        ("from arenad.cli import main; main()", "cryptography grpc numpy psutil pydantic rich structlog yaml"),
    ],
    ids=["client", "help"],
)
def test_slow_imports_wait_until_they_are_needed(script, needless):
    script = f"import atexit, sys; atexit.register(lambda: print(*sys.modules, file=sys.stderr)); {script}"
    done = subprocess.run([sys.executable, "-c", script, "--help"], capture_output=True, text=True, check=True)
    modules = set(done.stderr.split())
    assert "arenad" in modules and not modules.intersection(needless.split())


def test_nobody_listening_and_a_bad_address_are_clear_errors():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        with pytest.raises(ServerUnavailable, match="nobody is listening"):
            connect(f"127.0.0.1:{reserved.getsockname()[1]}")
        reserved.listen()
        with pytest.raises(ServerUnavailable, match="no daemon answers"):
            connect(f"127.0.0.1:{reserved.getsockname()[1]}", timeout=0.3)
    with pytest.raises(InvalidArgument, match="HOST:PORT"):
        connect("127.0.0.1")


def test_unknown_device_is_refused_with_those_that_exist(daemon):
    with pytest.raises(InvalidArgument, match=r"no device 'cuda:7'.*cpu:0"):
        daemon.client.session("cuda:7")


def test_status_shows_what_each_session_holds(daemon, session):
    session.alloc((3, 5), np.float64)
    compile_common(session)
    status = daemon.client.status()
    (held,) = status.sessions
    assert (held.id, held.device, held.state) == (session.id, "cpu:0", "idle")
    assert (held.buffers, held.buffer_bytes, held.modules) == (1, 120, 1)
    assert (status.totals.sessions, status.totals.buffer_bytes) == (1, 120)


def test_wrong_values_are_invalid_arguments_and_the_session_goes_on(session):
    ints = session.alloc((2, 3), np.int32)
    for attempt in [
        lambda: session.alloc(-1, np.int8),
        lambda: session.alloc(2.5, np.int8),
        lambda: session.alloc(1, object),
        lambda: session.alloc(1, "no such dtype"),
        lambda: session.upload([1, 2, 3]),
        lambda: session.upload(np.array(["a", 1], object)),
        lambda: ints.write(np.zeros((2, 3), np.int64)),
        lambda: ints.write(np.zeros((3, 2), np.int32)),
        lambda: ints.write(np.zeros(5, np.int32)),
        lambda: ints.fill(1.5),
        lambda: ints.fill(1 << 40),
        lambda: ints.fill([1, 2]),
        lambda: ints.view(np.complex128),
        lambda: session.compile(ROOT / "README.md"),
        lambda: session.compile("\udc80"),
        lambda: session.compile("", defines={"A B": 1}),
        lambda: session.compile("", defines={"A": "1\n#error"}),
        lambda: session.compile("", defines={"A": [1]}),
        lambda: session.compile("", options=[3]),
        lambda: session.compile("", headers={"a": "", "a/b.h": ""}),
        lambda: session.load(ROOT / "no such file"),
        lambda: session.load(5),
        lambda: compile_common(session).kernel(None),
        lambda: compile_common(session).kernel("poke").launch(ints),
        lambda: compile_common(session).kernel("wild").benchmark([np.int64(0)], min_samples=5, max_samples=4),
    ]:
        with pytest.raises(InvalidArgument):
            attempt()
    assert_session_works(session)


def test_batch_is_sent_on_leaving_with_the_data_as_it_was_at_each_call(daemon, session):
    data = np.zeros(MiB, np.int32)
    with session.batch():
        first = session.upload(data)
        data += 1
        second = session.upload(data)
        module = compile_common(session)
        launch(session, module, "poke", second, np.int64(1))
        data += 1
        assert daemon.client.status().totals.buffers == 0
    assert (first.download()[:3].tolist(), second.download()[:3].tolist()) == ([0, 0, 0], [1, 7, 1])
    assert "poke" in module.kernels


def test_batch_that_raises_sends_nothing_and_one_that_needs_a_value_sends_early(session):
    out = session.alloc((), np.int32)
    with pytest.raises(ZeroDivisionError), session.batch():
        out.fill(1)
        assert out.download() == 1
        out.fill(2)
        raise ZeroDivisionError
    assert out.download() == 1


def test_batch_of_more_commands_than_a_message_holds_runs_them_all(session):
    count = session.compile("int k(int step) { static int n; return n += step; }").kernel("k")
    with session.batch():
        for _ in range(20_000):
            count.launch([np.int32(1)])
    assert count.launch([np.int32(0)], returns=np.int32) == 20_000


def test_threads_can_share_a_client(daemon, device):
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda seed: assert_device_works(daemon.client, device, seed), range(64)))


@pytest.mark.linux
def test_failed_and_forgotten_sessions_leak_no_thread_or_socket_on_either_side(daemon):
    def counts():
        return threading.active_count(), psutil.Process().num_fds(), len(serving.net_connections())

    def fail_in_every_way():
        with daemon.connect() as client:
            for kernel in ("endless", "wild"):
                session = client.session("cpu:0")
                argument = session.alloc(1, np.int32) if kernel == "endless" else np.int64(0)
                with pytest.raises(ArenadError):
                    launch(session, compile_common(session), kernel, argument, timeout=0.01)
                kept.append(session)  # never closed
            with pytest.raises(InvalidArgument):
                client.session("nowhere:0")
            client.session("cpu:0").alloc(1, np.int8)  # forgotten
        with pytest.raises(ArenadError):
            connect(daemon.address, token="wrong")

    serving, kept = daemon.process, []
    before = counts()
    for _ in range(10):
        fail_in_every_way()
    wait_for(lambda: all(now <= then for now, then in zip(counts(), before, strict=True)), "threads and sockets to go")


def test_session_that_is_dropped_is_released(daemon):
    daemon.client.session("cpu:0").alloc(MiB, np.uint8)
    gc.collect()
    daemon.wait_until_empty()


def test_closing_a_client_closes_its_sessions(daemon):
    with daemon.connect() as client:
        session = client.session("cpu:0")
    assert daemon.client.status().sessions == []
    for attempt in (client.status, lambda: client.session("cpu:0"), lambda: session.alloc(1, np.int8)):
        with pytest.raises(SessionClosed):
            attempt()
    session.close()
    client.close()


@pytest.mark.linux
def test_ctrl_c_during_a_launch_stops_the_kernel(daemon, session):
    def interrupt():
        daemon.wait_until_running()
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    module, out = compile_common(session), session.alloc(1, np.int32)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with ThreadPoolExecutor() as pool, pytest.raises(KeyboardInterrupt):
            pool.submit(interrupt)
            launch(session, module, "endless", out, timeout=150)
    finally:
        signal.signal(signal.SIGINT, previous)
    daemon.wait_until_empty()
    with pytest.raises(SessionLost, match="interrupted"):
        out.download()


def test_script_that_closes_nothing_exits_quietly(daemon):
    script = "import sys, arenad.client as a; c = a.connect(sys.argv[1], token=sys.argv[2]); s = c.session('cpu:0')"
    done = subprocess.run([sys.executable, "-c", script, daemon.address, TOKEN], capture_output=True, timeout=60)
    assert (done.returncode, done.stderr) == (0, b"")


def test_errors_survive_pickling():
    copy = pickle.loads(pickle.dumps(CompileError("no", "the log")))
    assert (type(copy), str(copy), copy.log) == (CompileError, "no", "the log")


def test_timing_summarises_its_samples():
    timing = Timing((1.0, 2.0, 6.0))
    assert (timing.median_ms, timing.min_ms) == (2, 1)
    assert timing.noise == pytest.approx(7**0.5 / 3)
    assert Timing((0.0,)).noise == 0
