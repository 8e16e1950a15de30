"""systemd's notification protocol; see sd_notify(3)."""

import contextlib
import os
import socket
import time
from collections.abc import Sequence

from arenad.server.host.service.report import Reporter
from arenad.shared.address import Address
from arenad.shared.local_token import state_dir

_PINGS_A_PERIOD = 4


class Notifier(Reporter):
    def __init__(self) -> None:
        """Takes systemd's variables out of the environment, since no child may speak for the service."""
        super().__init__(state_dir())
        target = os.environ.pop("NOTIFY_SOCKET")
        self._target = "\0" + target[1:] if target.startswith("@") else target
        period, watched = os.environ.pop("WATCHDOG_USEC", ""), os.environ.pop("WATCHDOG_PID", str(os.getpid()))
        self._pause = int(period) / 1e6 / _PINGS_A_PERIOD if period.isdecimal() and watched == str(os.getpid()) else 0
        self._next_ping = 0.0

    def alive(self) -> None:
        if self._pause and (now := time.monotonic()) >= self._next_ping:
            self._next_ping = now + self._pause
            self._send("WATCHDOG=1")

    def serving(self, address: Address, devices: Sequence[str]) -> None:
        super().serving(address, devices)
        self._send(f"READY=1\nSTATUS=Serving {', '.join(devices)} at {address}")

    def stopping(self) -> None:
        self._send("STOPPING=1\nSTATUS=Ending sessions")

    def _send(self, text: str) -> None:
        with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as channel:
            channel.settimeout(1)
            channel.sendto(text.encode(), self._target)
