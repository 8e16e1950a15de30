"""Timing by the rules of TVM's `time_evaluator`."""

import math
from dataclasses import dataclass

from arenad.server.core.errors import InvalidArgument

_MOST_REPEATS = 1 << 17
_LEAST_GROWTH = 1.618


@dataclass(frozen=True)
class Repeats:
    number: int  # calls whose mean is one result
    repeat: int  # results
    least_seconds: float  # for one result's calls; `number` grows until they take so long
    zero_limit: int  # tries that may take no time at all
    cooldown_seconds: float
    cooldown_every: int

    def __post_init__(self) -> None:
        if self.number < 1 or not 1 <= self.repeat <= _MOST_REPEATS or self.cooldown_every < 1:
            raise InvalidArgument(
                f"number, repeat and repeats_to_cooldown must be 1 or more, and repeat at most {_MOST_REPEATS}."
            )


class TimeEvaluator:
    """Says how many calls to make next, and is told how long they took.

    A result's calls are made in runs of about `run_seconds`, so that a launch's timeout is never for many slow calls.
    """

    def __init__(self, repeats: Repeats, run_seconds: float) -> None:
        self.results: list[float] = []  # seconds a call
        self.pause = 0.0  # before the next run
        self.starts_result = False
        self._repeats = repeats
        self._run_seconds = run_seconds
        self._number = repeats.number
        self._fitting = 0  # calls in a run; 0 until the warm-up is done
        self._calls, self._seconds, self._elapsed = 0, 0.0, 0.0
        self._zeros = 0

    @property
    def done(self) -> bool:
        return len(self.results) == self._repeats.repeat

    @property
    def wanted(self) -> int:
        return max(1, min(self._number - self._calls, self._fitting))

    def add(self, calls: int, seconds: float, elapsed: float) -> None:
        """`seconds` is the code's own time. `elapsed`, which may include the host's, counts towards `least_seconds`."""
        warming_up, self._fitting = not self._fitting, max(1, int(self._run_seconds * calls / max(elapsed, 1e-7)))
        self.starts_result, self.pause = warming_up, 0
        if warming_up:
            return
        self._calls, self._seconds, self._elapsed = (
            self._calls + calls,
            self._seconds + seconds,
            self._elapsed + elapsed,
        )
        if self._calls >= self._number:
            self._conclude()
            self._calls, self._seconds, self._elapsed = 0, 0.0, 0.0

    def _conclude(self) -> None:
        repeats = self._repeats
        self._zeros += not self._elapsed
        if self._elapsed < repeats.least_seconds and self._zeros < repeats.zero_limit:
            if self._elapsed:
                enough = repeats.least_seconds / self._elapsed * self._calls + 1
                self._number = math.floor(max(enough, self._number * _LEAST_GROWTH))
            return
        if len(self.results) % repeats.cooldown_every == 0:
            self.pause = repeats.cooldown_seconds
        self.results.append(self._seconds / self._calls)
        self.starts_result, self._zeros = True, 0
