"""What all the checks of an answer add to the time that `arenad tune` takes for a configuration of the GEMM example."""

import contextlib
import dataclasses
import itertools
from collections.abc import Iterator
from pathlib import Path

from arenad.tuning.evaluation.evaluator import DeviceEvaluator, choose_device
from arenad.tuning.problems.problemfile import load_problem
from arenad.tuning.records import Configuration
from arenad.tuning.search.strategies import make_strategy
from bench import Bench, Result, Timer, interleave, timed

_EXAMPLE = Path(__file__).resolve().parent.parent / "examples/gemm/tune.yaml"
_CONFIGURATIONS = 20


def run(bench: Bench) -> Iterator[Result]:
    """With warm caches, since compiling would hide the cost."""
    if not bench.has_pocl:
        return
    checked = load_problem(_EXAMPLE)
    problems = {"checked": checked, "unchecked": dataclasses.replace(checked, answers={}, unchecked=True)}
    chosen = list(itertools.islice(make_strategy("random", checked.explore(), 0), _CONFIGURATIONS))
    with bench.daemon({"backends": ["opencl"]}) as daemon, contextlib.ExitStack() as stack:
        device, timers = choose_device(daemon.client, "opencl", None), {}
        for name, problem in problems.items():
            opened = stack.enter_context(contextlib.closing(DeviceEvaluator(daemon.client, device, problem)))
            timers[name] = _timer(opened, chosen, inputs=0 if problem.unchecked else 2)
        costs = interleave(timers, max(1, bench.repeats // 2))
    case = "a configuration of the GEMM example, with all checks"
    yield Result.cost(case, "the same with none", costs["checked"], costs["unchecked"], at_most=1.15)


def _timer(opened: DeviceEvaluator, configurations: list[Configuration], inputs: int) -> Timer:
    def search() -> None:
        assert {(trial.status, trial.inputs) for trial in opened.run(configurations)} == {("ok", inputs)}

    return lambda: timed(search)() / len(configurations)
