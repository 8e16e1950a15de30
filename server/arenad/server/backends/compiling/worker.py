"""A compile worker: runs one job after another, each in an empty folder, and keeps nothing of them."""

import contextlib
import os
import shutil
from pathlib import Path

from arenad.server.core.errors import Refusal
from arenad.server.system import adopt_parent


def main() -> None:
    daemon = adopt_parent()
    folder = Path(os.environ["TMPDIR"], "job")
    with contextlib.suppress(EOFError):
        while True:
            job = daemon.recv()
            folder.mkdir()
            with contextlib.chdir(folder):
                try:
                    result = job.run()
                except Refusal as refusal:
                    result = refusal
                except Exception as error:
                    result = job.failed(f"failed with {error!r:.300}")
            shutil.rmtree(folder)
            daemon.send(result)


if __name__ == "__main__":
    main()
