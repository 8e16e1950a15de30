"""Tests the clock with which a driver times kernels against the host's.

A busy host only ever makes a run longer, by either clock. So a clock is rejected only for what no delay explains, and
one that cannot be shown to be wrong is kept.
"""

import struct
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

from arenad.server.backends.selftest import COMPILE_LIMIT, self_test
from arenad.server.core.device import Device
from arenad.server.core.kernels import Launch, Source
from arenad.server.core.units import format_seconds

STEPS_IN_A_ROUND = 64
# The body of a kernel `chain(unsigned *io)`. Each step needs the one before. It counts the rounds that it really did,
# since llvmpipe cuts long loops short; x is never 0, which keeps that count from being worked out by the compiler.
CHAIN = f"""{{
    unsigned rounds = io[0], one = io[1], x = one, done = 0;
    for (; done < rounds && x; done++) {{ {"x = x * x + one; " * STEPS_IN_A_ROUND}}}
    io[0] = done;
    io[1] = x;
}}
"""
_FASTEST_STEP = 0.05e-9  # a multiplication and an addition in one cycle, at 20 GHz
_RESOLUTION = 100e-6  # by which a sound clock may be out
_DRIFT = 1.25  # and the factor
_LEAST_TELLING_RUN = 0.001
_LONGEST_RUN = 0.05  # after which the work stops growing. It grows fourfold, so no run nears a GPU's reset.
_GROWTH = 4
_TRIES = 5


@runtime_checkable
class OwnClock(Device, Protocol):
    """A device whose kernels are timed by its driver."""

    def clock_test(self) -> Source:
        """It has the kernel `chain`."""

    def use_host_clock(self, note: str) -> None:
        """For queues that are opened later. The note goes into its `info`."""


@dataclass(frozen=True)
class Reading:
    rounds: int  # that were done
    device: float
    host: float  # from before the launch until after its end

    @property
    def is_too_long(self) -> bool:
        return self.device > self.host * _DRIFT + _RESOLUTION

    @property
    def is_too_short(self) -> bool:
        return self.device < 0 or self.device < self.rounds * STEPS_IN_A_ROUND * _FASTEST_STEP - _RESOLUTION

    def __str__(self) -> str:
        return (
            f"{self.device:.2g} s for {self.rounds * STEPS_IN_A_ROUND:,} dependent multiplications, which took "
            f"{format_seconds(self.host)} by the host's"
        )


def check_clock(device: OwnClock) -> str:
    """What users must know if the device's clock is wrong, and else nothing. Raises `Unavailable`."""
    with self_test(device) as test:
        io, module = test.allocate(8), test.compile(device.clock_test())
        run = module.prepare(Launch(0, "chain", grid=(1,), block=(1,)), [io], COMPILE_LIMIT)

        def read(rounds: int) -> Reading:
            io.write(0, struct.pack("<II", rounds, 1))
            began = time.perf_counter()
            seconds = run.execute(0, lambda _printed: None).seconds
            took = time.perf_counter() - began
            return Reading(int.from_bytes(io.read(0, 4), "little"), seconds, took)

        read(0)  # The driver may still have work to do on the kernel.
        wrong = find_wrong_reading(read)
    if not wrong:
        return ""
    return (
        f"kernels on {device.info.id} are timed by the host's clock, so each time includes the driver's delay in "
        f"launching and waiting. The device's own clock gave {wrong}."
    )


def find_wrong_reading(read: Callable[[int], Reading]) -> Reading | None:
    """`read` runs so many rounds. A sound clock on a quiet host passes within some 10 ms."""
    rounds, agreed = 1, None
    while True:
        reading = read(rounds)
        if _is_impossible(reading) and _is_impossible(read(rounds)):
            return reading
        if reading.host >= _LEAST_TELLING_RUN and reading.device >= reading.host / 2:
            # One time for everything can agree with the host's once, but not for two runs that differ so much.
            if agreed and reading.device >= 2 * agreed.device:
                return None
            agreed = reading
        if reading.rounds < rounds or rounds >= 1 << 24:
            return _misses_most(read, rounds)
        # A few long times may be delays.
        if reading.host >= _LONGEST_RUN and all(read(rounds).host >= _LONGEST_RUN for _ in range(_TRIES)):
            return _misses_most(read, rounds)
        rounds *= _GROWTH


def _is_impossible(reading: Reading) -> bool:
    return reading.is_too_long or reading.is_too_short


def _misses_most(read: Callable[[int], Reading], rounds: int) -> Reading | None:
    """A reading, if the clock sees little of a long run, time after time, while empty runs between show no delay."""
    delay, runs = 0.0, []
    for _ in range(_TRIES):
        delay = max(delay, read(0).host)
        runs.append(read(rounds))
        hosts = [run.host for run in runs]
        steady = max(hosts) < 2 * min(hosts)  # as work is, and delays are not
        if runs[-1].device >= runs[-1].host / 4 or min(hosts) < max(_LONGEST_RUN, 8 * delay) or not steady:
            return None
    return runs[-1]
