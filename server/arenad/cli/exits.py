"""How commands fail: one message and an exit status, never a traceback."""

import contextlib
import signal
import sys
from collections.abc import Iterator
from typing import NoReturn

import typer

FAILED = 1
WRONG_USAGE = 2


def fail(message: object, status: int = FAILED) -> NoReturn:
    print(f"arenad: {message}", file=sys.stderr)
    raise typer.Exit(status)


def exit_on(number: signal.Signals, status: int) -> None:
    """Makes the signal unwind the stack, so that folders and processes are cleaned up."""
    signal.signal(number, lambda *_: sys.exit(status))


def require_daemon_platform() -> None:
    if sys.platform not in ("linux", "win32"):
        fail("the daemon runs on Linux and Windows only. The client and `arenad status` work here.")


@contextlib.contextmanager
def reporting_errors() -> Iterator[None]:
    try:
        yield
    except typer.Exit:
        raise
    except Exception as error:
        from arenad.client import ArenadError
        from arenad.server.core.errors import Unavailable
        from arenad.server.host.config.file import ConfigError

        if isinstance(error, ConfigError):
            fail(error, WRONG_USAGE)
        if isinstance(error, ArenadError | Unavailable):
            fail(error)
        raise
