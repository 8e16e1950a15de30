"""What all three files say about each configuration."""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from arenad.client import Timing
from arenad.tuning.records import Configuration, Run, Trial


@dataclass(frozen=True, slots=True)
class Measured:
    samples_ms: tuple[float, ...]
    median_ms: float
    noise: float
    interval_ms: tuple[float, float]


@dataclass(frozen=True, slots=True)
class Entry:
    number: int
    """Its place in the search, from 1."""
    trial: Trial
    """The second trial if it failed, since a configuration that fails sometimes is no good. Otherwise the first."""
    measured: Measured | None
    confirmed: Measured | None
    won: bool
    second: Trial | None = None
    """In a fleet it may be from an unlike device."""

    @property
    def comparable(self) -> Measured | None:
        """The second timing, if it can be ranked with the first ones of its group."""
        return self.confirmed if self.second and self.second.group == self.trial.group else None

    @property
    def last_measured(self) -> Measured | None:
        return self.comparable or self.measured


def list_entries(run: Run) -> list[Entry]:
    # An "error" is not the configuration's fault, so it overturns nothing.
    seconds = {_identity(trial.configuration): trial for trial in run.confirmations if trial.status != "error"}
    winner = _identity(run.winner.configuration) if run.winner else None
    entries = []
    for number, first in enumerate(run.trials, 1):
        identity = _identity(first.configuration)
        second = seconds.get(identity)
        trial = second if second and second.overturns(first) else first
        entries.append(Entry(number, trial, _measured(trial), _measured(second), identity == winner, second))
    return entries


def by_group(entries: Iterable[Entry]) -> dict[str, list[Entry]]:
    """Only entries of one group can be ranked together. A run with no fleet has one."""
    groups = defaultdict(list)
    for entry in entries:
        groups[entry.trial.group].append(entry)
    return groups


def rank(entries: Iterable[Entry]) -> list[tuple[Entry, Measured]]:
    """Those of one group that worked, fastest first. The ones timed twice lead: a single timing may be luck."""
    timed = [(entry, measured) for entry in entries if (measured := entry.last_measured)]
    return sorted(
        timed, key=lambda pair: (not pair[0].comparable, not (pair[0].won and pair[0].comparable), pair[1].median_ms)
    )


def _identity(configuration: Configuration) -> frozenset[tuple[str, str]]:
    """1, 1.0 and True are equal in Python, and differ as macros."""
    return frozenset((name, repr(value)) for name, value in configuration.items())


def _measured(trial: Trial | None) -> Measured | None:
    if not trial or trial.status != "ok" or not trial.timing:
        return None
    timing = Timing(tuple(filter(math.isfinite, trial.timing.samples_ms)))
    return (
        Measured(timing.samples_ms, timing.median_ms, timing.noise, timing.interval_ms) if timing.samples_ms else None
    )
