"""Checks on the GPU at hand that screening leaves no trace, and measures how much slower it is."""

import contextlib
import math
import struct

from arenad.server.backends.selftest import COMPILE_LIMIT, self_test
from arenad.server.core.device import Device
from arenad.server.core.errors import Unavailable
from arenad.server.core.kernels import Launch, NumberKind, NumberType, Scalar, Source

# The guard costs most in a loop that does next to nothing, with enough warps to keep a multiprocessor busy.
_TIGHT_LOOP = """
extern "C" __global__ void count(unsigned *out, unsigned steps) {
    unsigned x = threadIdx.x;
    #pragma unroll 1
    for (unsigned i = 0; i < steps; i++) x = x * 1664525u + 1;
    out[threadIdx.x] += x | 1;
}
"""
_THREADS = 512
_LONG_ENOUGH = 0.003
_TRIALS = 5
_MOST_TRIALS = 15  # Other work on a busy machine gets into the longer run more often.
_MARGIN = 1.5
_LEAST_STRETCH = 2.0
_WORST_SLOWDOWN = 8


def measure_stretch(device: Device) -> float:
    """How many times its timeout a kernel must be given while it is screened. Raises `Unavailable`."""
    with self_test(device) as test:
        out, module = test.allocate(4 * _THREADS), test.compile(Source(_TIGHT_LOOP))

        def times(steps: int) -> tuple[float, float]:
            """Of the guarded build and the plain one."""
            count = Scalar(struct.pack("<I", steps), NumberType(NumberKind.UNSIGNED, 4))
            run = module.prepare(Launch(0, "count", grid=(1,), block=(_THREADS,)), [out, count], COMPILE_LIMIT)
            before = out.read(0, out.size)
            screened = run.screen(test.arena, lambda _stretch: contextlib.nullcontext(), lambda _printed: None)
            if screened.unguarded or out.read(0, out.size) != before:
                raise Unavailable(f"its self-test failed: {screened.unguarded or 'screening changed a buffer'}.")
            return screened.seconds, run.execute(0, lambda _printed: None).seconds

        steps = 256
        while steps < 1 << 24 and min(times(steps)[1], times(steps)[1]) < _LONG_ENOUGH:
            steps *= 4
        guarded = plain = math.inf
        for trial in range(1, _MOST_TRIALS + 1):
            guarded, plain = map(min, (guarded, plain), times(steps))
            if trial >= _TRIALS and guarded <= plain * _WORST_SLOWDOWN:
                break
    if guarded > plain * _WORST_SLOWDOWN:
        raise Unavailable(f"its self-test failed: a loop of {plain * 1e3:.1f} ms took {guarded * 1e3:.0f} ms with it.")
    return max(_LEAST_STRETCH, _MARGIN * guarded / plain)
