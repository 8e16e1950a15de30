"""`make -s standin`: prints the shell's `export` lines with which a daemon sees the stand-in as cuda:0."""

import os
import shlex
import sys
from pathlib import Path

import platformdirs

from . import StandIn


def exports(folder: Path) -> dict[str, str]:
    variables = StandIn(folder).env
    for name in ("LD_LIBRARY_PATH", "PYTHONPATH"):
        entries = [variables[name], *os.environ.get(name, "").split(os.pathsep)]
        variables[name] = os.pathsep.join(dict.fromkeys(filter(None, entries)))
    # The user's compile cache outlives this checkout's build folder, and a cubin from it runs only with its record.
    records = platformdirs.user_cache_path("arenad-standin")
    return variables | {"STANDIN_RECORDS": str(records), "CUDA_VISIBLE_DEVICES": "0"}


if __name__ == "__main__":
    for name, value in exports(Path(sys.argv[1])).items():
        print(f"export {name}={shlex.quote(value)}")
