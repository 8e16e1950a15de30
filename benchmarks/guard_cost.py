"""Times reported on PoCL with the guard, over those without it."""

import contextlib
import os
import statistics
from collections.abc import Callable, Iterator
from unittest import mock

import numpy as np

from arenad.client import Session
from bench import Bench, Result

_SOURCE = """
kernel void work(global float *out, int steps) {
    float x = get_local_id(0);
    for (int i = 0; i < steps; i++) x = x * 0.999f + 1;
    out[get_global_id(0)] = x;
}
kernel void pushing(global float *out, int steps) {
#ifdef __x86_64__
    __asm__ volatile("" ::: "rbx");
#else
    __asm__ volatile("" ::: "x19");
#endif
    out[get_global_id(0)] = steps;
}
kernel void stacked(global float *out, int steps) {
    volatile float kept[2] = {0, 1};
    float x = get_local_id(0);
    for (int i = 0; i < steps; i++) x = x * 0.999f + 1;
    out[get_global_id(0)] = x + kept[steps];
}
"""
_TOLERANCE = 0.02
_PAIRS_IN_A_REPEAT = 3
# The kernel, its work-groups, threads in each, and steps for each thread. Only `work` has a target.
_CASES = {
    "real work: 64 threads of 256 steps": ("work", 1 << 10, 64, 256),
    "light work: 64 threads of 1 step": ("work", 1 << 14, 64, 1),
    "near-empty: 1 thread of 0 steps": ("work", 1 << 18, 1, 0),
    "light work, saving a register": ("pushing", 1 << 14, 64, 1),
    "near-empty, saving a register": ("pushing", 1 << 18, 1, 0),
    "light work, with a private array": ("stacked", 1 << 14, 64, 1),
    "near-empty, with a private array": ("stacked", 1 << 18, 1, 0),
}


def run(bench: Bench) -> Iterator[Result]:
    if not bench.has_pocl:
        return
    with contextlib.ExitStack() as stack:
        # Threads that vie for light work-groups scatter the times by far more than the tolerance.
        pocl_threads = os.environ.get("POCL_MAX_PTHREAD_COUNT", "1")
        stack.enter_context(mock.patch.dict(os.environ, POCL_MAX_PTHREAD_COUNT=pocl_threads))
        sessions = {}
        for guard in ("auto", "off"):
            daemon = stack.enter_context(bench.daemon({"backends": ["opencl"], "guard": guard}))
            (device,) = daemon.client.devices()
            assert device.guarded == (guard == "auto"), device.guard_note
            daemon.wait_for_standby()
            sessions[guard] = stack.enter_context(daemon.client.session(device))
        for case, (name, groups, threads, steps) in _CASES.items():
            timers = {guard: _timer(session, name, groups, threads, steps) for guard, session in sessions.items()}
            # In pairs, and each goes first in turn, so that a drift in the machine's speed falls on both alike.
            orders = (("auto", "off") if i % 2 else ("off", "auto") for i in range(_PAIRS_IN_A_REPEAT * bench.repeats))
            pairs = [{guard: timers[guard]() for guard in order} for order in orders]
            added_ns = statistics.median(pair["auto"] - pair["off"] for pair in pairs) * 1e6 / groups
            beside = {
                "guarded_ms": statistics.median(pair["auto"] for pair in pairs),
                "unguarded_ms": statistics.median(pair["off"] for pair in pairs),
                "ns_per_group": added_ns,
                # PoCL shares the groups out among its threads, and each of those pays.
                "core_ns_per_group": added_ns * device.compute_units,
            }
            most, least = (1 + _TOLERANCE, 1 - _TOLERANCE) if name == "work" else (None, None)
            yield Result(case, [pair["auto"] / pair["off"] for pair in pairs], "x", most, beside, least)


def _timer(session: Session, name: str, groups: int, threads: int, steps: int) -> Callable[[], float]:
    kernel = session.compile(_SOURCE).kernel(name)
    args = [session.alloc(groups * threads, np.float32), np.int32(steps)]
    kernel.launch(args, grid=(groups,), block=(threads,))  # compiles it for this shape, and touches the pages
    return lambda: kernel.benchmark(args, grid=(groups,), block=(threads,), max_samples=3).median_ms
