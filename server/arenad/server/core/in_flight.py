"""What is running on each device, kept where it can be read after the process has died."""

import json
import mmap
import threading
from dataclasses import dataclass
from pathlib import Path

_SLOT = 512
_SLOTS = 128
NOBODY = -1  # the session of code that cannot be traced to one


@dataclass(frozen=True)
class InFlight:
    session: int  # 0 while the daemon itself is opening or probing the device
    device: str
    what: str
    candidate: int | None = None

    def encode(self) -> bytes:
        what = self.what
        while len(line := json.dumps([self.session, self.device, what, self.candidate]).encode()) >= _SLOT:
            what = what[: len(what) // 2]
        return line + b"\n"


class InFlightSlot:
    """One slot, written by one thread. A store to a shared mapping outlives its process, and costs no system call."""

    def __init__(self, memory: mmap.mmap, start: int) -> None:
        self._memory = memory
        self._start = start

    def write(self, encoded: bytes) -> None:
        self._memory[self._start : self._start + len(encoded)] = encoded

    def clear(self) -> None:
        self._memory[self._start] = 0


class SharedInFlightSlot:
    """For code that runs outside any device's turn. While it does, a crash cannot be pinned on a kernel."""

    def __init__(self, note: InFlightSlot, what: InFlight) -> None:
        self._note = note
        self._encoded = what.encode()
        self._lock = threading.Lock()  # guards _users and the note
        self._users = 0

    def __enter__(self) -> None:
        with self._lock:
            self._users += 1
            self._note.write(self._encoded)

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._note.clear()


class InFlightFile:
    def __init__(self, path: Path) -> None:
        with path.open("w+b") as file:
            file.write(bytes(_SLOT * _SLOTS))
            file.flush()
            self._memory = mmap.mmap(file.fileno(), 0)
        self._starts = iter(range(0, _SLOT * _SLOTS, _SLOT))

    def new_slot(self) -> InFlightSlot:
        return InFlightSlot(self._memory, next(self._starts))


def read_in_flight(path: Path) -> list[InFlight]:
    try:
        data = path.read_bytes()
    except OSError:
        return []
    notes = []
    for start in range(0, len(data), _SLOT):
        try:
            notes.append(InFlight(*json.loads(data[start : start + _SLOT].partition(b"\n")[0].decode())))
        except (ValueError, TypeError):
            continue  # cleared, or cut short by the death
    return notes
