"""What a search has found."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime

from arenad.client import Device
from arenad.shared.results import Result

Value = bool | int | float | str
Configuration = Mapping[str, Value]
"""A value for each parameter, by name."""


def describe(configuration: Configuration) -> str:
    return " ".join(f"{name}={value}" for name, value in configuration.items())


@dataclass(frozen=True)
class Origin:
    """The device of a fleet that ran a trial."""

    daemon: str
    device: str
    """Its ID."""
    name: str
    architecture: str
    driver_version: str

    @classmethod
    def of(cls, daemon: str, device: Device) -> "Origin":
        return cls(daemon, device.id, device.name, device.architecture, device.driver_version)

    @property
    def group(self) -> str:
        """The model and the driver. Only times of one group can be compared."""
        return f"{self.name} ({self.architecture}, driver {self.driver_version or 'unknown'})"

    def __str__(self) -> str:
        return f"{self.device} of {self.daemon}" if self.daemon else "the device of an earlier run"


@dataclass(frozen=True, kw_only=True)
class Trial(Result):
    """One configuration's result. If it is "ok", it has a `timing`."""

    configuration: Configuration
    timestamp: datetime
    """When the result came, in UTC. A run that was resumed has gaps."""
    origin: Origin | None = None
    """None in a search that no fleet has worked on."""
    rounds_ms: tuple[float, ...] = ()
    """Of a finalist: its median in each round. `timing` has the samples of all."""

    @property
    def group(self) -> str:
        return self.origin.group if self.origin else ""

    def overturns(self, first: "Trial") -> bool:
        """Whether this second trial shows the first to be no good. A failure on an unlike device does not."""
        return self.status not in ("ok", "error") and self.group == first.group


@dataclass(frozen=True, kw_only=True)
class Run:
    """A whole search, with what earlier runs left in its journal."""

    name: str
    """The problem's."""
    kernel: str
    parameters: Mapping[str, tuple[Value, ...]]
    device: Device
    """Of a fleet: the one that timed the winner again if it is still there, and else the first."""
    strategy: str
    seed: int
    space_size: int
    """The number of combinations, before restrictions."""
    trials: tuple[Trial, ...] = field(repr=False)
    """One for each configuration that was tried, in the order of their results."""
    confirmations: tuple[Trial, ...] = field(default=(), repr=False)
    """The fastest configurations' second trials, those that failed included."""
    winner: Trial | None = None
    """The fastest of the confirmations. None if nothing worked, or if the run was stopped before its end."""
    stopped: str = ""
    """Why the run ended early, such as "interrupted". Empty if it reached its end."""
    ties: tuple[Trial, ...] = field(default=(), repr=False)
    """The confirmations whose times cannot be told from the winner's."""
    basis: str = ""
    """What answers were compared with, if the problem has no reference."""
    argument_names: tuple[str, ...] = ()


@dataclass(frozen=True)
class Progress:
    stage: str
    """"start", once; then "search" for each result, and "confirm" for each finalist's."""
    device: Device
    done: int
    """Configurations that have a result, those of earlier runs included."""
    total: int | None
    best: Trial | None
    """In a fleet of unlike devices, the best of the latest trial's group."""
    latest: Trial | None
    fleet: tuple[Origin, ...] = ()
    """A fleet's devices at the start. `device` is then the first of them."""
