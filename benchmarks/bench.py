"""What the benchmarks share: daemons to measure, interleaved rounds, and the form of a result."""

import math
import os
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from fixtures.harness import Daemon, only_pocl

# Does one round of some work, and returns what that cost: usually the seconds for one unit of it.
Timer = Callable[[], float]


class Bench:
    """Its daemons share one state folder, so that each kernel is compiled once, and see no OpenCL driver but PoCL."""

    def __init__(self, folder: Path, repeats: int) -> None:
        self.folder = folder  # for scratch files; deleted after the run
        self._state = folder / "state"
        self._env = only_pocl(folder / "vendors")
        self.repeats = repeats
        self.has_pocl = any(self._env["OCL_ICD_VENDORS"].iterdir())

    def see_only_pocl(self) -> None:
        """For this process, before it loads OpenCL."""
        for name, value in (self._env | {"POCL_CACHE_DIR": self._state.with_name("pocl")}).items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = str(value)

    def daemon(self, config: dict | None = None) -> Daemon:
        return Daemon(self._state, config, self._env)


def timed(work: Callable[[], object], times: int = 1) -> Timer:
    """The mean seconds of so many calls in a row."""

    def timer() -> float:
        began = time.perf_counter()
        for _ in range(times):
            work()
        return (time.perf_counter() - began) / times

    return timer


def interleave(timers: Mapping[str, Timer], rounds: int, *, warm_up: bool = True) -> dict[str, list[float]]:
    """A round runs every timer, and each goes first in turn, so a drift in the machine's speed falls on all alike."""
    names = list(timers)
    for name in names if warm_up else ():
        timers[name]()
    costs: dict[str, list[float]] = {name: [] for name in names}
    for turn in range(rounds):
        for name in names[turn % len(names) :] + names[: turn % len(names)]:
            costs[name].append(timers[name]())
    return costs


@dataclass(frozen=True)
class Result:
    """One with a `peer` is a row of the side-by-side table and its chart. `speed` and `cost` make those."""

    case: str
    samples: list[float]
    unit: str
    target: float | None = None  # the most that the median may be
    beside: dict[str, float] = field(default_factory=dict)  # other medians that explain it
    floor: float | None = None  # the least
    peer: str = ""
    is_speed: bool = False  # so more is better

    @classmethod
    def speed(
        cls, case: str, peer: str, ours: Sequence[float], theirs: Sequence[float], at_least: float | None
    ) -> Self:
        """How many times as fast as the peer we are, given both sides' seconds for the same work, round by round."""
        ratios = [b / a for a, b in zip(ours, theirs, strict=True)]
        return cls(case, ratios, "x", None, _both(ours, theirs), at_least, peer, is_speed=True)

    @classmethod
    def cost(cls, case: str, peer: str, ours: Sequence[float], theirs: Sequence[float], at_most: float | None) -> Self:
        """How many times as long as the peer we take."""
        ratios = [a / b for a, b in zip(ours, theirs, strict=True)]
        return cls(case, ratios, "x", at_most, _both(ours, theirs), None, peer)

    @property
    def median(self) -> float:
        return statistics.median(self.samples)

    @property
    def quartiles(self) -> tuple[float, float]:
        """The middle half of the samples lies between these."""
        if len(self.samples) < 2:
            return self.median, self.median
        low, _, high = statistics.quantiles(self.samples, n=4, method="inclusive")
        return low, high

    @property
    def missed(self) -> bool:
        least = -math.inf if self.floor is None else self.floor
        return not least <= self.median <= (math.inf if self.target is None else self.target)


def _both(ours: Sequence[float], theirs: Sequence[float]) -> dict[str, float]:
    return {"arenad_ms": statistics.median(ours) * 1e3, "peer_ms": statistics.median(theirs) * 1e3}
