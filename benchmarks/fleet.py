"""A search on 1 to 8 daemons whose kernels sleep, start-up aside; and what a result costs the driver."""

import contextlib
import itertools
import json
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path
from unittest import mock

import psutil

from arenad.client import Timing
from arenad.tuning import Progress, Trial, tune_fleet
from arenad.tuning.fleet.cluster import running_ray
from arenad.tuning.problems.problemfile import load_problem
from arenad.tuning.search.journal import Journal
from arenad.tuning.search.strategies import make_strategy
from bench import Bench, Result
from fixtures.harness import ROOT, TOKEN
from fixtures.island import Island

SIZES = (1, 2, 4, 8)
EACH = 32  # candidates for each daemon
SLEEP_MICROSECONDS = 60_000  # a candidate runs four times: checked, warmed up, and twice timed
LEARNT = (100, 1000)  # results that Optuna has been told of
SOURCE = "#include <unistd.h>\nvoid k(int *out, int wait) { usleep(wait); *out = N; }\n"


def run(bench: Bench) -> Iterator[Result]:
    with contextlib.ExitStack() as stack:
        try:
            island = stack.enter_context(Island())
        except OSError:
            print("The fleet benchmark is left out: Ray is kept in a network namespace, and none can be made.\n")
            return
        state = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="arenad-bench-")))
        addresses = [stack.enter_context(island.daemon(state)).address for _ in range(max(SIZES))]
        env = island.environment(ARENAD_TOKEN=TOKEN, PYTHONPATH=ROOT / "tests", GRPC_ENABLE_FORK_SUPPORT=0)
        subprocess.run([*island.prefix, sys.executable, __file__, state, *addresses], env=env, check=True)
        runs = json.loads((state / "runs.json").read_text())
    alone = runs[0]["rate"]
    for size, measured in zip(SIZES[1:], runs[1:], strict=True):
        yield Result(
            f"{size} daemons: share of linear speed-up",
            [measured["rate"] / alone / size],
            "x",
            floor=0.85 if size == max(SIZES) else None,
            beside={
                "results/s": measured["rate"],
                "one daemon's": alone,
                "driver CPU ms/result": measured["cpu_ms"],
                "journal ms/result": measured["journal_ms"],
                "Ray and actors CPU ms/result": measured["ray_ms"],
            },
        )
    for learnt in LEARNT:
        yield Result(f"Optuna's cost for a result, after {learnt}", _optuna_ms(learnt, bench.repeats), "ms")


def _optuna_ms(learnt: int, repeats: int) -> list[float]:
    """To choose one configuration of the matrix product's and be told its time. The times are made up."""
    space = load_problem(ROOT / "examples/gemm/tune.yaml").explore()
    strategy, rng, costs = make_strategy("optuna", space, 0), random.Random(0), []
    chosen = itertools.chain(itertools.islice(make_strategy("random", space, 1), learnt), strategy)
    for _ in range(learnt + repeats):
        began = time.perf_counter()
        timing = Timing(samples_ms=(1 + rng.random(),))
        strategy.learn(Trial(configuration=next(chosen), status="ok", timestamp=datetime.now(UTC), timing=timing))
        costs.append((time.perf_counter() - began) * 1e3)
    return costs[learnt:]


def _cpu_of_children() -> float:
    seconds = 0.0
    for child in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            seconds += sum(child.cpu_times()[:2])
    return seconds


class _Over(Exception):
    """The search is, and the finalists are of no interest."""


def _search(folder: Path, addresses: list[str], count: int, microseconds: int) -> dict[str, float]:
    """Counted from the moment when every daemon has given a result, until the last result of all."""
    problem = {
        "kernel": {"file": "k.c", "name": "k"},
        "parameters": {"N": f"range({count})"},
        "arguments": {"out": {"dtype": "int32", "shape": 1}, "wait": {"dtype": "int32", "value": microseconds}},
        "reference": "none",
        "timing": {"min_samples": 2, "max_samples": 2},
    }
    (file := folder / "tune.yaml").write_text(json.dumps(problem))
    seen, marks, children, writes, record = set(), [], [], [], Journal.record

    def note(state: Progress) -> None:
        if state.stage == "search":
            seen.add(state.latest.origin)
            if len(seen) == len(addresses):
                if not marks:
                    children.append(_cpu_of_children())
                marks.append((time.perf_counter(), time.process_time()))
            if state.done == count:
                children.append(_cpu_of_children())
                raise _Over

    def timed_record(*arguments: object) -> None:
        began = time.perf_counter()
        record(*arguments)
        writes.append(time.perf_counter() - began)

    with contextlib.suppress(_Over), mock.patch.object(Journal, "record", timed_record):
        run = tempfile.mkdtemp(dir=folder)
        tune_fleet(file, addresses, out=run, progress=note)  # With one daemon, that is a plain run with no Ray.
    statuses = {json.loads(line).get("status") for line in Path(run, "journal.jsonl").read_text().splitlines()[1:]}
    if statuses != {"ok"} or (microseconds and len(marks) < count / 2):
        raise RuntimeError(f"{len(marks)} of {count} results came after start-up, and their statuses are {statuses}")
    if len(marks) < 2:
        return {}
    seconds, cpu = ((last - first) / (len(marks) - 1) for first, last in zip(marks[0], marks[-1], strict=True))
    return {
        "rate": 1 / seconds,
        "cpu_ms": cpu * 1e3,
        "journal_ms": statistics.fmean(writes) * 1e3,
        "ray_ms": (children[1] - children[0]) / (len(marks) - 1) * 1e3,
    }


def _measure(folder: Path, addresses: list[str]) -> None:
    (folder / "k.c").write_text(SOURCE)
    # The daemons share a cache. This fills it, since eight of them compiling would measure this machine's cores.
    _search(folder, addresses[:1], EACH * max(SIZES), 0)
    with running_ray(None, max(SIZES), 0):
        runs = [_search(folder, addresses[:size], EACH * size, SLEEP_MICROSECONDS) for size in SIZES]
    (folder / "runs.json").write_text(json.dumps(runs))


if __name__ == "__main__":
    _measure(Path(sys.argv[1]), sys.argv[2:])
