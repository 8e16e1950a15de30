"""The driver's end of one device's actor."""

import enum
import math
import time
from collections.abc import Callable
from typing import Any

from arenad.tuning.fleet.actor import ActorUpdate, Loss, Order
from arenad.tuning.fleet.cluster import last_words
from arenad.tuning.fleet.finder import Placement
from arenad.tuning.fleet.pace import Pace
from arenad.tuning.search.strategies import key

_REOPEN_PAUSE = 2.0
_MOST_DEATHS = 3  # of its actor, with no result between them
# An actor answers within a second. Its first answer also waits for Ray to start it and to bring the inputs.
_SILENCE = 60.0
_FIRST_SILENCE = 600.0


class State(enum.Enum):
    STARTING = enum.auto()
    READY = enum.auto()
    AWAY = enum.auto()
    """It is asked again and again."""
    DROPPED = enum.auto()


class ActorLink:
    """At most one call is under way, so the two ends always agree on what the actor holds."""

    def __init__(self, ray: Any, placement: Placement, spawn: Callable[[], Any]) -> None:
        self.placement = placement
        self.name = str(placement)
        self.origin = placement.origin
        self.state = State.STARTING
        self.held: dict[object, Order] = {}
        self.pace = Pace()
        self.errors = 0
        """Results in a row that were no verdict."""
        self.actor: Any = None
        self.call: Any = None
        self._ray = ray
        self._spawn = spawn
        self._open = False
        self._open_at = 0.0
        self._deadline = math.inf
        self._deaths = 0

    @property
    def present(self) -> bool:
        """Whether it takes work, or is about to."""
        return self.state in (State.STARTING, State.READY)

    @property
    def overdue(self) -> bool:
        return self.call is not None and time.monotonic() > self._deadline

    def send(self, batch: list[Order]) -> None:
        """Makes the next call, if there is anything to wait for."""
        now = time.monotonic()
        self._deadline = now + (_FIRST_SILENCE if self.actor is None else _SILENCE)
        if self._open and (batch or self.held or self.state is not State.READY):
            self.held |= {key(order.configuration): order for order in batch}
            self.call = self.actor.exchange.remote(batch)
        elif not self._open and self.state is not State.DROPPED and now >= self._open_at:
            self.actor = self._spawn() if self.actor is None else self.actor
            self.call, self._open = self.actor.open.remote(self.placement.member, self.placement.device.id), True

    def receive(self) -> ActorUpdate:
        """Once the call has ended, or is overdue."""
        call, self.call = self.call, None
        try:
            update: ActorUpdate = self._ray.get(call, timeout=_REOPEN_PAUSE)
        except (self._ray.exceptions.RayError, TimeoutError) as error:
            self.dismiss()
            self._deaths += 1
            if "No module named" in str(error):
                why = f"its actor cannot start: {last_words(error)}. Install arenad on every node of the Ray cluster."
                return ActorUpdate(loss=Loss(why, may_pass=False))
            why = "its actor does not answer." if isinstance(error, TimeoutError) else "its actor died."
            if self._deaths < _MOST_DEATHS:
                return ActorUpdate(loss=Loss(why, may_pass=True))
            return ActorUpdate(
                loss=Loss(f"{why} That is {self._deaths} in a row. Ray says: {last_words(error)}", False)
            )
        if update.trials:
            self._deaths = 0
        return update

    def lose(self, loss: Loss) -> list[Order]:
        """Returns what it held."""
        held, self.held = self.held, {}
        self._open, self._open_at = False, time.monotonic() + _REOPEN_PAUSE
        # A new actor may take long to start, and that says nothing of the daemon.
        self.state = State.DROPPED if not loss.may_pass else State.STARTING if self.actor is None else State.AWAY
        if not loss.may_pass:
            self.dismiss()
        return list(held.values())

    def dismiss(self) -> None:
        actor, self.actor, self.call = self.actor, None, None
        if actor is not None:
            self._ray.kill(actor)
