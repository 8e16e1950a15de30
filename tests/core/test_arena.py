"""Arenas nest, share quotas, and release in order."""

import weakref

import pytest

from arenad.server.core.arena import Arena, Holdings, Kind
from arenad.server.core.errors import Poisoned, QuotaExceeded, SessionEnded
from arenad.server.core.quota import Quota
from doubles.world import KINDS


class Shelf:
    """An arena of 100 bytes, and the names of what it has released."""

    def __init__(self):
        self.quota = Quota.of_memory(100, "the test", "nothing")
        self.closed, self.failed = [], []
        self.arena = Arena([self.quota], {}, lambda kind, error: self.failed.append(kind))

    def put(self, arena, kind, name, size=0, error=None):
        closed = self.closed

        class Thing:
            def close(self):
                closed.append(name)
                if error:
                    raise error

        with arena.reserve(kind, size) as slot:
            slot.fill(Thing())


def test_closing_a_child_arena_leaves_its_parent_and_siblings_alone():
    shelf = Shelf()
    first, second = shelf.arena.child(), shelf.arena.child()
    for arena, name in ((shelf.arena, "input"), (first, "first"), (first.child(), "nested"), (second, "second")):
        shelf.put(arena, Kind.BUFFER, name, 25)
    with pytest.raises(QuotaExceeded):
        shelf.put(second, Kind.BUFFER, "one too many", 1)
    first.close()
    assert sorted(shelf.closed) == ["first", "nested"]
    assert (shelf.arena.holdings(), shelf.quota.room) == (Holdings(buffers=2, buffer_bytes=50), 50)


def test_a_family_of_arenas_is_released_kind_by_kind_and_once():
    shelf = Shelf()
    child = shelf.arena.child()
    for kind in (Kind.BUFFER, Kind.QUEUE, Kind.FILE, Kind.MODULE):
        shelf.put(child, kind, kind, 10, OSError())
        shelf.put(shelf.arena, kind, kind, 10)
    for arena in (shelf.arena, child, shelf.arena):
        arena.close()
    assert shelf.closed == [kind for kind in KINDS for _ in range(2)]
    assert (shelf.failed, shelf.quota.room) == (list(KINDS), 100)
    for refused in (shelf.arena.child, lambda: shelf.put(child, Kind.BUFFER, "late")):
        with pytest.raises(SessionEnded):
            refused()


def test_a_parent_arena_forgets_a_closed_child():
    shelf = Shelf()
    child = shelf.arena.child()
    child.close()
    child = weakref.ref(child)
    assert child() is None


def test_buffers_outlive_a_module_whose_code_will_not_stop():
    shelf = Shelf()
    shelf.put(shelf.arena, Kind.BUFFER, "buffer", 10)
    shelf.put(shelf.arena, Kind.MODULE, "module", error=Poisoned())
    with pytest.raises(Poisoned):
        shelf.arena.close()
    assert (shelf.closed, shelf.quota.room) == (["module"], 90)
