"""The books of the core must balance, whatever fails and in whatever order sessions end."""

import itertools

import pytest
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from arenad.server.core.ending import Reason
from doubles.fake_device import KERNELS
from doubles.world import DEVICES, FAILURES, KINDS, OWN_ENDINGS, World

OUTSIDE_ENDINGS = [Reason.DISCONNECT, Reason.OPERATOR, Reason.DEVICE_RESET, Reason.SHUTDOWN, Reason.RESTART]
picks = st.integers(0, 11)
failures = st.none() | st.tuples(st.integers(0, 6), st.sampled_from(FAILURES))


def pick(options, number):
    return options[number % len(options)]


class Ledger(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.world = World()

    def ready(self):
        """One session at a time may wait for a device, which is as much as `Turns` shows of its queue."""
        return [c for c in self.world.alive() if not c.busy and not self.world.turns(c).contended]

    def buffers(self):
        return [(client, handle) for client in self.ready() for handle in client.buffers]

    def modules(self):
        return [(client, handle) for client in self.ready() for handle in sorted(client.modules)]

    def act(self, failure, action, *arguments):
        if failure:
            self.world.driver.fail(*failure)
        action(*arguments)
        self.world.driver.heal()

    @initialize(devices=st.lists(st.sampled_from(DEVICES), min_size=2, max_size=3))
    def begin(self, devices):
        for device in devices:
            client = self.world.open(device)
            self.world.allocate(client, 100)
            self.world.compile(client)

    @rule(device=st.sampled_from(DEVICES), lifetime=st.sampled_from([1000, 50, 7]), failure=failures)
    def open(self, device, lifetime, failure):
        self.act(failure, self.world.open, device, lifetime)

    @precondition(ready)
    @rule(which=picks, size=st.sampled_from([0, 1, 300, 700, 1001]), failure=failures)
    def allocate(self, which, size, failure):
        self.act(failure, self.world.allocate, pick(self.ready(), which), size)

    @precondition(buffers)
    @rule(which=picks, byte=st.integers(0, 255), fill=st.booleans(), failure=failures)
    def write(self, which, byte, fill, failure):
        self.act(failure, self.world.write, *pick(self.buffers(), which), byte, fill)

    @precondition(buffers)
    @rule(which=picks, failure=failures)
    def free(self, which, failure):
        self.act(failure, self.world.free, *pick(self.buffers(), which))

    @precondition(ready)
    @rule(
        which=picks,
        constructor=st.sampled_from(["", None, *KERNELS]),
        size=st.sampled_from([0, 200, 1001]),
        failure=failures,
    )
    def compile(self, which, constructor, size, failure):
        self.act(failure, self.world.compile, pick(self.ready(), which), constructor, size)

    @precondition(modules)
    @rule(which=picks, failure=failures)
    def unload(self, which, failure):
        self.act(failure, self.world.unload, *pick(self.modules(), which))

    @precondition(modules)
    @rule(
        which=picks,
        before=st.lists(st.sampled_from(["good", "grow"]), max_size=2),
        last=st.sampled_from(["hang", *KERNELS]),
        failure=failures,
    )
    def launch(self, which, before, last, failure):
        self.act(failure, self.world.launch, *pick(self.modules(), which), [*before, last])

    @precondition(lambda self: any(device.hanging for device in self.world.devices))
    @rule(which=picks, failure=failures)
    def finish_kernel(self, which, failure):
        self.act(failure, self.world.finish_kernel, pick([d for d in self.world.devices if d.hanging], which))

    @precondition(lambda self: self.world.alive())
    @rule(which=picks, early=st.booleans(), failure=failures)
    def expire(self, which, early, failure):
        """Goes to one of the next few deadlines, or stops just short of it."""
        deadlines = sorted(at for client in self.world.alive() for at in client.deadlines().values())
        self.act(failure, self.world.advance, pick(deadlines[:3], which) - early / 4)

    @precondition(ready)
    @rule(which=picks, failure=failures)
    def close(self, which, failure):
        self.act(failure, self.world.close, pick(self.ready(), which))

    @rule(which=picks, reasons=st.lists(st.sampled_from(OUTSIDE_ENDINGS), min_size=1, max_size=2), failure=failures)
    def end(self, which, reasons, failure):
        """Also a session that has already ended, or is still stopping. The first reason stands."""
        for reason in reasons:
            self.act(failure, self.world.end, pick(self.world.clients, which), reason)

    @invariant()
    def books_balance(self):
        self.world.check()

    def teardown(self):
        self.world.wind_up()


test_books_balance_in_any_order_of_commands_and_failures = Ledger.TestCase
Ledger.TestCase.settings = settings(
    max_examples=120,
    stateful_step_count=30,
    derandomize=True,
    database=None,
    deadline=None,
    phases=[Phase.generate],  # Shrinking takes minutes, and would hide the failure behind the test's timeout.
    suppress_health_check=list(HealthCheck),
)


def live_through(world, reason):
    """One session that makes every kind of driver call, and checks the books after each command."""
    client = world.open(DEVICES[0], lifetime=50 if reason is Reason.SESSION_TIMEOUT else 1000)
    if not client:
        return
    for _ in range(3):
        world.allocate(client, 100)
    for constructor in (None, "grow", ""):
        world.compile(client, constructor, 100)
        world.check()
    world.write(client, min(client.buffers), 1)
    world.write(client, min(client.buffers), 2, fill=True)
    world.free(client, min(client.buffers))
    world.unload(client, min(client.modules))
    world.check()
    last = {Reason.FAULT: "fault", Reason.LAUNCH_TIMEOUT: "hang", Reason.DISCONNECT: "hang"}.get(reason, "good")
    while not (client.reasons or client.hang) and last != "good":
        world.launch(client, min(client.modules), ["grow", last])
    if reason is Reason.CLOSE:
        world.close(client)
    elif reason is Reason.DISCONNECT:
        world.end(client, reason)
    elif reason is Reason.OPERATOR:
        client.reasons.add(reason)
        assert world.sessions.end(client.session.number, "over.", 20)
    world.advance(500)
    assert client.told[0].reason is reason


@pytest.mark.parametrize("failure", FAILURES)
@pytest.mark.parametrize("reason", OWN_ENDINGS)
def test_books_balance_whichever_driver_call_fails(reason, failure):
    failed = set()
    for skipped in itertools.count():
        world = World()
        world.driver.fail(skipped, failure)
        try:
            live_through(world, reason)
        finally:
            world.wind_up()
        if not world.driver.injected:
            break
        failed.update(world.driver.injected)
    assert failed == set(world.driver.calls) >= {f"close {kind.name.lower()}" for kind in KINDS}
