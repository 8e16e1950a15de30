"""Plain values that the client takes and gives."""

import statistics
from collections.abc import Mapping
from dataclasses import dataclass, fields

from arenad.shared.intervals import median_interval
from arenad.v1 import arenad_pb2 as pb


@dataclass(frozen=True)
class LocalMemory:
    """A kernel argument: so many bytes of OpenCL local memory."""

    nbytes: int


@dataclass(frozen=True)
class Conditions:
    """A GPU's state at the end of a measurement."""

    clock_mhz: int
    memory_clock_mhz: int
    temperature_c: int
    throttled: str
    """What throttles it, if waiting did not end that. The samples are then too slow."""


@dataclass(frozen=True)
class Timing:
    samples_ms: tuple[float, ...]
    conditions: Conditions | None = None
    """Where NVML knows the GPU."""
    discarded: int = 0
    """Samples that were thrown away, since the GPU was throttled."""

    @property
    def median_ms(self) -> float:
        return statistics.median(self.samples_ms)

    @property
    def min_ms(self) -> float:
        return min(self.samples_ms)

    @property
    def interval_ms(self) -> tuple[float, float]:
        """Where the true median lies, 19 times in 20. A few outliers do not move it."""
        return median_interval(sorted(self.samples_ms))

    @property
    def noise(self) -> float:
        """The samples' relative standard deviation."""
        mean = statistics.fmean(self.samples_ms)
        return statistics.stdev(self.samples_ms) / mean if mean and len(self.samples_ms) > 1 else 0.0

    def __repr__(self) -> str:
        low, high = self.interval_ms
        return f"<Timing: median {self.median_ms:.4g} ms ({low:.4g} to {high:.4g}), {len(self.samples_ms)} samples>"


@dataclass(frozen=True)
class Resources:
    """What a kernel takes of a GPU. The first four are for each thread."""

    registers: int
    local_bytes: int
    spill_store_bytes: int | None
    """None for a cubin that was built elsewhere."""
    spill_load_bytes: int | None
    shared_bytes: int
    """Static shared memory, for each block."""
    max_threads_per_block: int


@dataclass(frozen=True)
class Device:
    id: str
    name: str
    kind: str
    """"cpu", "gpu" or "accelerator"."""
    memory_bytes: int
    architecture: str
    driver_version: str
    uuid: str
    compute_units: int
    languages: tuple[str, ...]
    max_threads_per_block: int
    max_block: tuple[int, ...]
    max_shared_bytes: int
    max_buffer_bytes: int
    guarded: bool
    """Whether a kernel can be stopped without restarting the daemon."""
    guard_note: str
    """Why not."""
    max_launch_seconds: float = 0.0
    """The OS resets the device when a kernel runs for this long (Windows' TDR). 0 if it never does."""


@dataclass(frozen=True)
class SessionStatus:
    id: int
    device: str
    peer: str
    state: str
    age: float
    buffers: int
    buffer_bytes: int
    modules: int
    module_bytes: int
    holder: str = ""
    """The name of the token that opened it."""


@dataclass(frozen=True)
class Totals:
    sessions: int
    buffers: int
    buffer_bytes: int
    modules: int


@dataclass(frozen=True)
class Status:
    version: str
    boot_id: str
    """Changes whenever the process that serves sessions does."""
    pid: int
    uptime: float
    restarts: int
    devices: list[Device]
    unavailable: Mapping[str, str]
    """Why each back end or device that is not in use is not."""
    sessions: list[SessionStatus]
    totals: Totals
    endings: Mapping[str, int]
    """Sessions torn down by this process, by reason."""
    failed_releases: int


def read_device(message: pb.Device) -> Device:
    values = {field.name: getattr(message, field.name) for field in fields(Device)}
    values.update(languages=tuple(message.languages), max_block=tuple(message.max_block))
    return Device(**values)


def read_timing(message: pb.Timing) -> Timing:
    sensed = {field.name: getattr(message.conditions, field.name) for field in fields(Conditions)}
    conditions = Conditions(**sensed) if message.HasField("conditions") else None
    return Timing(tuple(message.samples_ms), conditions, message.discarded)


def read_resources(message: pb.Resources) -> Resources:
    values = {field.name: getattr(message, field.name) for field in fields(Resources)}
    values.update({name: None for name in ("spill_store_bytes", "spill_load_bytes") if not message.HasField(name)})
    return Resources(**values)


def read_status(message: pb.Status) -> Status:
    held = message.held
    return Status(
        version=message.version,
        boot_id=message.boot_id,
        pid=message.pid,
        uptime=message.uptime,
        restarts=message.restarts,
        devices=list(map(read_device, message.devices)),
        unavailable=dict(sorted(message.unavailable.items())),
        sessions=list(map(_read_session, message.sessions)),
        totals=Totals(len(message.sessions), held.buffers, held.buffer_bytes, held.modules),
        endings=dict(sorted(message.endings.items())),
        failed_releases=message.failed_releases,
    )


def _read_session(message: pb.SessionStatus) -> SessionStatus:
    held = message.held
    return SessionStatus(
        message.number,
        message.device,
        message.peer,
        message.state,
        message.age,
        held.buffers,
        held.buffer_bytes,
        held.modules,
        held.module_bytes,
        message.holder,
    )
