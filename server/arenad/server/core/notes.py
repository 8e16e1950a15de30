"""What is running on each device, kept where it can be read after the process has died."""

import json
import mmap
from dataclasses import dataclass
from pathlib import Path

_SLOT = 512
_SLOTS = 128


@dataclass(frozen=True)
class InFlight:
    session: int  # 0 while the daemon itself is opening or probing the device
    device: str
    what: str

    def encode(self) -> bytes:
        what = self.what
        while len(line := json.dumps([self.session, self.device, what]).encode()) >= _SLOT:
            what = what[: len(what) // 2]
        return line + b"\n"


class Note:
    """One slot, written by one thread. A store to a shared mapping outlives its process, and costs no system call."""

    def __init__(self, memory: mmap.mmap, start: int) -> None:
        self._memory = memory
        self._start = start

    def write(self, encoded: bytes) -> None:
        self._memory[self._start : self._start + len(encoded)] = encoded

    def clear(self) -> None:
        self._memory[self._start] = 0


class Notebook:
    def __init__(self, path: Path) -> None:
        with path.open("w+b") as file:
            file.write(bytes(_SLOT * _SLOTS))
            file.flush()
            self._memory = mmap.mmap(file.fileno(), 0)
        self._starts = iter(range(0, _SLOT * _SLOTS, _SLOT))

    def new_note(self) -> Note:
        return Note(self._memory, next(self._starts))


def read_notes(path: Path) -> list[InFlight]:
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
