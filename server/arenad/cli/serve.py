"""`arenad serve`."""

import os
import sys
from collections.abc import Callable
from pathlib import Path

from arenad.cli.exits import WRONG_USAGE, fail
from arenad.server import system
from arenad.server.host.config.file import load_config, reload_config
from arenad.server.host.config.settings import Config
from arenad.server.host.processes.launcher import Launcher
from arenad.server.host.processes.serving import serve
from arenad.shared.address import Address


def run(path: Path | None, listen: str | None, adjust: Callable[[Config], Config] = lambda config: config) -> None:
    """`adjust` applies a command's other flags."""
    parent = system.adopt_parent() if system.has_parent() else None
    try:
        overrides = {} if listen is None else {"listen": Address.parse(listen)}
    except ValueError as error:
        fail(f"--listen: {error}", WRONG_USAGE)

    def read_again() -> Config:
        return adjust(reload_config(path)).model_copy(update=overrides)

    config = adjust(load_config(path)).model_copy(update=overrides)
    serve(config, lambda address: parent.send(str(address)) if parent else None, read_again, _find_overseer())


def _find_overseer() -> Launcher:
    if sys.platform == "linux" and os.environ.get("NOTIFY_SOCKET"):
        from arenad.server.host.service.linux.notify import Notifier

        return Notifier()
    return Launcher()
