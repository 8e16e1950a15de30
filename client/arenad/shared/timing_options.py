"""How a kernel is timed. `Kernel.benchmark`, sweeps, problem files and the wire's `Benchmark` all take these."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self, TypedDict, get_type_hints

_MOST_SAMPLES = 100_000


class TimingOptions(TypedDict, total=False):
    """None is the same as leaving one out."""

    min_samples: int | None
    """10 by default."""
    max_samples: int | None
    """1000 by default. Between the two, sampling stops at the first of the next two."""
    budget: float | None
    """So many seconds are spent: 0.1."""
    noise: float | None
    """Half the median's 95% interval is this share of the median: 0.005."""
    flush_cache: bool
    """Empties the device's cache before each run."""
    cores: Sequence[int]
    """On a CPU device, the only ones that the kernel's threads may use."""


TIMING_OPTIONS: Mapping[str, object] = get_type_hints(TimingOptions)
"""Each one's type, by its name."""


@dataclass(frozen=True)
class Sampling:
    """When a measurement has enough samples."""

    min_samples: int
    max_samples: int
    budget: float
    noise: float

    @classmethod
    def of(cls, options: Mapping[str, Any]) -> Self:
        """Fills in defaults that agree with whatever is given. Raises `ValueError`."""
        given = {name: value for name, value in options.items() if value is not None}
        least = given.get("min_samples", min(10, given.get("max_samples", 10)))
        most = given.get("max_samples", max(1000, least))
        budget, noise = given.get("budget", 0.1), given.get("noise", 0.005)
        if not 1 <= least <= most <= _MOST_SAMPLES:
            raise ValueError(
                f"min_samples is {least} and max_samples is {most}. Choose 1 <= min <= max <= {_MOST_SAMPLES}."
            )
        if not 0 <= budget < math.inf:
            raise ValueError(f"the budget is {budget}; it must be a number of seconds, 0 or more.")
        if not 0 <= noise <= 1:
            raise ValueError(f"the noise target is {noise}; it must be from 0 to 1, such as 0.005 for 0.5%.")
        return cls(least, most, budget, noise)
