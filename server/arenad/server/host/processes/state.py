"""The state folder:

    token                    made on first use, unless ARENAD_TOKEN is set
    cache/                   the guard and compiled kernels; safe to delete
    run/ID.lock, run/ID/     one supervisor's, with a folder for each daemon that it starts

Several daemons can share one.
"""

import contextlib
import os
import secrets
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from arenad.server.host.config.file import ConfigError, read_text
from arenad.server.system import create_private
from arenad.shared.local_token import token_file
from arenad.shared.locking import try_lock
from arenad.v1.conventions import is_valid_token


def find_token() -> str:
    """Raises `OSError` or `ConfigError`."""
    if token := os.environ.get("ARENAD_TOKEN", "").strip():
        source = "ARENAD_TOKEN"
    else:
        source = str(path := token_file())
        if not path.exists():
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)  # It may have been deleted since the start.
            # Linked into place whole, so that two daemons that start together agree.
            with tempfile.TemporaryDirectory(dir=path.parent) as folder, contextlib.suppress(FileExistsError):
                create_private(draft := Path(folder, "token"), secrets.token_urlsafe(32).encode() + b"\n")
                path.hardlink_to(draft)
        if path.stat().st_mode & 0o077:
            path.chmod(0o600)
        token = read_text(path, "token file").strip()
    if not is_valid_token(token):
        raise ConfigError(
            f"{source} is not a valid token. Use one line of printable ASCII, or remove it to get one made."
        )
    return token


@contextlib.contextmanager
def run_folder(state: Path) -> Iterator[Path]:
    """A folder that goes when the block ends, or else when the next supervisor starts."""
    runs = state / "run"
    runs.mkdir(mode=0o700, exist_ok=True)
    for lock in runs.glob("*.lock"):
        with contextlib.suppress(OSError), lock.open("rb") as file:
            if try_lock(file):
                _remove(lock, file)
    while True:
        lock = runs / f"{secrets.token_hex(6)}.lock"
        with lock.open("xb") as file:
            if try_lock(file) and lock.exists():  # Else another supervisor's sweep got there first.
                try:
                    lock.with_suffix("").mkdir()
                    yield lock.with_suffix("")
                finally:
                    _remove(lock, file)
                return


def _remove(lock: Path, held: IO[bytes]) -> None:
    shutil.rmtree(lock.with_suffix(""), ignore_errors=True)
    if sys.platform == "win32":  # It deletes no file that is open, by us or by another supervisor's sweep.
        held.close()
    with contextlib.suppress(FileNotFoundError, PermissionError):
        lock.unlink()
