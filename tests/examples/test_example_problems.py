"""`arenad tune` on each problem under examples/, whose every configuration must give the right answer."""

import json
import shutil
import subprocess

import pytest
import yaml

from doubles.standin import StandIn
from fixtures.harness import ARENAD, ROOT, clean_environment
from fixtures.needs import need_pocl

pytestmark = [pytest.mark.slow, pytest.mark.linux, pytest.mark.timeout(400)]
BUDGET = 6


def tune(problem, folder, **env):
    command = [*ARENAD, "tune", problem, "--budget", str(BUDGET), "--seed", "1", "--out", folder / "out"]
    env = clean_environment(ARENAD_STATE_DIR=folder / "state", **env)
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=360)
    assert done.returncode == 0, done.stdout + done.stderr
    t4 = json.loads((folder / "out/results.json").read_bytes())
    assert [result["invalidity"] for result in t4["results"]] == ["correct"] * BUDGET, done.stdout
    assert {"name": "checked", "value": 1, "unit": ""} in t4["metadata"]["arenad"]["winner"]["measurements"]
    return t4["metadata"]["arenad"]["device"]["id"]


@pytest.mark.parametrize("name", ["gemm", "convolution", "reduction"])
def test_opencl_example(name, tmp_path):
    need_pocl()
    assert tune(ROOT / "examples" / name / "tune.yaml", tmp_path) == "opencl:0"


def test_openmp_example(tmp_path):
    assert tune(ROOT / "examples/transpose/tune.yaml", tmp_path) == "cpu:0"


def test_cuda_example_on_the_stand_in_driver(tmp_path):
    problem = yaml.safe_load((ROOT / "examples/gemm/tune-cuda.yaml").read_text())
    # The stand-in interprets kernels, so the matrices must be small.
    problem |= {"constants": {"M": 64, "N": 64, "K": 64}, "timing": {"max_samples": 1}, "timeout": 60}
    (tmp_path / "tune.yaml").write_text(yaml.safe_dump(problem, sort_keys=False))
    shutil.copy(ROOT / "examples/gemm/gemm.cu", tmp_path)
    assert (
        tune(tmp_path / "tune.yaml", tmp_path, **StandIn(tmp_path / "gpu").env, CUDA_VISIBLE_DEVICES=None) == "cuda:0"
    )
