"""Streams that have closed a session, and wait a moment for their client's next."""

import threading
from collections.abc import Callable

KEPT_SECONDS = 1.0
# Each holds a thread, out of those that the server keeps spare for status and health calls.
MOST_KEPT = 64


class KeptStreams:
    """A stream is known by the function that ends it. Whoever takes that out, and nobody else, decides its fate."""

    def __init__(self) -> None:
        self._lock = threading.Lock()  # guards the two below
        self._parked: set[Callable[[], None]] = set()
        self._closed = False

    def enter(self, end: Callable[[], None]) -> bool:
        """Whether there was room."""
        with self._lock:
            if room := not self._closed and len(self._parked) < MOST_KEPT:
                self._parked.add(end)
            return room

    def leave(self, end: Callable[[], None]) -> bool:
        """Whether it was still there."""
        with self._lock:
            if found := end in self._parked:
                self._parked.remove(end)
            return found

    def close(self) -> None:
        """Ends them all, and takes no more."""
        with self._lock:
            parked, self._parked, self._closed = self._parked, set(), True
        for end in parked:
            end()
