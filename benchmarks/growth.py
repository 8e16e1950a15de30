"""What ten times the work costs on `cpu`, in time and in memory beyond the data itself."""

import contextlib
import re
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import psutil

from arenad.client import Client
from bench import Bench, Result, interleave, timed
from fixtures.harness import Daemon, MiB

_ABOUT_TEN = 11
_BUFFERS, _SESSIONS, _BYTES = 500, 30, 32 * MiB
# The stream's window, and a few chunks on their way in and out of it.
_MOST_EXTRA_MIB = 16


def run(bench: Bench) -> Iterator[Result]:
    rounds = max(1, bench.repeats // 4)
    for work, size, what in (
        (_buffers, _BUFFERS, "buffers in a session"),
        (_sessions, _SESSIONS, "sessions held open"),
    ):
        with bench.daemon({"backends": ["cpu"], "limits": {"sessions": 20 * _SESSIONS}}) as daemon:
            daemon.wait_for_standby()
            _on_new_client(daemon, work, 1)
            with _peak(daemon.process) as grown:
                _on_new_client(daemon, work, 10 * size)
            timers = [partial(_on_new_client, daemon, work, count) for count in (size, 10 * size)]
            yield _tenfold(f"time for {10 * size:,} {what}, over {size}", *timers, rounds)
            yield Result("the daemon's memory for each of those", [grown() / (10 * size) / 1024], "KiB")
    with bench.daemon({"backends": ["cpu"]}) as daemon:
        daemon.wait_for_standby()
        yield from _transfers(daemon.client, daemon.process, rounds)


def _on_new_client(daemon: Daemon, work: Callable[[Client, int], None], count: int) -> float:
    """Which has kept no streams. Those would serve half of a small round, and little of a large one."""
    with daemon.connect() as client:
        return timed(partial(work, client, count))()


def _buffers(client: Client, count: int) -> None:
    with client.session("cpu:0") as session, session.batch():
        for _ in range(count):
            session.alloc(1024, np.float32)


def _sessions(client: Client, count: int) -> None:
    with contextlib.ExitStack() as held:
        for _ in range(count):
            held.enter_context(client.session("cpu:0")).alloc(1024, np.float32)


def _transfers(client: Client, daemon: psutil.Process, rounds: int) -> Iterator[Result]:
    def there_and_back(data: np.ndarray) -> float:
        with client.session("cpu:0") as session:
            began = time.perf_counter()
            back = session.upload(data).download()
            seconds = time.perf_counter() - began
        assert back[-1] == data[-1]
        return seconds

    large = np.arange(10 * _BYTES // 8)
    small = large[: _BYTES // 8]
    there_and_back(large[:1])
    with _peak(daemon) as theirs, _peak(psutil.Process()) as ours:
        there_and_back(small)
        for_small = theirs(), ours()
        there_and_back(large)
    case = f"time for {10 * _BYTES // MiB} MiB up and down, over {_BYTES // MiB}"
    yield _tenfold(case, partial(there_and_back, small), partial(there_and_back, large), rounds)
    for whose, grown, before in zip(("daemon", "client"), (theirs, ours), for_small, strict=True):
        for data, peak in ((small, before), (large, grown())):
            case = f"the {whose}'s memory beyond the data, for {data.nbytes // MiB} MiB"
            yield Result(case, [(peak - data.nbytes) / MiB], "MiB", _MOST_EXTRA_MIB if data is large else None)


def _tenfold(case: str, small: Callable[[], float], large: Callable[[], float], rounds: int) -> Result:
    costs = interleave({"small": small, "large": large}, rounds)
    ratios = [b / a for a, b in zip(costs["small"], costs["large"], strict=True)]
    return Result(case, ratios, "x", _ABOUT_TEN, {f"{size}_ms": statistics.median(costs[size]) * 1e3 for size in costs})


@contextlib.contextmanager
def _peak(process: psutil.Process) -> Iterator[Callable[[], int]]:
    """The function gives the most that the process's RSS has risen inside the block."""

    def high_water() -> int:
        return int(re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())[0]) * 1024

    Path(f"/proc/{process.pid}/clear_refs").write_text("5")  # brings the mark down to the present
    before, after = high_water(), 0
    yield lambda: (after or high_water()) - before
    after = high_water()
