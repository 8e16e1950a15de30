"""A second client, which the demo kills while it holds memory and its kernel runs."""

import contextlib
import sys
import time
from collections.abc import Callable

import numpy as np

from arenad.cli.demo.matmul import SOURCE, MatrixProduct, Variant
from arenad.cli.exits import fail
from arenad.cli.private import PrivateDaemon
from arenad.client import Device, Status, connect
from arenad.server.core.units import format_bytes
from arenad.server.system import Child, adopt_parent


def kill_a_client(daemon: PrivateDaemon, device: Device) -> str:
    def wait_for(condition: Callable[[Status], bool], what: str) -> Status:
        deadline = time.perf_counter() + 30
        while not condition(status := daemon.client.status()):
            if time.perf_counter() > deadline:
                fail(f"{what} did not happen within 30 s.")
            time.sleep(0.002)
        return status

    arguments = [daemon.client.address, device.id]
    with contextlib.closing(Child(__name__, arguments, {"ARENAD_STATE_DIR": str(daemon.state)})) as victim:
        status = wait_for(lambda s: any(x.state == "running" for x in s.sessions), "the second client's launch")
        held = max(status.sessions, key=lambda session: session.id)
        began = time.perf_counter()
        victim.kill()
        wait_for(lambda s: all(x.id != held.id for x in s.sessions), "the killed client's teardown")
        took = time.perf_counter() - began
    return (
        f"killed client: it held {format_bytes(held.buffer_bytes)} and was running an endless kernel. "
        f"All was stopped and released {took * 1e3:.0f} ms after the kill."
    )


def _be_killed(address: str, device_id: str) -> None:
    with adopt_parent(), connect(address) as client, client.session(device_id) as session:
        session.alloc(64 << 20, np.uint8).fill(1)
        problem = MatrixProduct(next(device for device in client.devices() if device.id == device_id))
        endless = problem.candidate(Variant(2, 8, "never ends"))
        kernel = session.compile(SOURCE, defines=endless.defines).kernel("matmul")
        arrays = [session.alloc(problem.size**2, "float32"), *map(session.upload, problem.inputs)]
        kernel.launch(arrays, grid=endless.grid, block=endless.block, timeout=60)


if __name__ == "__main__":
    _be_killed(*sys.argv[1:])
