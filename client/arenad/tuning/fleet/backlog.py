"""The configurations that no device has, and what becomes of those that a device could not finish."""

import dataclasses
import itertools
from collections import deque
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime

from arenad.shared.blame import Blame, blame
from arenad.tuning.fleet.actor import Loss, Order
from arenad.tuning.records import Configuration, Origin, Trial


class Backlog:
    """Each configuration is here, or with one device, or has its one result."""

    def __init__(self, configurations: Iterable[Configuration], final: bool) -> None:
        self._fresh = (Order(configuration, final) for configuration in configurations)
        self._returned: deque[Order] = deque()
        self._unsettled = 0
        self.settled = 0

    @property
    def finished(self) -> bool:
        if not self._unsettled:
            self._returned += self._draw(1)
        return not self._unsettled

    def take(self, count: int, device: str, only_one: bool) -> list[Order]:
        """What a device could not judge goes to another, unless it is the `only_one`."""
        suited = (order for order in self._returned if only_one or order.erred_on != device)
        taken = list(itertools.islice(suited, count))
        for order in taken:
            self._returned.remove(order)
        return taken + self._draw(count - len(taken))

    def settle(self, order: Order, trial: Trial, device: str) -> Iterator[Trial]:
        """Yields the trial, unless it deserves another try."""
        if trial.status == "error" and not order.erred_on:
            self._returned.append(dataclasses.replace(order, erred_on=device))
        else:
            self._unsettled -= 1
            self.settled += 1
            yield dataclasses.replace(trial, timestamp=datetime.now(UTC))  # by one clock

    def take_back(self, orders: Iterable[Order], loss: Loss, origin: Origin) -> Iterator[Trial]:
        """Yields a crash for a suspect that was alone on a second daemon that went away."""
        for order in orders:
            if order.configuration not in loss.under_way:
                self._returned.append(order)
            elif blame("", deaths=2 if order.suspected_by else 1) is Blame.RETRY:
                self._returned.append(dataclasses.replace(order, suspected_by=origin.daemon))
            else:
                message = (
                    f"the daemon at {order.suspected_by} went away while this was under way, and so did the one at "
                    f"{origin.daemon} when this ran alone."
                )
                now = datetime.now(UTC)
                crash = Trial(
                    configuration=order.configuration, status="crash", timestamp=now, message=message, origin=origin
                )
                yield from self.settle(order, crash, str(origin))

    def _draw(self, count: int) -> list[Order]:
        drawn = list(itertools.islice(self._fresh, count))
        self._unsettled += len(drawn)
        return drawn
