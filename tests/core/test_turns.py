"""Work takes turns on a piece of silicon, and copies keep out of measurements."""

import contextlib
import math
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from arenad.server.core.errors import SessionEnded
from arenad.server.core.scopes import Activity, Scope
from arenad.server.core.turns import Turns
from arenad.server.core.watchdog import Watchdog
from fixtures.harness import wait_for


@pytest.fixture
def turns():
    turns = Turns("test")
    yield turns
    turns.stop()


@pytest.fixture
def pool():
    with ThreadPoolExecutor(25) as pool:
        yield pool


def waiter():
    """In a scope of its own."""
    return Activity(Scope(Watchdog(print), print), "testing", math.inf, time.monotonic)


def cancel(activity):
    activity.scope.cancel()
    activity.scope.stop_activities()


def enqueue(pool, turns, work, activity):
    before = len(turns._queue)
    future = pool.submit(turns.run, work, activity)
    wait_for(lambda: len(turns._queue) > before, "its place in the queue")
    return future


@contextlib.contextmanager
def occupied(pool, turns, *, measuring=False):
    began, may_end, activity = threading.Event(), threading.Event(), waiter()

    def work():
        with turns.measuring(activity) if measuring else contextlib.nullcontext():
            began.set()
            may_end.wait()

    future = pool.submit(turns.run, work, activity)
    try:
        assert began.wait(20)
        yield activity
    finally:
        may_end.set()
    future.result()


def test_work_runs_in_order_of_arrival_and_a_failure_reaches_only_its_owner(pool, turns):
    order = []
    with occupied(pool, turns):
        failing = enqueue(pool, turns, lambda: 1 / 0, waiter())
        waiting = [enqueue(pool, turns, lambda n=number: order.append(n), waiter()) for number in range(20)]
    with pytest.raises(ZeroDivisionError):
        failing.result()
    waiting[-1].result()
    assert order == list(range(20))


def test_only_work_that_has_not_begun_is_withdrawn_when_its_scope_is_cancelled(pool, turns):
    ran, cancelled = [], waiter()
    with occupied(pool, turns) as running:
        withdrawn = enqueue(pool, turns, lambda: ran.append("withdrawn"), cancelled)
        kept = enqueue(pool, turns, lambda: ran.append("kept"), waiter())
        for activity in (running, cancelled, cancelled):
            cancel(activity)
        with pytest.raises(SessionEnded):
            withdrawn.result()
    kept.result()
    assert ran == ["kept"]


def test_a_copy_goes_on_beside_a_launch_and_waits_for_a_measurement_until_its_session_ends(pool, turns):
    def copy():
        with turns.copying(copier):
            return "copied"

    copier = waiter()
    with occupied(pool, turns):
        assert copy() == "copied"
    with occupied(pool, turns, measuring=True):
        copying = pool.submit(copy)
        wait_for(copier.scope.activities, "the wait")
        cancel(copier)
        with pytest.raises(SessionEnded):
            copying.result()


def test_copies_and_measurements_never_overlap_and_neither_starves(turns):
    inside, overlaps, done, enough = [], [], [], threading.Event()

    def visit(who, other):
        inside.append(who)
        time.sleep(0.0005)  # Gives the other side a chance to come in.
        if other in inside:
            overlaps.append(who)
        inside.remove(who)
        done.append(who)

    def measure():
        with turns.measuring(waiter()):
            visit("measurement", "copy")

    def copy():
        with turns.copying(waiter()):
            visit("copy", "measurement")

    def repeat(work):
        while not enough.is_set():
            work()

    jobs = [copy, lambda: turns.run(measure, waiter())] * 2
    threads = [threading.Thread(target=repeat, args=[job], daemon=True) for job in jobs]
    for thread in threads:
        thread.start()
    try:
        wait_for(lambda: min(done.count("copy"), done.count("measurement")) >= 100, "both sides to make progress")
    finally:
        enough.set()
    for thread in threads:
        thread.join()
    assert not overlaps
