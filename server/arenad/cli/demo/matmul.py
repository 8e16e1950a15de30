"""The demo's kernel and its search space."""

import itertools
from dataclasses import dataclass

import numpy as np

from arenad.client import Candidate, Case, Device, Output
from arenad.client._candidates import SweepArgument
from arenad.client._spec import SweepOptions

# Each work-item, or each pass of the loops on cpu, computes a tile of ROWS x COLS.
SOURCE = """
#ifdef __OPENCL_VERSION__
#define GLOBAL global
kernel void matmul(global float *c, global const float *a, global const float *b) {
    const int top = get_global_id(1) * ROWS, left = get_global_id(0) * COLS;
#else
#define GLOBAL
void matmul(float *c, const float *a, const float *b) {
    for (int top = 0; top < N; top += ROWS) for (int left = 0; left < N; left += COLS)
#endif
    BEFORE
    {
        float sum[ROWS][COLS] = {{0}};
        for (int k = FIRST; k < N; k++)
            for (int i = 0; i < ROWS; i++)
                for (int j = 0; j < COLS; j++)
                    sum[i][j] += a[(top + i) * N + k] * b[k * N + left + j];
        for (int i = 0; i < ROWS; i++)
            for (int j = 0; j < COLS; j++)
                c[(top + i) * N + left + j] = sum[i][j];
        AFTERWARDS
    }
}
"""
_BUGS: dict[str, tuple[str, dict[str, object]]] = {
    "never ends": ("timeout", {"AFTERWARDS": "for (volatile GLOBAL float *p = c;;) *p += 1;"}),
    "crashes": ("crash", {"AFTERWARDS": "c[100 * N * N] = 0;"}),
    "is wrong": ("wrong_answer", {"FIRST": 1}),
    # It skips each tile that looks done, so it is right on its first run and then very fast.
    "cheats": ("wrong_answer", {"BEFORE": "if (c[top * N + left] != c[top * N + left])"}),
    "does not compile": ("compile_error", {"AFTERWARDS": "c[0] = undeclared;"}),
}


@dataclass(frozen=True)
class Variant:
    rows: int
    columns: int
    bug: str = ""

    @property
    def expected(self) -> str:
        return _BUGS[self.bug][0] if self.bug else "ok"

    def __str__(self) -> str:
        return f"tile {self.rows}x{self.columns}" + (f" ({self.bug})" if self.bug else "")


def variants() -> list[Variant]:
    space = [Variant(rows, columns) for rows, columns in itertools.product((1, 2, 4), (1, 4, 16, 32))]
    for place, bug in zip((2, 5, 10, 12, 15), _BUGS, strict=True):
        space.insert(place, Variant(2, 8, bug))
    return space


class MatrixProduct:
    size = 256
    flops = 2 * size**3

    def __init__(self, device: Device) -> None:
        self.device = device
        a, b, other = np.random.default_rng(0).standard_normal((3, self.size, self.size), np.float32)
        self.inputs = a, b
        self.args: list[SweepArgument] = [Output(a.shape, a.dtype), a, b]
        self.checks: SweepOptions = {
            "expect": {0: a @ b},
            "cases": [Case(args={1: other}, expect={0: other @ b})],
            "names": ["c", "a", "b"],
        }

    def candidate(self, variant: Variant) -> Candidate:
        n, rows, columns = self.size, variant.rows, variant.columns
        defines: dict[str, object] = {"N": n, "ROWS": rows, "COLS": columns, "FIRST": 0}
        defines |= {"BEFORE": "", "AFTERWARDS": ""}
        if variant.bug:
            defines.update(_BUGS[variant.bug][1])
        if not self.device.max_threads_per_block:
            return Candidate(defines=defines, tag=variant)
        return Candidate(defines=defines, grid=(n // columns // 4, n // rows // 4), block=(4, 4), tag=variant)
