"""arenad as the objective of your own Optuna or Ray Tune study.

    python examples/tune_in_study.py optuna [HOST:PORT...]    # pip install '.[tune]'
    python examples/tune_in_study.py ray [HOST:PORT...]       # pip install 'ray[tune]'

The default is the daemon that `connect()` finds.
`ray` joins your running cluster and starts none. Its nodes connect with their own ARENAD_TOKEN or ARENAD_BUNDLE.
Give daemons of one kind, since a study ranks all its times together.
"""

import math
import os
import sys
import tempfile

import numpy as np

from arenad.client import Candidate, Output, connect

SOURCE = """
void total(float *out, const float *x, int n) {
    float sums[LANES] = {0};
    for (int i = 0; i + LANES <= n; i += LANES)  // wrong unless LANES divides n
        for (int lane = 0; lane < LANES; lane++) sums[lane] += x[i + lane];
    *out = 0;
    for (int lane = 0; lane < LANES; lane++) *out += sums[lane];
}
"""
LANES = [1, 4, 7, 16]
X = np.ones(1 << 12, np.float32)


def measure(address: str | None, lanes: int) -> float:
    """The objective: milliseconds, or infinity for a candidate that is wrong, hangs, crashes or does not build."""
    args = [Output(1, np.float32), X, np.int32(X.size)]
    candidate = Candidate(defines={"LANES": lanes})
    with connect(address) as client:  # With large arrays, keep a `client.sweeper`, which uploads them once.
        (result,) = client.sweep("cpu:0", SOURCE, "total", args, [candidate], expect={0: X.sum()}, timeout=2)
    return result.timing.median_ms if result.status == "ok" else math.inf


def with_optuna(addresses: list[str | None]) -> dict[int, float]:
    import optuna

    def objective(trial: optuna.Trial) -> float:
        return measure(addresses[trial.number % len(addresses)], trial.suggest_categorical("LANES", LANES))

    optuna.logging.set_verbosity(optuna.logging.WARNING)
    study = optuna.create_study(sampler=optuna.samplers.GridSampler({"LANES": LANES}))  # or any other sampler
    study.optimize(objective, n_trials=len(LANES), n_jobs=len(addresses))
    return {trial.params["LANES"]: trial.value for trial in study.trials}


def with_ray_tune(addresses: list[str | None]) -> dict[int, float]:
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    import ray
    from ray import tune

    def objective(config: dict[str, int]) -> dict[str, float]:
        return {"ms": measure(addresses[LANES.index(config["LANES"]) % len(addresses)], config["LANES"])}

    try:
        ray.init("auto")  # A Ray that it started itself would listen on the network, and ask which cloud it is in.
    except ConnectionError as error:
        sys.exit(f"Run this on a node of your Ray cluster. Ray says: {error}")
    with tempfile.TemporaryDirectory() as folder:
        results = tune.Tuner(
            objective,
            param_space={"LANES": tune.grid_search(LANES)},
            tune_config=tune.TuneConfig(
                metric="ms", mode="min", max_concurrent_trials=len(addresses), reuse_actors=True
            ),
            run_config=tune.RunConfig(storage_path=folder, verbose=0),
        ).fit()
        return {result.config["LANES"]: result.metrics["ms"] for result in results}


if __name__ == "__main__":
    studies = {"optuna": with_optuna, "ray": with_ray_tune}
    if len(sys.argv) < 2 or sys.argv[1] not in studies:
        sys.exit(__doc__)
    times = studies[sys.argv[1]](sys.argv[2:] or [None])
    for lanes, milliseconds in sorted(times.items()):
        print(f"LANES={lanes}: {milliseconds:.4g} ms")
    print(f"Best: LANES={min(times, key=times.get)}")
