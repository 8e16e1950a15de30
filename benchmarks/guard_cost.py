"""Times reported on PoCL with the guard, whose cost for each work-group is taken off, over those without it."""

import contextlib
import statistics
from collections.abc import Callable, Iterator

import numpy as np

from arenad.client import Session
from bench import Bench, Result

_SOURCE = """
kernel void work(global float *out, int steps) {
    float x = get_local_id(0);
    for (int i = 0; i < steps; i++) x = x * 0.999f + 1;
    out[get_global_id(0)] = x;
}
"""
# Work-groups, threads in each, and steps for each thread.
_CASES = {
    "real work: 64 threads of 256 steps": (1 << 10, 64, 256),
    "light work: 64 threads of 1 step": (1 << 14, 64, 1),
    "near-empty: 1 thread of 0 steps": (1 << 18, 1, 0),
}


def run(bench: Bench) -> Iterator[Result]:
    if not bench.has_pocl:
        return
    with contextlib.ExitStack() as stack:
        sessions = {}
        for guard in ("auto", "off"):
            daemon = stack.enter_context(bench.daemon({"backends": ["opencl"], "guard": guard}))
            (device,) = daemon.client.devices()
            assert device.guarded == (guard == "auto"), device.guard_note
            daemon.wait_for_standby()
            sessions[guard] = stack.enter_context(daemon.client.session(device))
        for case, (groups, threads, steps) in _CASES.items():
            timers = {guard: _timer(session, groups, threads, steps) for guard, session in sessions.items()}
            # In pairs, and each goes first in turn, so that a drift in the machine's speed falls on both alike.
            orders = (("auto", "off") if repeat % 2 else ("off", "auto") for repeat in range(bench.repeats))
            pairs = [{guard: timers[guard]() for guard in order} for order in orders]
            added_ns = statistics.median(pair["auto"] - pair["off"] for pair in pairs) * 1e6 / groups
            beside = {
                "guarded_ms": statistics.median(pair["auto"] for pair in pairs),
                "unguarded_ms": statistics.median(pair["off"] for pair in pairs),
                "ns_per_group": added_ns,
                # PoCL shares the groups out among its threads, and each of those pays.
                "core_ns_per_group": added_ns * device.compute_units,
            }
            yield Result(case, [pair["auto"] / pair["off"] for pair in pairs], "x", beside=beside)


def _timer(session: Session, groups: int, threads: int, steps: int) -> Callable[[], float]:
    kernel = session.compile(_SOURCE).kernel("work")
    args = [session.alloc(groups * threads, np.float32), np.int32(steps)]
    kernel.launch(args, grid=(groups,), block=(threads,))  # compiles it for this shape, and touches the pages
    return lambda: kernel.benchmark(args, grid=(groups,), block=(threads,), budget=0.05).median_ms
