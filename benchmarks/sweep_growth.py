"""A sweep of ten times the candidates: its time, and the memory of the daemon and of the client."""

import itertools
import statistics
import time
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import psutil

from arenad.client import Candidate
from bench import Bench, Result
from fixtures.harness import Daemon

_SOURCE = "void scale(float *out, const float *in, int n) { for (int i = 0; i < n; i++) out[i] = 2 * in[i]; }"
_ABOUT_TEN = 11
_MOST_BYTES = 1024  # for each further candidate, as for each session of the soak


@dataclass(frozen=True)
class _Cost:
    seconds: float
    peak_bytes: dict[str, int]


def run(bench: Bench) -> Iterator[Result]:
    with bench.daemon({"backends": ["cpu"]}) as daemon:
        daemon.wait_for_standby()
        for case, few, serials in (("cached", 100, itertools.repeat(0)), ("new", 20, itertools.count(1))):
            _sweep(daemon, few, serials)
            # The short one always goes first, since a process seldom gives back what the long one has made it take.
            rounds = [
                (_sweep(daemon, few, serials), _sweep(daemon, 10 * few, serials))
                for _ in range(max(1, bench.repeats // 10))
            ]
            title = f"{10 * few} {case} candidates against {few}"
            ratios = [long.seconds / short.seconds for short, long in rounds]
            each = statistics.median(long.seconds for _, long in rounds) / (10 * few)
            yield Result(f"{title}: time", ratios, "x", _ABOUT_TEN, {"candidate_ms": each * 1e3})
            for side in ("daemon", "client"):
                more = [(long.peak_bytes[side] - short.peak_bytes[side]) / (9 * few) for short, long in rounds]
                yield Result(f"{title}: the {side}'s peak RSS, for each one more", more, "B", _MOST_BYTES)


def _sweep(daemon: Daemon, count: int, serials: Iterator[int]) -> _Cost:
    """The candidates come from a generator and the results are dropped, so the job needs no more memory for more."""
    processes = {"daemon": daemon.process, "client": psutil.Process()}
    peaks = dict.fromkeys(processes, 0)
    data = np.arange(1024, dtype=np.float32)
    arguments = [np.zeros_like(data), data, np.int32(data.size)]
    candidates = (Candidate(defines={"SERIAL": serial}) for serial in itertools.islice(serials, count))
    began, done = time.perf_counter(), 0
    for result in daemon.client.sweep(
        "cpu:0", _SOURCE, "scale", arguments, candidates, expect={0: 2 * data}, max_samples=10
    ):
        assert result.status == "ok" and result.checked, result
        done += 1
        peaks = {side: max(peaks[side], process.memory_info().rss) for side, process in processes.items()}
    assert done == count
    return _Cost(time.perf_counter() - began, peaks)
