"""Taking turns on a piece of silicon."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from queue import SimpleQueue
from typing import Generic, TypeVar, cast

from arenad.server import system
from arenad.server.core.errors import SessionEnded
from arenad.server.core.scopes import Activity

T = TypeVar("T")
Quieten = Callable[[], AbstractContextManager[object]]
"""Keeps the daemon's other processes off the silicon, for as long as the block lasts."""


class Turn(Generic[T]):
    """One piece of work in the queue."""

    def __init__(self, work: Callable[[], T]) -> None:
        self._work = work
        self.queued_at = time.perf_counter()
        self._value: T | None = None
        self._error: BaseException | None = None
        self._done = threading.Lock()  # held until the work has run or was withdrawn
        self._done.acquire()

    def result(self) -> T:
        self._done.acquire()
        if self._error is None:
            return cast(T, self._value)
        try:
            raise self._error
        finally:
            self._error = None  # or the traceback and this turn would keep each other alive

    def run(self) -> None:
        try:
            self._value = self._work()
        except BaseException as error:
            self._error = error
        self._done.release()

    def abandon(self) -> None:
        self._error = SessionEnded()
        self._done.release()


class Turns:
    """One long-lived thread runs every kernel, in order of arrival. Copies go on beside it, except while it measures.

    Devices that share silicon share one of these, so that timings are clean and blame is certain.
    """

    def __init__(
        self, name: str, on_wait: Callable[[float], None] = lambda seconds: None, quieten: Quieten = nullcontext
    ) -> None:
        self.processors = system.allowed_processors()  # as they are when no measurement has narrowed them
        self._quieten = quieten
        self._on_wait = on_wait
        self._lock = threading.Lock()  # guards all of the below
        self._gate = threading.Condition(self._lock)
        self._queue: deque[Turn[object]] = deque()
        self._measuring = False
        self._copying = 0
        self._held_back = 0
        self._stopped = False
        self._asleep = False  # The thread waits for _bell, and whoever clears this rings it.
        self._bell: SimpleQueue[None] = SimpleQueue()  # A Condition would cost every launch more.
        threading.Thread(target=self._serve, name=f"device {name}", daemon=True).start()

    @property
    def contended(self) -> bool:
        return bool(self._queue or self._held_back)

    def run(self, work: Callable[[], T], waiter: Activity) -> T:
        """Waits for its turn, and for its end. If the waiter's scope is cancelled first, it never begins."""
        turn = cast(Turn[object], Turn(work))
        with waiter.waiting(partial(self._withdraw, turn)):
            with self._lock:
                self._queue.append(turn)
                self._wake()
            return cast(T, turn.result())

    @contextmanager
    def copying(self, waiter: Activity) -> Iterator[None]:
        """Waits for a measurement under way."""
        with self._lock:
            if self._measuring:
                self._held_back += 1
                try:
                    self._wait_for(lambda: not self._measuring, waiter)
                finally:
                    self._held_back -= 1
                    self._gate.notify_all()
            self._copying += 1
        try:
            yield
        finally:
            with self._lock:
                self._copying -= 1
                self._gate.notify_all()

    @contextmanager
    def measuring(self, waiter: Activity) -> Iterator[None]:
        """Keeps copies out. Only for work that has the turn."""
        try:
            with self._lock:
                self._wait_for(lambda: not self._held_back, waiter)  # or back-to-back measurements would starve them
                self._measuring = True
                self._wait_for(lambda: not self._copying, waiter)
            with self._quieten():
                yield
        finally:
            with self._lock:
                self._measuring = False
                self._gate.notify_all()

    def stop(self) -> None:
        with self._lock:
            self._stopped = True
            self._wake()

    def _withdraw(self, turn: Turn[object]) -> None:
        with self._lock:
            if turn in self._queue:
                self._queue.remove(turn)
                turn.abandon()

    def _wait_for(self, condition: Callable[[], bool], waiter: Activity) -> None:
        """With the lock held."""
        if not condition():
            with waiter.waiting(self._notify):
                self._gate.wait_for(lambda: condition() or waiter.scope.cancelled)
            if not condition():
                raise SessionEnded

    def _notify(self) -> None:
        with self._lock:
            self._gate.notify_all()

    def _wake(self) -> None:
        if self._asleep:
            self._asleep = False
            self._bell.put(None)

    def _serve(self) -> None:
        while turn := self._next():
            waited = time.perf_counter() - turn.queued_at
            turn.run()
            self._on_wait(waited)  # while the thread that wants the result is still waking
            del turn  # An idle device keeps nothing of its last session alive.

    def _next(self) -> Turn[object] | None:
        while True:
            with self._lock:
                if self._queue:
                    return self._queue.popleft()
                if self._stopped:
                    return None
                self._asleep = True
            self._bell.get()
