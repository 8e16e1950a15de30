"""Gives what a kernel prints to the session that ran it."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_MIXED = b"[output lost: a kernel on another device was printing at the same time]\n"


class KernelOutput:
    """All kernels share the process's standard output. Text that could be either of two sessions' goes to neither."""

    def __init__(self, take: Callable[[], bytes]) -> None:
        self._take = take
        self._lock = threading.Lock()  # guards the two below, and calls of _take
        self._printers = 0
        self._overlapped = False

    @contextmanager
    def capture(self, deliver: Callable[[bytes], None]) -> Iterator[None]:
        with self._lock:
            self._overlapped = self._printers > 0
            if not self._printers:
                self._take()  # nobody's: a destructor's, or a driver's own
            self._printers += 1
        try:
            yield
        finally:
            with self._lock:
                self._printers -= 1
                printed = self._take()
                mixed = self._overlapped
            if printed:
                deliver(_MIXED if mixed else printed)
