"""How a session ended, and what its client is told."""

import threading
from dataclasses import dataclass
from enum import Enum
from typing import Protocol

from arenad.server.core.arena import Holdings
from arenad.server.core.units import format_seconds


class Reason(Enum):
    CLOSE = "close"
    DISCONNECT = "disconnect"
    LAUNCH_TIMEOUT = "launch_timeout"
    IDLE_TIMEOUT = "idle_timeout"
    SESSION_TIMEOUT = "session_timeout"
    FAULT = "fault"
    DEVICE_RESET = "device_reset"
    SHUTDOWN = "shutdown"
    RESTART = "restart"
    OPERATOR = "operator"


@dataclass(frozen=True)
class Ending:
    reason: Reason
    message: str
    held: Holdings
    released: bool
    stop_seconds: float | None = None  # None if no code was running
    teardown_seconds: float = 0
    cause: str = ""  # the start of the message, which says what happened
    candidate: int | None = None  # of a sweep, if one brought the daemon down


@dataclass(frozen=True)
class Cause:
    """Why a session ends. Its methods word what the client is told."""

    reason: Reason
    why: str
    at: float

    def released(self, held: Holdings, stop_seconds: float | None, teardown_seconds: float) -> Ending:
        message = f"{self.why} The session has ended; reclaimed {held}."
        return Ending(self.reason, message, held, True, stop_seconds, teardown_seconds, self.why)

    def unreleased(self, held: Holdings, code_runs: bool, grace: float | None) -> Ending:
        if code_runs:
            outlook = f"its code is still running, and its {held} are reclaimed when that ends."
            if grace is not None:
                outlook += f" If it does not within {format_seconds(grace)}, the daemon restarts to stop it."
        elif self.reason is Reason.RESTART:
            outlook = f"the daemon's restart releases its {held}."
        else:
            outlook = f"its {held} are being reclaimed."
        return Ending(self.reason, f"{self.why} The session has ended; {outlook}", held, released=False, cause=self.why)

    def abandoned(self, held: Holdings, trouble: str) -> Ending:
        message = f"{self.why} The daemon restarts to release its {held}."
        return Ending(self.reason, message, held, False, cause=trouble if self.reason is Reason.CLOSE else self.why)


class Listener(Protocol):
    """The front end that serves a session. Neither method is called on the watchdog's thread."""

    def ended(self, ending: Ending) -> None:
        """Tell the client. Called once, and may come before the arena is released."""

    def released(self) -> None:
        """Nothing is left of the session. Called once, after `ended`."""


class OnceListener:
    """Passes on the first ending only, whichever thread brings it."""

    def __init__(self, listener: Listener) -> None:
        self._lock = threading.Lock()  # guards the two below, and makes `released` wait for `ended`
        self._listener: Listener | None = listener
        self._told = False

    def ended(self, ending: Ending) -> None:
        with self._lock:
            if self._listener and not self._told:
                self._told = True
                self._listener.ended(ending)

    def released(self) -> None:
        with self._lock:
            listener, self._listener = self._listener, None
        if listener:
            listener.released()
