"""The two kinds of activity, besides waiting: calls to a driver, and runs of a client's code."""

import math
from collections.abc import Callable
from typing import Self

from arenad.server.core.scopes import Activity, Scope
from arenad.server.core.silicon import Silicon
from arenad.server.core.units import format_seconds

DRIVER_SECONDS = 30.0
_SLOWEST_COPY = 50e6  # bytes a second


class DriverWork(Activity):
    """The daemon's own work, which may call a driver and move `size` bytes. Nothing can stop it but a restart.

    A driver may hold any call back behind a kernel, so the time that kernels take on the same silicon does not count.
    """

    __slots__ = ()

    def __init__(self, scope: Scope, silicon: Silicon, what: str, size: int = 0, *, shielded: bool = False) -> None:
        super().__init__(scope, what, DRIVER_SECONDS + size / _SLOWEST_COPY, silicon.idle_seconds, None, shielded)

    def left(self) -> float:
        """At least a second, or the watchdog would spin while a long kernel holds this clock still."""
        return max(left, 1.0) if (left := super().left()) > 0 else left

    def __str__(self) -> str:
        return f"the device's driver hung for {format_seconds(round(self.seconds))} while the daemon was {self.what}."


class CodeRun(Activity):
    """One run of a client's code, on the device's thread. It may take its `timeout`, times `stretch`."""

    __slots__ = ("_note", "_silicon", "began", "expected", "timeout")

    def __init__(
        self,
        scope: Scope,
        silicon: Silicon,
        what: str,
        note: bytes,
        stop: Callable[[], None],
        timeout: float | None,
        stretch: float = 1,
        expected: float = 0,
    ) -> None:
        """If `expected` is not 0, the code is known to end by itself in about that long."""
        super().__init__(scope, what, math.inf if timeout is None else timeout * stretch, silicon.clock, stop)
        self._silicon = silicon
        self._note = note
        self.timeout = timeout
        self.expected = expected

    def __enter__(self) -> Self:
        self.since = self.began = self.clock()
        self.scope.add(self)
        self._silicon.begin_run(self._note, self.began)
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._silicon.end_run()
        self.scope.remove(self)

    def __str__(self) -> str:
        return f"{self.what} ran past its launch timeout of {format_seconds(self.timeout or 0)}."
