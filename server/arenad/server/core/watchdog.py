"""One thread that keeps every deadline."""

import heapq
import itertools
import math
import threading
import time
from collections.abc import Callable


class Alarm:
    """Calls back on the watchdog's thread, so the callback must not block or call a driver."""

    def __init__(self, watchdog: "Watchdog", callback: Callable[[], object]) -> None:
        self._watchdog = watchdog
        self.callback: Callable[[], object] | None = callback
        self.due = math.inf
        self.queued = math.inf  # when the heap will next look at this alarm; never later than `due`

    def set(self, seconds: float | None) -> None:
        """Rings once, so long from now. None disarms it."""
        self._watchdog.schedule(self, seconds)

    def bring_forward(self, seconds: float) -> None:
        """Rings once, so long from now at the latest."""
        if self._watchdog.clock() + seconds < self.due:  # Mostly it is not, which spares the lock.
            self._watchdog.schedule(self, seconds, only_sooner=True)

    def discard(self) -> None:
        """Disarms it for good, and lets go of the callback."""
        self._watchdog.discard(self)


class Watchdog:
    """An alarm is moved far more often than it rings, so moving one later touches neither the heap nor the thread."""

    def __init__(self, on_error: Callable[[Exception], None], clock: Callable[[], float] = time.perf_counter) -> None:
        """On Windows `time.monotonic` moves in steps of 16 ms."""
        self.clock = clock
        self._on_error = on_error
        self._lock = threading.Lock()  # guards the heap, and every alarm's fields
        self._changed = threading.Condition(self._lock)
        self._heap: list[tuple[float, int, Alarm]] = []
        self._order = itertools.count()
        self._compact_at = 64
        self._stopped = False
        self._thread = threading.Thread(target=self._watch, name="watchdog", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        with self._changed:
            self._stopped = True
            self._changed.notify()
        self._thread.join()

    def alarm(self, callback: Callable[[], object]) -> Alarm:
        return Alarm(self, callback)

    def schedule(self, alarm: Alarm, seconds: float | None, *, only_sooner: bool = False) -> None:
        with self._lock:
            due = math.inf if seconds is None or alarm.callback is None else self.clock() + seconds
            if only_sooner and alarm.due <= due:
                return
            alarm.due = due
            if alarm.due < alarm.queued:
                self._queue(alarm)
                if self._heap[0][2] is alarm:
                    self._changed.notify()

    def discard(self, alarm: Alarm) -> None:
        with self._lock:
            alarm.callback = None
            alarm.due = alarm.queued = math.inf

    def ring_due(self) -> None:
        """Takes what has expired under the lock, and calls back outside it."""
        ringing = []
        with self._changed:
            now = self.clock()
            while self._heap and self._heap[0][0] <= now:
                queued, _, alarm = heapq.heappop(self._heap)
                if queued != alarm.queued:
                    continue
                alarm.queued = math.inf
                if alarm.due <= now and alarm.callback:
                    alarm.due = math.inf
                    ringing.append(alarm.callback)
                elif alarm.due < math.inf:
                    self._queue(alarm)
        for callback in ringing:
            try:
                callback()
            except Exception as error:
                self._on_error(error)

    def _queue(self, alarm: Alarm) -> None:
        if len(self._heap) >= self._compact_at:
            self._heap = [entry for entry in self._heap if entry[0] == entry[2].queued]
            heapq.heapify(self._heap)
            self._compact_at = 2 * len(self._heap) + 64
        alarm.queued = alarm.due
        heapq.heappush(self._heap, (alarm.due, next(self._order), alarm))

    def _watch(self) -> None:
        while True:
            with self._changed:
                if self._stopped:
                    return
                self._changed.wait(min(self._heap[0][0] - self.clock(), 3600) if self._heap else None)
            self.ring_due()
