"""`arenad serve`."""

from pathlib import Path

from arenad.cli.exits import WRONG_USAGE, fail
from arenad.server import system
from arenad.server.host.configfile import load_config
from arenad.server.host.serving import serve
from arenad.v1.conventions import Address


def run(path: Path | None, listen: str | None) -> None:
    parent = system.adopt_parent() if system.has_parent() else None
    config = load_config(path)
    if listen is not None:
        try:
            config = config.model_copy(update={"listen": Address.parse(listen)})
        except ValueError as error:
            fail(f"--listen: {error}", WRONG_USAGE)
    serve(config, on_ready=lambda address: parent.send(str(address)) if parent else None)
