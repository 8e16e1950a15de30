"""Finds the devices of a fleet that fit a problem, those of daemons that start late included."""

import queue
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from arenad.client import ArenadError, AuthError, Device, ServerBusy, ServerUnavailable, Status
from arenad.tuning.errors import ProblemError, TuningFailed
from arenad.tuning.fleet.members import Member
from arenad.tuning.records import Origin

_PAUSE = 2.0

Answer = tuple[Status, Member] | ArenadError


@dataclass(frozen=True)
class Placement:
    """One device of one daemon."""

    member: Member
    """Portable."""
    device: Device
    order: tuple[bool, int, int]
    """GPUs first, and then as the user listed them."""

    @property
    def origin(self) -> Origin:
        return Origin.of(self.member.address, self.device)

    def __str__(self) -> str:
        return str(self.origin)


def ask_all(members: Sequence[Member]) -> list[Answer]:
    """All at once. Unlike a pool's threads, these do not hold up Ctrl-C."""
    answers: dict[int, Answer] = {}

    def ask(place: int) -> None:
        answers[place] = _ask(members[place])

    threads = [threading.Thread(target=ask, args=[place], daemon=True) for place in range(len(members))]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    return [answers[place] for place in range(len(members))]


def _ask(member: Member) -> Answer:
    try:
        client, reached = member.reach()
        with client:
            return client.status(), reached.portable()
    except ArenadError as error:
        return error


class DeviceFinder:
    """Making it asks every daemon. It raises `TuningFailed` if none is of use."""

    def __init__(
        self, members: Sequence[Member], language: str, wanted: str | None, warn: Callable[[str], object]
    ) -> None:
        self._members = members
        self._language = language
        self._wanted = wanted
        self._warn = warn
        self._boots: dict[str, str] = {}  # the address of each daemon, by its boot ID
        self._absent: list[int] = []
        self._late: queue.SimpleQueue[tuple[int, Answer]] = queue.SimpleQueue()
        self._closed = threading.Event()
        answers = ask_all(members)
        placements = [placement for place, answer in enumerate(answers) for placement in self._seat(place, answer)]
        self.placements = sorted(placements, key=lambda placement: placement.order)
        if not placements and wanted and not any(isinstance(answer, ArenadError) for answer in answers):
            raise ProblemError(f"no daemon of the fleet has a device {wanted!r} for {language}.")
        if not placements:
            raise TuningFailed("no daemon of the fleet can be used. Mend that, and run the same command to go on.")

    def latecomers(self) -> Iterator[Placement]:
        """Those that have turned up since the last call. It does not wait."""
        while self._absent:
            threading.Thread(target=self._await, args=[self._absent.pop()], daemon=True).start()
        while not self._late.empty():
            for placement in self._seat(*self._late.get()):
                self._warn(f"{placement} has joined.")
                self.placements.append(placement)
                yield placement

    def close(self) -> None:
        self._closed.set()

    def _await(self, place: int) -> None:
        while not self._closed.wait(_PAUSE):
            if not _may_pass(answer := _ask(self._members[place])):
                self._late.put((place, answer))
                return

    def _seat(self, place: int, answer: Answer) -> list[Placement]:
        address = self._members[place].address
        if isinstance(answer, ArenadError):
            if _may_pass(answer):
                self._absent.append(place)
            self._warn(f"{address} is left out{' until it answers' if _may_pass(answer) else ''}: {answer}")
            return []
        status, member = answer
        if twin := self._boots.get(status.boot_id):
            self._warn(f"{address} is left out: it is the same daemon as {twin}.")
            return []
        self._boots[status.boot_id] = address
        offered = ", ".join(f"{device.id} ({', '.join(device.languages)})" for device in status.devices) or "none"
        for name in member.devices:
            if not any(name in (device.id, device.uuid) for device in status.devices):
                self._warn(f"{address} has no device {name!r:.50}. Its devices: {offered}.")
        placements = [
            Placement(member, device, (device.kind == "cpu", place, number))
            for number, device in enumerate(status.devices)
            if self._language in device.languages
            and self._wanted in (None, device.id, device.uuid)
            and (not member.devices or {device.id, device.uuid}.intersection(member.devices))
        ]
        if not placements:
            self._warn(f"{address} is left out: no chosen device is for {self._language}. Its devices: {offered}.")
        return placements


def _may_pass(answer: Answer) -> bool:
    return isinstance(answer, ServerUnavailable | ServerBusy) and not isinstance(answer, AuthError)
