"""A daemon for one command's own use."""

import contextlib
import json
import os
import secrets
import signal
import sys
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from arenad.cli.exits import exit_on, require_daemon_platform
from arenad.cli.target import Target
from arenad.client import Client, connect
from arenad.server.backends.toolchain import zig_cache
from arenad.server.core.errors import Unavailable
from arenad.server.system import Child
from arenad.shared.local_token import state_dir


@dataclass(frozen=True)
class PrivateDaemon:
    client: Client
    state: Path


@contextlib.contextmanager
def private_daemon(settings: Mapping[str, object], *, lasting: bool = False) -> Iterator[PrivateDaemon]:
    """A real `arenad serve` on a free loopback port, with a state folder of its own. It ends with this process.

    A `lasting` one shares the user's state folder instead, so that what it compiles is kept for the next.
    """
    exit_on(signal.SIGTERM, 128 + signal.SIGTERM)
    with tempfile.TemporaryDirectory(prefix="arenad-", ignore_cleanup_errors=True) as name:
        state, token = state_dir() if lasting else Path(name), secrets.token_urlsafe(32)
        config, log = Path(name, "config.yaml"), Path(name, "log")
        config.write_text(json.dumps({**settings, "listen": "127.0.0.1:0", "log": {"level": "error"}}))
        environment = {"ARENAD_STATE_DIR": str(state)} | ({"ARENAD_TOKEN": token} if lasting else {})
        if sys.platform == "win32":  # There zig takes a minute or more to fill its cache, so the user's own is shared.
            environment["ZIG_GLOBAL_CACHE_DIR"] = zig_cache(state_dir() / "cache")
        with log.open("wb") as output:
            child = Child("arenad.cli", ["serve", "--config", str(config)], environment, output)
        try:
            try:
                address = child.channel.recv()
            except EOFError:
                said = log.read_text(errors="replace").strip().removeprefix("arenad: ")
                raise Unavailable(said or "the private daemon ended as it started.") from None
            with connect(address, token=token if lasting else (state / "token").read_text(), timeout=30) as client:
                yield PrivateDaemon(client, state)
        finally:
            _stop(child)


@contextlib.contextmanager
def named_or_private(target: Target, settings: Mapping[str, object]) -> Iterator[Client]:
    """A client of the daemon that the options or the environment name, or else of a lasting private one."""
    if any(vars(target).values()) or os.environ.get("ARENAD_ADDRESS") or os.environ.get("ARENAD_BUNDLE"):
        with target.connect() as client:
            yield client
        return
    require_daemon_platform()
    with private_daemon(settings, lasting=True) as daemon:
        yield daemon.client


def _stop(child: Child) -> None:
    """Gently first: killed, its own children would still be writing to the folder as that is deleted."""
    with contextlib.closing(child), contextlib.suppress(EOFError, OSError):
        child.ask_to_stop()
        while child.channel.poll(10):  # until it exits
            child.channel.recv()
