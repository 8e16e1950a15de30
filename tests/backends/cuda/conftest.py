import contextlib

import pytest

from fixtures.gpus import DESTRUCTIVE, REAL, serve


def pytest_collection_modifyitems(config, items):
    if REAL and not DESTRUCTIVE:
        harmful = [item for item in items if item.get_closest_marker("destructive")]
        config.hook.pytest_deselected(items=harmful)
        items[:] = [item for item in items if item not in harmful]


@pytest.fixture
def start_gpu(state, tmp_path_factory):
    """Starts a daemon of the test's own on a stand-in, given its config and the stand-in's settings."""
    with contextlib.ExitStack() as stack:
        yield lambda config=None, **settings: stack.enter_context(
            serve(state, tmp_path_factory.mktemp("gpu"), config, real=False, **settings)
        )


@pytest.fixture(scope="session")
def shared_gpu(state, tmp_path_factory, no_real_gpu):
    with serve(state, tmp_path_factory.mktemp("gpu"), {"timeouts": {"keepalive": "4s"}}) as daemon:
        yield daemon


@pytest.fixture
def gpu(shared_gpu):
    """A daemon with default settings, shared by many tests. Each must leave the driver holding nothing."""
    yield shared_gpu
    if shared_gpu.driver:
        shared_gpu.driver.reset()
    shared_gpu.assert_holds_nothing()
    assert REAL or shared_gpu.client.status().restarts == 0


@pytest.fixture
def session(gpu):
    with gpu.client.session("cuda:0") as session:
        yield session
