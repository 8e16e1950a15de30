"""A search's progress: lines for what is news, and on a terminal a bar with the best so far."""

import time
from collections import Counter
from typing import Self

from rich import progress as bars
from rich.console import Console
from rich.table import Column

from arenad.tuning import Progress, Run, Trial
from arenad.tuning.records import describe
from arenad.tuning.results.entries import list_entries
from arenad.tuning.results.remarks import cautions, check_of
from arenad.tuning.search.standings import rankings
from arenad.tuning.tuner import Tuner

_QUIET_SECONDS = 10


class Display:
    def __init__(self, tuner: Tuner) -> None:
        self._tuner = tuner
        self._console = Console(highlight=False, markup=False, emoji=False, soft_wrap=True)
        self._bar = bars.Progress(
            bars.BarColumn(20),
            bars.MofNCompleteColumn(),
            bars.TimeRemainingColumn(),
            bars.TextColumn("{task.description}", markup=False, table_column=Column(no_wrap=True, ratio=1)),
            console=self._console,
            transient=True,
            expand=True,
            refresh_per_second=2,  # Drawing competes with a kernel that is being timed on this machine's CPU.
        )
        self._task = self._bar.add_task("", total=None)
        self._failures: set[str] = set()
        self._groups: set[str] = set()
        self._said_at = time.monotonic()

    def __enter__(self) -> Self:
        if self._tuner.problem.lacks_reference:
            self._say("The problem has no reference, so configurations are compared with each other first.")
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._bar.live.stop()
        if written := self._tuner.written:
            self._say(f"Wrote {', '.join(map(str, written))}.")
        if kind and not issubclass(kind, Exception):
            self._say("Interrupted. Run the same command to go on.")

    def show(self, state: Progress) -> None:
        best = f"best {_timed(state.best)}" if state.best else "nothing has worked yet"
        self._groups |= {origin.group for origin in state.fleet} | {t.group for t in (state.best, state.latest) if t}
        if state.best and len(self._groups) > 1:
            best += f" on {state.best.group}"
        self._bar.update(self._task, completed=state.done, total=state.total, description=best)
        place, latest = f"[{state.done}/{state.total or '?'}]", state.latest
        if latest is None:
            self._introduce(state)
        elif state.stage == "confirm":
            where = f" on {latest.origin}" if latest.origin else ""
            self._say(f"Timed again{where}: {_timed(latest) if latest.status == 'ok' else _failed(latest)}")
        elif latest is state.best:
            self._say(f"{place} new {best}")
        elif latest.status not in {"ok", *self._failures}:
            self._failures.add(latest.status)
            self._say(f"{place} first {_failed(latest)}")
        elif not self._console.is_interactive and time.monotonic() - self._said_at > _QUIET_SECONDS:
            self._say(f"{place} {best}")

    def conclude(self, run: Run) -> None:
        assert run.winner and run.winner.timing
        self._bar.live.stop()
        if run.stopped:
            self._say(f"The search ended early: {run.stopped}")
        counts = Counter(entry.trial.status for entry in list_entries(run)).most_common()
        self._say(f"\nTried {len(run.trials)}: {', '.join(f'{count} {status}' for status, count in counts)}.")
        if run.winner.origin:
            self._sum_up_fleet(run)
        timing, (low, high) = run.winner.timing, run.winner.timing.interval_ms
        self._say(f"Best: {describe(run.winner.configuration)}")
        self._say(
            f"      {timing.median_ms:.4g} ms (95% interval {low:.4g} to {high:.4g}), "
            f"{len(timing.samples_ms)} samples, answer {check_of(run, run.winner)}."
        )
        if origin := run.winner.origin:
            self._say(f"      On {origin}, {origin.group}.")
        for caution in cautions(run):
            self._say(f"      {caution}")

    def _sum_up_fleet(self, run: Run) -> None:
        for origin, count in Counter(trial.origin for trial in run.trials).most_common():
            self._say(f"  {count} on {origin}")
        if len(ranked := rankings(run.trials)) > 1:
            for group, ranking in ranked.items():
                self._say(f"Fastest of {len(ranking)} on {group}: {_timed(ranking[0])}")

    def _introduce(self, state: Progress) -> None:
        tuner, problem, space = self._tuner, self._tuner.problem, self._tuner.space
        valid = "" if space.count in (None, space.size) else f", {space.count:,} of them valid"
        if state.fleet:
            groups = Counter(origin.group for origin in state.fleet)
            self._say(f"Tuning {problem.name} on {', '.join(f'{count} x {group}' for group, count in groups.items())}.")
            if len(groups) > 1:
                self._say("The devices are unlike. Each configuration runs on one, and is ranked within that kind.")
        else:
            self._say(f"Tuning {problem.name} on {state.device.id}, {state.device.name}.")
        self._say(f"{space.size:,} configurations{valid}; {tuner.strategy} search, budget {tuner.budget or 'none'}.")
        for note in problem.notes:
            self._say(note)
        if problem.basis:
            self._say(f"Answers are checked against {problem.basis}.")
        elif problem.lacks_reference:
            self._say("Too few of them run and write to an array. Those that the search finds are compared at its end.")
        elif not (problem.answers or problem.reference):
            self._say("The problem has no reference, so no answer is checked.")
        if state.done:
            self._say(f"Going on from {state.done} results in {tuner.folder}.")
        if self._console.is_interactive:
            self._bar.start()

    def _say(self, text: str) -> None:
        self._console.print(text)
        self._said_at = time.monotonic()


def _timed(trial: Trial) -> str:
    assert trial.timing
    return f"{trial.timing.median_ms:.4g} ms with {describe(trial.configuration)}"


def _failed(trial: Trial) -> str:
    first_line = trial.message.strip().partition("\n")[0]
    return f"{trial.status} with {describe(trial.configuration)}: {first_line:.300}"
