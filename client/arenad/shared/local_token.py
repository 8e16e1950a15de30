"""Where a daemon keeps its token, for clients on the same machine to find."""

import os
from pathlib import Path


def state_dir() -> Path:
    if chosen := os.environ.get("ARENAD_STATE_DIR"):
        return Path(chosen).expanduser().absolute()
    import platformdirs

    return platformdirs.user_state_path("arenad", appauthor=False)


def token_file() -> Path:
    return state_dir() / "token"
