"""For a problem with no reference: finds a configuration whose answer can serve as one."""

import contextlib
import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Sequence

from arenad.client import Candidate, Client, Device
from arenad.tuning.errors import ProblemError, TuningFailed
from arenad.tuning.evaluation.sweeping import ReferenceFailed, Sweeps, explain
from arenad.tuning.problems.problem import Problem, ReferenceKernel
from arenad.tuning.records import Configuration, describe
from arenad.tuning.search.space import Space, TooSparse
from arenad.tuning.search.strategies import make_strategy

# So many configurations are compared at first, and so many if those do not all agree.
_SAMPLES = (9, 41)
_MOST_DRAWN = 120
_MOST_ANSWERS = 8


def with_reference(client: Client, device: Device, problem: Problem, space: Space) -> Problem:
    """The problem as it is, if it has a reference, wants none, or has no configuration that writes anything."""
    if not problem.lacks_reference:
        return problem
    poll = _Poll(client, device, problem, space)
    if (default := problem.default) and space.allows(default) and poll.agreeing(default, [default]):
        return _referring_to(problem, default, "the Default configuration")
    for size in _SAMPLES:
        voters = poll.voters(size)
        camps = poll.camps(voters)
        if not voters or len(camps[0]) == len(voters) == size:
            break
    if not voters:
        return problem
    most, second = len(camps[0]), len(camps[1])
    if not (2 * most > len(voters) or most >= 2 * max(1, second)):
        raise TuningFailed(
            f"the problem has no reference, and its configurations disagree: at most {max(most, 1)} of {len(voters)} "
            f"give the same answer. {poll.disagreement}\nGive it a `reference`. Or mark arrays that may differ with "
            "`scratch: true`; or, if the answers differ by design, write `reference: none`."
        )
    return _referring_to(problem, camps[0][0], f"the answer that {most} of {len(voters)} sampled configurations give")


def _referring_to(problem: Problem, configuration: Configuration, basis: str) -> Problem:
    reference = ReferenceKernel(f"{describe(configuration)}, as the reference,", problem.launch, configuration, ())
    return dataclasses.replace(problem, reference=reference, basis=basis)


class _Poll:
    def __init__(self, client: Client, device: Device, problem: Problem, space: Space) -> None:
        self._client = client
        self._device = device
        self._problem = problem
        # Not the run's own seed or order: a resumed run must find the same answer, and bad values may come first.
        self._drawn = itertools.islice(self._candidates(make_strategy("random", space, 0)), _MOST_DRAWN)
        self._voters: list[Configuration] = []
        self.disagreement = ""
        """An example of one."""

    def voters(self, count: int) -> list[Configuration]:
        """Configurations that run, and write something. Those that do nothing would all agree."""
        with Sweeps(self._client, self._device, self._problem, timed=False).expecting_no_change() as sweeper:
            while batch := list(itertools.islice(self._drawn, count - len(self._voters))):
                results = sorted(sweeper.run(batch), key=lambda result: result.index)
                self._voters += [result.candidate.tag for result in results if result.status == "wrong_answer"]
                if all(result.status == "error" for result in results) and not self._voters:
                    raise TuningFailed(f"the configurations cannot be compared. One gave {explain(results[0])}")
        return list(self._voters)

    def camps(self, voters: Sequence[Configuration]) -> list[list[Configuration]]:
        """Those that agree with each other, most first, and each led by the one that they were compared with."""
        camps: list[list[Configuration]] = [[], []]
        left = list(voters)
        for _ in range(_MOST_ANSWERS):
            if not left or 2 * len(camps[0]) > len(voters):
                break
            agreeing = self.agreeing(left[0], left)
            camps = sorted([*camps, agreeing], key=len, reverse=True)
            left = [voter for voter in left[1:] if voter not in agreeing]
        return camps

    def agreeing(self, leader: Configuration, voters: Sequence[Configuration]) -> list[Configuration]:
        """None do with a leader that cannot repeat its own answer."""
        sweeps = Sweeps(self._client, self._device, _referring_to(self._problem, leader, ""), timed=False)
        with contextlib.suppress(ReferenceFailed), sweeps.checked() as sweeper:
            results = sorted(sweeper.run(self._candidates(voters)), key=lambda result: result.index)
            if wrong := next((result for result in results if result.status == "wrong_answer"), None):
                example = f"{describe(wrong.candidate.tag)} beside {describe(leader)}: {wrong.message}"
                self.disagreement = self.disagreement or example
            agreeing = [result.candidate.tag for result in results if result.status == "ok"]
            return agreeing if leader in agreeing else []
        return []

    def _candidates(self, configurations: Iterable[Configuration]) -> Iterator[Candidate]:
        with contextlib.suppress(TooSparse):
            for configuration in configurations:
                with contextlib.suppress(ProblemError):  # The search reports it.
                    yield self._problem.candidate(configuration)
