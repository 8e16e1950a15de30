"""A worker together with the compilers that it has started."""

import contextlib
import os
import signal
import sys
from pathlib import Path

import psutil


def resident_bytes(worker: int) -> int:
    total = 0
    for pid in _members(worker):
        with contextlib.suppress(psutil.Error, OSError):  # With no descriptor to spare, the next look may do.
            total += psutil.Process(pid).memory_info().rss
    return total


def suspend(worker: int) -> None:
    """Not on Windows. The worker leads a process group, and must not have been reaped."""
    if sys.platform != "win32":
        with contextlib.suppress(ProcessLookupError):
            os.killpg(worker, signal.SIGSTOP)


def resume(worker: int) -> None:
    if sys.platform != "win32":
        with contextlib.suppress(ProcessLookupError):
            os.killpg(worker, signal.SIGCONT)


def _members(worker: int) -> list[int]:
    """psutil reads about every process on the machine to find children, so it serves only where Linux lists none."""
    members = [worker]
    if Path("/proc/thread-self/children").exists():
        for pid in members:
            with contextlib.suppress(OSError):  # It has just ended.
                for thread in Path(f"/proc/{pid}/task").iterdir():
                    with contextlib.suppress(OSError):
                        members += map(int, (thread / "children").read_bytes().split())
    else:
        with contextlib.suppress(psutil.Error):
            members += [child.pid for child in psutil.Process(worker).children(recursive=True)]
    return members
