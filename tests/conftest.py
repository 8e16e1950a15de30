import contextlib
import ctypes
import os
import signal
import sys

os.environ["GRPC_ENABLE_FORK_SUPPORT"] = "0"
os.environ["GRPC_VERBOSITY"] = "NONE"
for name in [name for name in os.environ if name.startswith("ARENAD_")]:
    del os.environ[name]


import pytest  # noqa: E402

pytest.register_assert_rewrite("fixtures")

from fixtures.harness import ROOT, WINDOWS, Daemon, only_pocl  # noqa: E402
from fixtures.needs import need_pocl  # noqa: E402

if WINDOWS:
    # They import what only Linux has.
    collect_ignore = ["backends/cuda", "backends/guard/test_arm.py", "doubles", "frontends/tvm", "gpu_kit"]
    collect_ignore += ["examples/test_example_problems.py", "host/service/test_systemd.py"]
    ctypes.windll.kernel32.SetConsoleCtrlHandler(None, False)  # If we were told to ignore Ctrl-C, children would too.
    if sys.prefix != sys.base_prefix:
        os.environ["__PYVENV_LAUNCHER__"] = sys.executable
else:
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A script's background job ignores it too.


def pytest_collection_modifyitems(config, items):
    elsewhere = ("linux", "wine") if WINDOWS else ("windows",)
    foreign = {item for item in items if any(map(item.get_closest_marker, elsewhere))}
    config.hook.pytest_deselected(items=list(foreign))
    items[:] = [item for item in items if item not in foreign]


@pytest.fixture(scope="session")
def wine():
    from fixtures.windows.wine import Wine  # It needs packages that a machine with only the GPU kit lacks.

    with Wine() as wine:
        yield wine


@pytest.fixture(scope="session")
def state(tmp_path_factory):
    """One state folder for all daemons, so that each kernel is compiled once."""
    return tmp_path_factory.mktemp("state")


@pytest.fixture(scope="session", autouse=True)
def no_real_gpu(tmp_path_factory):
    """Tests hang and crash kernels, so no daemon of theirs may see a real GPU's driver."""
    if WINDOWS:  # Else zig would build its C runtime again for each state folder.
        os.environ.setdefault("ZIG_GLOBAL_CACHE_DIR", str(ROOT / "build/windows/zig-cache"))
    for name, value in only_pocl(tmp_path_factory.mktemp("opencl") / "vendors").items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = str(value)


@pytest.fixture(scope="session")
def shared_daemon(state, no_real_gpu):
    with Daemon(state) as daemon:
        yield daemon


@pytest.fixture
def daemon(shared_daemon):
    """A daemon with default settings, shared by many tests. Each must leave it empty, and in the same process."""
    boot_id = shared_daemon.boot_id
    yield shared_daemon
    shared_daemon.wait_until_empty()
    status = shared_daemon.client.status()
    assert (status.boot_id, status.failed_releases) == (boot_id, 0)
    assert not shared_daemon.events("command_failed") and not shared_daemon.events("thread_failed")


@pytest.fixture
def start_daemon(state):
    """Starts a daemon of the test's own, given its config. By default it has only the cpu back end."""
    with contextlib.ExitStack() as stack:

        def start(config=None, *, state=state, **options):
            return stack.enter_context(Daemon(state, {"backends": ["cpu"], **(config or {})}, **options))

        yield start


@pytest.fixture(params=["cpu:0", pytest.param("opencl:0", marks=pytest.mark.linux)])
def device(request):
    """Each that has a guard."""
    if request.param == "opencl:0":
        need_pocl()
    return request.param
