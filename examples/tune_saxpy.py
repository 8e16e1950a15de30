"""Tunes one parameter of a C kernel on a running daemon. Start `arenad serve` first."""

import numpy as np

from arenad.client import ArenadError, connect

SOURCE = """
void saxpy(float *restrict out, float a, const float *restrict x, const float *restrict y, int n) {
    for (int i = 0; i < n; i += UNROLL)
        for (int j = 0; j < UNROLL; j++)
            out[i + j] = a * x[i + j] + y[i + j];
}
"""

n = 1 << 14
x, y = np.random.default_rng(0).random((2, n), np.float32)
times = {}

with connect() as client:
    # 3 does not divide n, so that kernel overruns its buffers. With 0 it never ends.
    for unroll in (0, 1, 3, 4, 16, 64):
        try:
            with client.session("cpu:0") as session:
                out = session.alloc(n, np.float32)
                args = [out, np.float32(2), session.upload(x), session.upload(y), np.int32(n)]
                saxpy = session.compile(SOURCE, defines={"UNROLL": unroll}, options=["-march=native"]).kernel("saxpy")
                saxpy.launch(args, timeout=1)
                np.testing.assert_allclose(out.download(), 2 * x + y, rtol=1e-6)
                times[unroll] = saxpy.benchmark(args).median_ms
                print(f"UNROLL={unroll}: {times[unroll] * 1000:.2f} us")
        except ArenadError as error:
            print(f"UNROLL={unroll}: {type(error).__name__}: {error}")

print(f"Best: UNROLL={min(times, key=times.get)}")
