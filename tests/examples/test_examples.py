"""The examples, and the code in the README and the client's page, run as they are written."""

import re
import subprocess
import sys

import pytest

from fixtures.harness import ROOT
from fixtures.needs import need_opencl


def run(daemon, *arguments):
    env = daemon.env | {"ARENAD_ADDRESS": daemon.address}
    done = subprocess.run([sys.executable, *arguments], env=env, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_saxpy_example_survives_its_bad_candidates_and_names_a_good_one(daemon):
    output = run(daemon, ROOT / "examples/tune_saxpy.py")
    assert "UNROLL=0: SessionTimeout" in output and "UNROLL=3: KernelFault" in output
    assert re.search(r"Best: UNROLL=(1|4|16|64)\n", output)


@pytest.mark.parametrize("page", ["README.md", "docs/client.md", "docs/sweeps.md"])
def test_first_code_on_the_page_runs(daemon, page):
    code = re.search(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)[1]
    if "opencl" in code:
        need_opencl()
    assert "Timing: median" in run(daemon, "-c", code)
