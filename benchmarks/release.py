"""From a launch's deadline to the arena released, by the client's clock."""

import statistics
import time
from collections.abc import Iterator

import numpy as np

from arenad.client import SessionTimeout
from bench import Bench, Result
from fixtures.harness import Daemon, MiB
from fixtures.kernels import compile_common, geometry

_TIMEOUT = 0.05
_TARGET_MS = 20
_HOLDINGS = {"a module and 4 KiB": 4096, "a module and 256 MiB": 256 * MiB}


def run(bench: Bench) -> Iterator[Result]:
    with bench.daemon() as daemon:
        for device in ("cpu:0", "opencl:0") if bench.has_pocl else ("cpu:0",):
            for holding, size in _HOLDINGS.items():
                _time_out(daemon, device, size)  # On PoCL, a kernel's first launch compiles it.
                outside, logged = zip(*(_time_out(daemon, device, size) for _ in range(bench.repeats)), strict=True)
                beside = {"teardown_ms": statistics.median(logged)}
                yield Result(f"{device}, {holding}", list(outside), "ms", _TARGET_MS, beside)


def _time_out(daemon: Daemon, device: str, size: int) -> tuple[float, float]:
    """By the client's clock, which also counts the launch's way to the device, and by the daemon's log."""
    with daemon.client.session(device) as session:
        endless, held = compile_common(session).kernel("endless"), session.alloc(size // 4, np.int32)
        held.fill(1)
        began = time.perf_counter()
        try:
            endless.launch([held], timeout=_TIMEOUT, **geometry(device))
        except SessionTimeout:
            session.close()
            late = time.perf_counter() - began - _TIMEOUT
    ending = daemon.ending_of(session.id)
    assert (ending["reason"], ending["reclaimed"]["buffer_bytes"]) == ("launch_timeout", size), ending
    return late * 1e3, ending["teardown_ms"]
