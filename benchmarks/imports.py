"""A process that imports the client, or prints the help, beside one that imports grpc and numpy."""

import subprocess
import sys
from collections.abc import Iterator
from functools import partial

from bench import Bench, Result, interleave, timed
from fixtures.harness import ARENAD, clean_environment

_PEER = "import grpc, numpy"
_COMMANDS = {
    _PEER: [sys.executable, "-c", _PEER],
    "import arenad.client": [sys.executable, "-c", "import arenad.client"],
    "arenad --help": [*ARENAD, "--help"],
}


def run(bench: Bench) -> Iterator[Result]:
    # An installed package has its bytecode and a checkout may not, so the warm-up round compiles both sides' alike.
    env = clean_environment(PYTHONDONTWRITEBYTECODE=None, PYTHONPYCACHEPREFIX=bench.folder / "bytecode")
    start = partial(subprocess.run, env=env, stdout=subprocess.DEVNULL, check=True)
    seconds = interleave({case: timed(partial(start, command)) for case, command in _COMMANDS.items()}, bench.repeats)
    peer = seconds.pop(_PEER)
    for case, ours in seconds.items():
        yield Result.cost(case, _PEER, ours, peer, at_most=1.5)
