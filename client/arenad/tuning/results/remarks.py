"""What the terminal and the report both say beside a winner."""

from collections.abc import Iterator, Sequence

from arenad.tuning.records import Run, Trial, describe
from arenad.tuning.search.strategies import key

_MOST_TIES = 4


def check_of(run: Run, trial: Trial) -> str:
    """How its answer was checked."""
    if not trial.checked:
        return "NOT checked"
    against = f" against {run.basis}," if run.basis else ""
    return f"checked{against} on {f'{trial.inputs} inputs' if trial.inputs > 1 else 'only one input'}"


def cautions(run: Run) -> Iterator[str]:
    if run.ties:
        others = "; ".join(describe(trial.configuration) for trial in run.ties[:_MOST_TIES])
        yield f"Its time cannot be told apart from that of {others}{' and others' * (len(run.ties) > _MOST_TIES)}."
    yield from (f"Note: {notice}" for notice in (run.winner.notices if run.winner else ()))
    latest = {key(trial.configuration): trial for trial in (*run.trials, *run.confirmations)}.values()
    if errors := [trial for trial in latest if trial.status == "error"]:
        yield (
            f"{_count(errors)} could not be judged (status `error`), and may be faster. Mend the cause, and run the "
            f"same command to try again. The last cause: {errors[-1].message.strip()}"
        )
    if from_zeros := [trial for trial in latest if trial.needs_zeros]:
        yield zeros_remedy(from_zeros, run.argument_names)
    statuses = [trial.status for trial in latest]
    if run.basis and (wrong := statuses.count("wrong_answer")) > statuses.count("ok"):
        yield f"Most configurations, {wrong:,}, give another answer than it does. Give the problem its right answers."


def zeros_remedy(from_zeros: Sequence[Trial], arguments: Sequence[str]) -> str:
    names = " and ".join(dict.fromkeys(f"`{arguments[i]}`" for trial in from_zeros for i in trial.needs_zeros))
    return (
        f"{_count(from_zeros)} would be right only from zeros: if kernels may count on them, add `fill: 0` to {names}."
    )


def _count(trials: Sequence[Trial]) -> str:
    return f"{len(trials):,} configuration{'s' * (len(trials) > 1)}"
