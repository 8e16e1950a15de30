"""A bench of many devices. Ray places, runs and watches an actor for each, and each takes work as it finishes some."""

import contextlib
import functools
import math
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

from arenad.tuning.errors import TuningFailed
from arenad.tuning.fleet.actor import DeviceActor, Loss
from arenad.tuning.fleet.backlog import Backlog
from arenad.tuning.fleet.post import Post, State
from arenad.tuning.fleet.roster import Roster, Seat
from arenad.tuning.problem import Problem
from arenad.tuning.records import Configuration, Trial
from arenad.tuning.search import key

_TICK = 0.25
_CLOSING = 2.0
_MOST_ERRORS = 5


class FleetBench:
    """A device holds at most `ahead` configurations. With none left, a run waits `patience` seconds for one."""

    def __init__(
        self, ray: Any, roster: Roster, problem: Problem, warn: Callable[[str], object], ahead: int, patience: float
    ) -> None:
        self._ray = ray
        self._roster = roster
        self._warn = warn
        self._ahead = ahead
        self._patience = patience
        self._problem = ray.put(problem)
        self._actors = ray.remote(num_cpus=0)(DeviceActor)
        self._posts = list(map(self._post, roster.seats))
        self._missed: set[Post] = set()  # those whose loss has been told
        self._deserted_at: float | None = None
        self._expected = math.inf
        self._favoured: Collection[str] = ()
        self._judge: Post | None = None

    def expect(self, count: int) -> None:
        """So many are left to search, which keeps one device from taking the last of them all."""
        self._expected = count

    def favour(self, groups: Collection[str]) -> None:
        """The device for the finals is to be of one of these, if any is there."""
        self._favoured = groups

    def run(self, configurations: Iterable[Configuration], final: bool = False) -> Iterator[Trial]:
        """The finals all go to one device, for as long as that lasts."""
        backlog = Backlog(configurations, final)
        while not backlog.finished:
            self._posts += map(self._post, self._roster.latecomers())
            self._check_anybody_left()
            self._feed(backlog, self._judges() if final else self._ready())
            for post in self._answering():
                yield from self._hear(post, backlog)

    def close(self) -> None:
        with contextlib.suppress(self._ray.exceptions.RayError):
            if closing := [post.actor.close.remote() for post in self._ready()]:
                self._ray.wait(closing, num_returns=len(closing), timeout=_CLOSING)
            for post in self._posts:
                post.dismiss()

    def _post(self, seat: Seat) -> Post:
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        placing: object = "SPREAD"
        if seat.member.is_local:  # On another node, that address would be another daemon's.
            placing = NodeAffinitySchedulingStrategy(self._ray.get_runtime_context().get_node_id(), soft=False)
        actors = self._actors.options(scheduling_strategy=placing)
        return Post(self._ray, seat, functools.partial(actors.remote, self._problem))

    def _ready(self) -> list[Post]:
        return [post for post in self._posts if post.state is State.READY]

    def _judges(self) -> list[Post]:
        if not self._judge:
            there = [post for post in self._posts if post.present]
            self._judge = min(there, key=lambda p: (p.origin.group not in self._favoured, p.seat.order), default=None)
        return [self._judge] if self._judge and self._judge.state is State.READY else []

    def _feed(self, backlog: Backlog, takers: list[Post]) -> None:
        rates = [post.pace.rate for post in takers if post.pace.rate]
        working = sum(post.present for post in self._posts)
        # The seconds until the end, if those that have no result yet prove as fast as the others.
        left = (self._expected - backlog.settled) * len(rates) / (sum(rates) * working) if rates else 0.0
        taking = set(takers)
        for post in self._posts:
            if post.call is None:
                share = min(self._ahead, left * post.pace.rate) if post.pace.rate else 0
                room = post.pace.holding(share) - len(post.held) if post in taking else 0
                post.send(backlog.take(room, post.name, len(takers) == 1) if room > 0 else [])

    def _answering(self) -> list[Post]:
        if not (calls := {post.call: post for post in self._posts if post.call is not None}):
            time.sleep(_TICK)
            return []
        ended, others = self._ray.wait(list(calls), timeout=_TICK)
        if ended and others:
            ended += self._ray.wait(others, num_returns=len(others), timeout=0)[0]
        return [post for call, post in calls.items() if post.overdue and call not in ended] + [calls[c] for c in ended]

    def _hear(self, post: Post, backlog: Backlog) -> Iterator[Trial]:
        news = post.receive()
        if news.origin:
            post.origin, post.state = news.origin, State.READY
            if post in self._missed:
                self._missed.remove(post)
                self._warn(f"{post.name} is back.")
        loss = news.loss
        for trial, seconds in news.trials:
            post.pace.note(seconds, trial.compile_seconds)
            post.errors = post.errors + 1 if trial.status == "error" else 0
            # One that fails at once would look like the fastest, and be given everything.
            if post.errors >= _MOST_ERRORS and len(self._ready()) > 1:
                loss = loss or Loss(f"it judged none of its last {post.errors}: {trial.message}", may_pass=False)
            yield from backlog.settle(post.held.pop(key(trial.configuration)), trial, post.name)
        if loss:
            if not (loss.may_pass and post in self._missed):
                self._warn(f"{post.name} is left out{' until it answers' if loss.may_pass else ''}: {loss.why}")
            self._missed.add(post)
            self._judge = None if self._judge is post else self._judge
            yield from backlog.take_back(post.lose(loss), loss, post.origin)

    def _check_anybody_left(self) -> None:
        if any(post.present for post in self._posts):
            self._deserted_at = None
            return
        if self._deserted_at is None and any(post.state is State.AWAY for post in self._posts):
            self._deserted_at = time.monotonic()
            self._warn(f"no device is left. Waiting {self._patience:g} s for one to come back.")
        if self._deserted_at is None or time.monotonic() - self._deserted_at > self._patience:
            raise TuningFailed("no device of the fleet is left. Mend that, and run the same command to go on.")
