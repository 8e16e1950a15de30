"""Offers the daemon's devices at a TVM tracker."""

import json
import secrets
import socket
import struct
import sys
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass

from structlog.typing import FilteringBoundLogger

from arenad.server.frontends.tvm.channel import configure
from arenad.server.frontends.tvm.connection import Admission
from arenad.shared.address import Address

_MAGIC = struct.pack("<i", 0x2F271)
_OFFER, _DESCRIBE, _UNCLAIMED = 3, 5, 7
_LONGEST_REPLY = 1 << 20
_TIMEOUT = 10.0
_POLL_SECONDS = 1.0
# For a client that has been given a key to come. It may have died, and then nobody else is told of the slot.
_CLAIM_SECONDS = 6.0


@dataclass(frozen=True)
class _Listing:
    """What the tracker is told."""

    key: str
    host: str | None
    port: int


class Tracker:
    """There is one slot for each GPU, or else one for the processors, so that a client never waits for its device.

    MetaSchedule always asks for device 0, so that is the slot's own GPU.
    """

    def __init__(
        self, address: Address, key: str, host: str | None, port: int, gpus: Sequence[str], log: FilteringBoundLogger
    ) -> None:
        """With no `host`, the tracker tells clients the address that it sees."""
        listing, count = _Listing(key, host, port), len(gpus) or 1
        log = log.bind(tracker=str(address), slots=count)
        self._slots = [
            _Slot(address, listing, [*gpus[index:], *gpus[:index]], log.bind(slot=index)) for index in range(count)
        ]

    def admit(self, key: str) -> Admission | None:
        return next((admission for slot in self._slots if (admission := slot.admit(key))), None)

    def stop(self) -> None:
        for slot in self._slots:
            slot.stop()


class _Slot:
    """Each has a connection of its own, since those are what TVM's tools count as servers."""

    def __init__(self, address: Address, listing: _Listing, gpus: Sequence[str], log: FilteringBoundLogger) -> None:
        self._address = address
        self._listing = listing
        self._gpus = gpus
        self._log = log
        self._lock = threading.Lock()  # guards the two below
        self._busy = False
        self._offer = ""  # the key at the tracker, which is good for one session
        self._wake = threading.Event()
        self._stopped = threading.Event()
        threading.Thread(target=self._keep_registered, name="tvm tracker", daemon=True).start()

    def admit(self, key: str) -> Admission | None:
        with self._lock:
            if not (self._offer and secrets.compare_digest(self._offer.encode(), key.encode())):
                return None
            self._offer, self._busy = "", True
        return Admission(self._gpus, self._give_back)

    def stop(self) -> None:
        """The tracker withdraws the offer when the connection closes."""
        self._stopped.set()
        self._wake.set()

    def _give_back(self) -> None:
        with self._lock:
            self._busy = False
        self._wake.set()

    def _keep_registered(self) -> None:
        complained = False
        while not self._stopped.is_set():
            try:
                with socket.create_connection((self._address.host, self._address.port), _TIMEOUT) as link:
                    self._register(link)
                    complained = False
                    self._keep_offering(link)
            except (OSError, ValueError) as error:
                if not complained:
                    self._log.warning("tracker_unreachable", why=str(error), action="trying again every second")
                complained = True
                self._stopped.wait(_POLL_SECONDS)

    def _register(self, link: socket.socket) -> None:
        listing = self._listing
        configure(link, _TIMEOUT)
        link.sendall(_MAGIC)
        if _receive(link, len(_MAGIC)) != _MAGIC:
            raise ValueError("what answers there is no TVM tracker")
        _tell(link, [_DESCRIBE, {"key": f"server:{listing.key}", "addr": [listing.host, listing.port]}])
        self._withdraw()  # A new connection starts with no offer.
        self._log.info("tracker_joined", key=listing.key)

    def _keep_offering(self, link: socket.socket) -> None:
        listing, seen_unclaimed = self._listing, 0.0
        while not self._stopped.is_set():
            self._wake.clear()
            if offer := self._new_offer():
                _tell(link, [_OFFER, listing.key, [listing.port, offer], listing.host])
                seen_unclaimed = time.monotonic()
            if self._wake.wait(_POLL_SECONDS):
                continue
            if not isinstance(unclaimed := _ask(link, [_UNCLAIMED]), list):
                raise ValueError(f"the tracker answered {unclaimed!r:.100}")
            if self._offer in unclaimed:
                seen_unclaimed = time.monotonic()
            elif time.monotonic() - seen_unclaimed > _CLAIM_SECONDS:
                self._withdraw()

    def _new_offer(self) -> str | None:
        with self._lock:
            if self._busy or self._offer:
                return None
            self._offer = f"{self._listing.key}:{secrets.token_hex(8)}"
            return self._offer

    def _withdraw(self) -> None:
        with self._lock:
            self._offer = ""


def _tell(link: socket.socket, request: list[object]) -> None:
    if (answer := _ask(link, request)) != 0:
        raise ValueError(f"the tracker answered {answer!r:.100}")


def _ask(link: socket.socket, request: list[object]) -> object:
    text = json.dumps(request).encode()
    link.sendall(struct.pack("<i", len(text)) + text)
    if (size := int.from_bytes(_receive(link, 4), "little")) > _LONGEST_REPLY:
        raise ValueError(f"the tracker's answer has {size} bytes")
    if sys.platform == "linux":  # The tracker sends the rest only once the length has been acknowledged.
        link.setsockopt(socket.IPPROTO_TCP, socket.TCP_QUICKACK, 1)
    try:
        return json.loads(_receive(link, size))
    except RecursionError:
        raise ValueError("the tracker's answer is nested too deeply") from None


def _receive(link: socket.socket, size: int) -> bytes:
    data = b""
    while len(data) < size:
        if not (more := link.recv(size - len(data))):
            raise ConnectionError("the tracker closed the connection")
        data += more
    return data
