"""What the benchmarks share: daemons to measure, and the form of a result."""

import statistics
from dataclasses import dataclass, field
from pathlib import Path

from harness import Daemon, only_pocl


class Bench:
    """Its daemons share one state folder, so that each kernel is compiled once, and see no OpenCL driver but PoCL."""

    def __init__(self, folder: Path, repeats: int) -> None:
        self._state = folder / "state"
        self._env = only_pocl(folder / "vendors")
        self.repeats = repeats
        self.has_pocl = any(self._env["OCL_ICD_VENDORS"].iterdir())

    def daemon(self, config: dict | None = None) -> Daemon:
        return Daemon(self._state, config, self._env)


@dataclass(frozen=True)
class Result:
    case: str
    samples: list[float]
    unit: str
    target: float | None = None  # for the median
    beside: dict[str, float] = field(default_factory=dict)  # other medians that explain it

    @property
    def median(self) -> float:
        return statistics.median(self.samples)

    @property
    def missed(self) -> bool:
        return self.target is not None and self.median > self.target
