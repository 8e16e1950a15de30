import gc

import pytest

from fixtures.harness import Daemon
from fixtures.needs import need_tvm
from fixtures.tvm_rpc.stock import ENVIRONMENT

TVM_ON = {"listen": "127.0.0.1:0"}


@pytest.fixture(scope="session", autouse=True)
def tvm_installed():
    need_tvm()


@pytest.fixture(scope="session")
def shared_daemon(state, no_real_gpu):
    """Behind the usual `daemon` fixture, which checks that each test leaves it empty and in the same process."""
    config = {"backends": ["cpu"], "tvm": TVM_ON, "limits": {"session_memory": "1GiB", "binary_size": "8MiB"}}
    with Daemon(state, config, ENVIRONMENT) as daemon:
        yield daemon


@pytest.fixture
def daemon(daemon):
    yield daemon
    gc.collect()  # TVM's client closes a session only when its objects go.


@pytest.fixture
def start_tvm(start_daemon):
    return lambda tvm=None, **config: start_daemon({"tvm": TVM_ON | (tvm or {}), **config}, env=ENVIRONMENT)
