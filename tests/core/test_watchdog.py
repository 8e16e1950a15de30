"""Alarms ring once, at their latest setting."""

from arenad.server.core.watchdog import Watchdog
from doubles.world import Clock


class Bell:
    def __init__(self):
        self.clock, self.errors, self.rung = Clock(), [], []
        self.watchdog = Watchdog(self.errors.append, self.clock)

    def alarm(self, name, seconds):
        alarm = self.watchdog.alarm(lambda: self.rung.append(name))
        alarm.set(seconds)
        return alarm

    def at(self, now):
        self.clock.now = now
        self.watchdog.ring_due()
        return self.rung


def test_an_alarm_rings_once_at_its_latest_setting():
    bell = Bell()
    bell.alarm("later", 1).set(3)
    bell.alarm("sooner", 9).set(2)
    bell.alarm("disarmed", 1).set(None)
    discarded = bell.alarm("discarded", 1)
    discarded.discard()
    discarded.set(1)
    assert bell.at(1.9) == []
    assert bell.at(2) == ["sooner"]
    assert bell.at(3) == bell.at(100) == ["sooner", "later"]


def test_a_late_renewal_does_not_revive_what_has_expired():
    bell = Bell()
    expired = bell.alarm("expired", 2)
    bell.watchdog.alarm(lambda: expired.set(50)).set(1)
    assert bell.at(2) == ["expired"]


def test_a_failing_alarm_is_reported_and_the_rest_still_ring():
    bell = Bell()
    bell.watchdog.alarm(lambda: 1 / 0).set(1)
    bell.alarm("next", 2)
    assert bell.at(2) == ["next"]
    assert [type(error) for error in bell.errors] == [ZeroDivisionError]


def test_the_heap_stays_small_however_often_alarms_are_moved_or_discarded():
    bell = Bell()
    later, sooner = bell.alarm("later", 1), bell.alarm("sooner", 1e6)
    for step in range(1, 10_000):
        later.set(step)
        sooner.set(1e6 - step)
        bell.alarm("discarded", 900).discard()
        assert len(bell.watchdog._heap) < 200
    assert bell.at(1e6) == ["later", "sooner"]


def test_an_alarm_is_brought_forward_but_never_put_back():
    bell = Bell()
    bell.alarm("kept", 1).bring_forward(5)
    bell.alarm("sooner", 9).bring_forward(2)
    assert bell.at(2) == ["kept", "sooner"]
