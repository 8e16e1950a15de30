"""The owner of everything that a session holds."""

import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from enum import IntEnum
from typing import Protocol, TypeVar

from arenad.server.core.errors import Poisoned, SessionEnded
from arenad.server.core.quota import UNLIMITED, Quota, take_all
from arenad.server.core.units import format_bytes, plural


class Kind(IntEnum):
    """In order of release: nothing is released while something that may still use it is alive."""

    WORK = 0  # threads that work for the session
    QUEUE = 1
    MODULE = 2
    BUFFER = 3
    SCRATCH = 4  # device memory that the daemon borrows for the length of one command
    FILE = 5


class Resource(Protocol):
    def close(self) -> None:
        """Gives the resource back to the driver or the OS, now. The arena calls it exactly once."""


R = TypeVar("R", bound=Resource)


@dataclass(frozen=True)
class Holdings:
    buffers: int = 0
    buffer_bytes: int = 0
    modules: int = 0
    module_bytes: int = 0
    queues: int = 0
    files: int = 0

    @classmethod
    def total(cls, parts: Iterable["Holdings"]) -> "Holdings":
        return cls(*map(sum, zip(*(part.as_dict().values() for part in parts), strict=True)))

    def as_dict(self) -> dict[str, int]:
        """`dataclasses.asdict` makes deep copies, which take twenty times as long."""
        return dict(vars(self))

    def __str__(self) -> str:
        modules = plural(self.modules, "module")
        if self.module_bytes:
            modules += f" ({format_bytes(self.module_bytes)})"
        return f"{plural(self.buffers, 'buffer')} ({format_bytes(self.buffer_bytes)}) and {modules}"


class Slot:
    """One resource's place in an arena, and the quota that it was charged."""

    __slots__ = ("kind", "resource", "size")

    def __init__(self, kind: Kind, size: int) -> None:
        self.kind = kind
        self.size = size
        self.resource: Resource | None = None

    def fill(self, resource: R) -> R:
        self.resource = resource
        return resource


class Arena:
    """One thread at a time changes an arena and its children; any thread may read `holdings`."""

    def __init__(
        self,
        memory: Sequence[Quota],
        counts: Mapping[Kind, Sequence[Quota]],
        on_failed_release: Callable[[Kind, Exception], None],
    ) -> None:
        self._memory = memory
        self._counts = counts
        self._on_failed_release = on_failed_release
        self._parent: Arena | None = None
        # Guards _slots and _children. A slot is in _slots exactly while it is charged and its resource is open.
        self._lock = threading.Lock()
        self._slots: dict[Slot, None] = {}
        self._children: dict[Arena, None] = {}
        self._closing = False

    def child(self) -> "Arena":
        """An arena that shares these quotas, and is released with this one at the latest."""
        self._refuse_if_closing()
        child = Arena(self._memory, self._counts, self._on_failed_release)
        child._parent = self
        with self._lock:
            self._children[child] = None
        return child

    @contextmanager
    def reserve(self, kind: Kind, size: int = 0) -> Iterator[Slot]:
        """Takes quota for a resource that the block acquires and puts in the slot. Undoes both if the block fails."""
        self._refuse_if_closing()
        slot = Slot(kind, size)
        take_all(self._charges(slot))
        with self._lock:
            self._slots[slot] = None
        try:
            yield slot
        except BaseException:
            self.release(slot)
            raise

    @property
    def room(self) -> int:
        """The bytes that could still be reserved."""
        least = UNLIMITED
        for quota in self._memory:
            if (room := quota.room) < least:
                least = room
        return least

    def resize(self, slot: Slot, size: int) -> None:
        """Records that a resource has grown or shrunk by itself."""
        for quota in self._memory:
            quota.adjust(size - slot.size)
        slot.size = size

    def holdings(self) -> Holdings:
        counts, sizes = [0] * len(Kind), [0] * len(Kind)
        for _, slot in self._everything():
            counts[slot.kind] += 1
            sizes[slot.kind] += slot.size
        return Holdings(
            buffers=counts[Kind.BUFFER],
            buffer_bytes=sizes[Kind.BUFFER],
            modules=counts[Kind.MODULE],
            module_bytes=sizes[Kind.MODULE],
            queues=counts[Kind.QUEUE],
            files=counts[Kind.FILE],
        )

    def release(self, slot: Slot) -> None:
        """Closes one resource. A failure is reported and goes no further, unless it is `Poisoned`."""
        if slot not in self._slots:
            return
        resource, slot.resource = slot.resource, None
        try:
            if resource is not None:
                resource.close()
        except Poisoned:
            raise  # Code still runs, so nothing that it can reach may be released.
        except Exception as error:
            self._on_failed_release(slot.kind, error)
        with self._lock:
            del self._slots[slot]
        for quota, amount in self._charges(slot):
            quota.adjust(-amount)

    def close(self, after_each: Callable[[], None] = lambda: None) -> None:
        """Releases everything here and in every child, kind by kind. Idempotent."""
        family = self._family()
        for arena in family:
            arena._closing = True
        newest_first = self._everything()[::-1]
        for arena, slot in sorted(newest_first, key=lambda owned: owned[1].kind):
            arena.release(slot)
            after_each()
        for arena in family:
            if parent := arena._parent:
                with parent._lock:
                    del parent._children[arena]
                arena._parent = None

    def _family(self) -> list["Arena"]:
        with self._lock:
            children = list(self._children)
        return [self, *(arena for child in children for arena in child._family())]

    def _everything(self) -> list[tuple["Arena", Slot]]:
        owned: list[tuple[Arena, Slot]] = []
        for arena in self._family():
            with arena._lock:
                owned += [(arena, slot) for slot in arena._slots]
        return owned

    def _charges(self, slot: Slot) -> list[tuple[Quota, int]]:
        return [(quota, 1) for quota in self._counts.get(slot.kind, ())] + [(q, slot.size) for q in self._memory]

    def _refuse_if_closing(self) -> None:
        if self._closing:
            raise SessionEnded
