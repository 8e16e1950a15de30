"""A daemon for one command's own use."""

import contextlib
import json
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from arenad.client import Client, connect
from arenad.server.core.errors import Unavailable
from arenad.server.system import Child


@dataclass(frozen=True)
class PrivateDaemon:
    client: Client
    state: Path


@contextlib.contextmanager
def private_daemon(settings: Mapping[str, object]) -> Iterator[PrivateDaemon]:
    """A real `arenad serve` on a free loopback port, with a state folder of its own. It ends with this process."""
    with tempfile.TemporaryDirectory(prefix="arenad-", ignore_cleanup_errors=True) as name:
        state = Path(name)
        config, log = state / "config.yaml", state / "log"
        config.write_text(json.dumps({**settings, "listen": "127.0.0.1:0", "log": {"level": "error"}}))
        with log.open("wb") as output:
            child = Child("arenad.cli", ["serve", "--config", str(config)], {"ARENAD_STATE_DIR": name}, output)
        with contextlib.closing(child):
            try:
                address = child.channel.recv()
            except EOFError:
                raise Unavailable(log.read_text(errors="replace").strip().removeprefix("arenad: ")) from None
            try:
                with connect(address, token=(state / "token").read_text(), timeout=30) as client:
                    yield PrivateDaemon(client, state)
            finally:
                child.ask_to_stop()
                child.channel.poll(10)  # until it exits
