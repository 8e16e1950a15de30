"""Times a kernel: warm up, then sample until the result is steady or the budget is spent."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass

from arenad.server.core.errors import InvalidArgument
from arenad.server.core.kernels import Launch
from arenad.server.core.session import Session

_MAX_SAMPLES = 100_000
_WARM_UP_SECONDS = 0.005
# A kernel this slow hardly feels a cold cache, so it is not warmed up again after giving way.
_LONG_RUN_SECONDS = 0.1
_NOISE_TARGET = 0.005


@dataclass(frozen=True)
class Sampling:
    min_samples: int
    max_samples: int
    budget: float

    @classmethod
    def choose(cls, least: int | None = None, most: int | None = None, budget: float | None = None) -> "Sampling":
        """Fills in defaults that agree with whatever is given."""
        least = min(10, 10 if most is None else most) if least is None else least
        most = max(1000, least) if most is None else most
        budget = 0.1 if budget is None else budget
        if not 1 <= least <= most <= _MAX_SAMPLES:
            raise InvalidArgument(
                f"min_samples is {least} and max_samples is {most}. Choose 1 <= min <= max <= {_MAX_SAMPLES}."
            )
        if not 0 <= budget < math.inf:
            raise InvalidArgument(f"the budget is {budget}; it must be a number of seconds, 0 or more.")
        return cls(least, most, budget)

    def is_enough(self, count: int, noise: float, elapsed: float) -> bool:
        steady_or_spent = noise <= _NOISE_TARGET or elapsed >= self.budget
        return count >= self.max_samples or (count >= self.min_samples and steady_or_spent)


def benchmark(session: Session, launch: Launch, sampling: Sampling) -> list[float]:
    """Each sample's time, in seconds."""
    sampler = _Sampler(sampling)
    session.measure(launch, sampler.take_samples)
    return sampler.samples


class _Sampler:
    def __init__(self, sampling: Sampling) -> None:
        self._sampling = sampling
        self.samples: list[float] = []
        self._mean = self._squares = 0.0  # Welford's running moments
        self._elapsed = 0.0

    def take_samples(self, run: Callable[[], float], must_give_way: Callable[[], bool]) -> bool:
        """Whether there are enough now."""
        if self._mean < _LONG_RUN_SECONDS:
            _warm_up(run)
        while True:
            began = time.monotonic()
            self._add(run())
            self._elapsed += time.monotonic() - began
            if self._sampling.is_enough(len(self.samples), self._noise(), self._elapsed):
                return True
            if must_give_way():
                return False

    def _add(self, seconds: float) -> None:
        self.samples.append(seconds)
        step = seconds - self._mean
        self._mean += step / len(self.samples)
        self._squares += step * (seconds - self._mean)

    def _noise(self) -> float:
        return math.sqrt(self._squares / len(self.samples)) / self._mean if self._mean else 0.0


def _warm_up(run: Callable[[], float]) -> None:
    began = time.monotonic()
    run()
    while time.monotonic() - began < _WARM_UP_SECONDS:
        run()
