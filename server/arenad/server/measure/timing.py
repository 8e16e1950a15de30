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
    return session.measure(launch, lambda run: _sample(run, sampling))


def _sample(run: Callable[[], float], sampling: Sampling) -> list[float]:
    began = time.monotonic()
    run()
    while time.monotonic() - began < _WARM_UP_SECONDS:
        run()

    samples: list[float] = []
    mean = squares = 0.0  # Welford's running moments
    began = time.monotonic()
    while True:
        samples.append(seconds := run())
        step = seconds - mean
        mean += step / len(samples)
        squares += step * (seconds - mean)
        noise = math.sqrt(squares / len(samples)) / mean if mean else 0.0
        if sampling.is_enough(len(samples), noise, time.monotonic() - began):
            return samples
