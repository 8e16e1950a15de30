"""Catches what native code writes to standard output and standard error."""

import ctypes
import os
import select
import sys

_CAPACITY = 64 << 10


class NativeOutput:
    """Points descriptors 1 and 2 at a pipe, for good, and gives Python's own streams the originals.

    The pipe never blocks. Once it is full, writes fail, so an endless printer costs nothing and needs no reader.
    """

    def __init__(self) -> None:
        for name in ("stdout", "stderr"):
            stream = getattr(sys, name)
            stream.flush()
            setattr(sys, name, os.fdopen(os.dup(stream.fileno()), "w", 1, "utf-8", "backslashreplace"))
        self._reader, self._writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        os.dup2(self._writer, 1)
        os.dup2(self._writer, 2)
        self._readable = select.poll()
        self._readable.register(self._reader, select.POLLIN)
        self._writable = select.poll()
        self._writable.register(self._writer, select.POLLOUT)
        # Line by line, so that the two streams keep their order and a crash loses no finished line.
        libc = ctypes.CDLL(None)
        libc.setlinebuf(ctypes.c_void_p.in_dll(libc, "stdout"))

    def take(self) -> bytes:
        if not self._readable.poll(0):
            return b""
        full = not self._writable.poll(0)
        printed = os.read(self._reader, 16 * _CAPACITY)
        return printed[:_CAPACITY] + b"\n[output cut]\n" if full or len(printed) > _CAPACITY else printed
