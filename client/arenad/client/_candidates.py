"""What a sweep takes, and what it gives."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from arenad.client._convert import Extents
from arenad.client._values import LocalMemory, Resources, Timing


@dataclass(frozen=True)
class Output:
    """An array that the kernel must write all of. It starts each run as poison, such as NaN."""

    shape: Extents
    dtype: DTypeLike


@dataclass(frozen=True)
class Scratch:
    """An array that the kernel may leave anything in. It starts each run as poison, unless it has a `fill`."""

    shape: Extents
    dtype: DTypeLike
    fill: ArrayLike | None = field(default=None, repr=False, kw_only=True)
    """One value, or an array: an input that the kernel may destroy."""


SweepArgument = NDArray[Any] | Output | Scratch | np.generic | LocalMemory


@dataclass(frozen=True, kw_only=True)
class Case:
    """Other inputs, on which each candidate is checked after it is timed."""

    args: Mapping[int, NDArray[Any] | np.generic] = field(repr=False)
    """By index, in place of the sweep's. Each has the same shape and dtype."""
    expect: Mapping[int, ArrayLike] = field(repr=False)


@dataclass(frozen=True, kw_only=True)
class Candidate:
    """One variant of a kernel. What it leaves out is the sweep's."""

    defines: Mapping[str, object] = field(default_factory=dict)
    """Added to the sweep's."""
    grid: Extents | None = None
    block: Extents | None = None
    tag: Any = None
    """Anything of your own. It stays on the client."""
    source: str | bytes | None = field(default=None, repr=False)
    binary: bytes | None = field(default=None, repr=False)
    kernel: str | None = None
    options: Sequence[str] | None = None
    """In place of the sweep's."""
    shared_bytes: int | None = None
    args: Mapping[int, SweepArgument] = field(default_factory=dict)
    """Single arguments, by index, in place of the sweep's."""
    timeout: float | None = None


@dataclass(frozen=True)
class SweepResult:
    index: int
    """The candidate's place among those given."""
    candidate: Candidate
    status: str
    """"ok", "compile_error", "launch_error", "wrong_answer", "timeout", "crash", or "error" if it was not the
    candidate's fault and a later run should try it again. Later releases may add more."""
    message: str = ""
    timing: Timing | None = None
    checked: bool = False
    """Whether its answer was compared."""
    cut_short: bool = False
    """Whether sampling ended early, since it was far slower than the best so far."""
    log: str = field(default="", repr=False)
    """The compiler's output."""
    output: str = field(default="", repr=False)
    """What its first run printed."""
    notices: tuple[str, ...] = ()
    resources: Resources | None = None
    compile_seconds: float = 0.0
    downloads: Mapping[int, NDArray[Any]] = field(default_factory=dict, repr=False)
    """The arguments that `download` names, as its first run left them."""
    later_downloads: Mapping[int, NDArray[Any]] = field(default_factory=dict, repr=False)
    """With `download_again`: the same after one more run at the end. Empty if they are as at first."""
    inputs: int = 0
    """If it is "ok": on how many sets of inputs it was right. On only 1, a kernel that replays its answer passes."""
    needs_zeros: tuple[int, ...] = ()
    """With "wrong_answer": it would be right if these arguments, by index, started as zeros."""
