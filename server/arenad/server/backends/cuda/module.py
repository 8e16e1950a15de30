"""A loaded CUDA module, and launches of its kernels."""

import contextlib
import math
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field

from arenad.server.backends.cuda import screening
from arenad.server.backends.cuda.buffers import Allocation, Region
from arenad.server.backends.cuda.identity import Traits
from arenad.server.backends.cuda.image import DEFAULT_STACK_BYTES, Function, Image
from arenad.server.backends.cuda.jobs import AssembleGuarded
from arenad.server.backends.cuda.launching import Arguments, Shape, pointer, run_kernel
from arenad.server.backends.cuda.program import Program, Target
from arenad.server.backends.cuda.streams import SessionStreams
from arenad.server.backends.slack import PaddedArguments
from arenad.server.backends.support import BackendSupport
from arenad.server.core.arena import Arena
from arenad.server.core.checks import check_geometry
from arenad.server.core.device import Buffer, CompileLimit, Module, Outcome, Runnable, Screened, Timed, Value
from arenad.server.core.errors import InvalidArgument, LaunchError, QuotaExceeded, Refusal, SessionEnded
from arenad.server.core.kernels import Launch, Scalar
from arenad.server.core.units import format_bytes, quote
from arenad.shared.results import Resources


@dataclass
class QueueParts:
    """What the modules of one session share."""

    streams: SessionStreams
    traits: Traits
    target: Target
    support: BackendSupport
    gate_binary: Callable[[CompileLimit], bytes]
    stretch: float  # of a timeout, while a kernel is screened; 0 with no guard
    # Buffers whose address a kernel has had. It may have stored the address, so any later kernel can reach them.
    exposed: set[Allocation] = field(default_factory=set)


class CudaModule(Module):
    def __init__(self, parts: QueueParts, program: Program) -> None:
        self.parts = parts
        self.program = program
        self.image = Image(parts.streams, program.binary)
        self._guarded: Image | str | None = None  # or why there is none; None until a kernel needs it
        self._stack_bytes = 0
        if program.allocates:
            parts.streams.context.spent = True

    @property
    def memory_bytes(self) -> int:
        return self.program.static_bytes * (2 if isinstance(self._guarded, Image) else 1) + self._stack_bytes

    def initializer(self) -> Runnable | None:
        return None

    def resources(self, kernel: str) -> Resources:
        entry = self.program.entries[kernel]
        function = self.image.function(entry.symbol)
        stores, loads = entry.spills or (None, None)
        return Resources(
            function.registers, function.local_bytes, stores, loads, function.shared_bytes, function.most_threads
        )

    def variable(self, name: str) -> Buffer:
        known = self.program.variables
        if name in known and (region := self.image.variable(known[name])):
            return region
        names = sorted(other for other in known if other != name and not other.startswith(("$", "_Z", "__")))
        offer = f"It has {', '.join(names[:8])}." if names else "It has none."
        raise InvalidArgument(f"the module has no __constant__ or __device__ variable {quote(name)}. {offer}")

    def prepare(self, launch: Launch, values: Sequence[Value], limit: CompileLimit) -> Runnable:
        parts, entry = self.parts, self.program.entries[launch.kernel]
        function = self.image.function(entry.symbol)
        shape = _check(launch, function, parts.traits)
        self.image.allow_shared(function, shape.shared_bytes)
        parts.exposed.update(value for value in values if isinstance(value, Allocation))
        guarded = self._guarded_image(limit) if parts.stretch and entry.screened else entry.unguarded
        gate = parts.gate_binary(limit)
        return _CudaRun(self, launch, shape, values, guarded if parts.stretch else "", gate)

    def charge_stack(self, function: Function, room: int) -> None:
        needed = max(0, function.local_bytes - DEFAULT_STACK_BYTES) * self.parts.traits.resident_threads
        if needed - self._stack_bytes > room:
            raise QuotaExceeded(
                f"the kernel has {format_bytes(function.local_bytes)} of local memory for each thread, for which the "
                f"driver takes {format_bytes(needed)}; the session has room for {format_bytes(room)}. "
                "Shrink its arrays."
            )
        self.image.grow_stack(function)
        self._stack_bytes = max(self._stack_bytes, needed)

    def printing_to(self, deliver: Callable[[bytes], None]) -> AbstractContextManager[None]:
        return self.parts.support.output.capture(deliver) if self.program.prints else contextlib.nullcontext()

    def close(self) -> None:
        try:
            if isinstance(self._guarded, Image):
                self._guarded.close()
        finally:
            self.image.close()

    def _guarded_image(self, limit: CompileLimit) -> Image | str:
        if self._guarded is None:
            job = AssembleGuarded(self.parts.target, self.program.guarded_ptx)
            try:
                self._guarded = Image(self.parts.streams, self.parts.support.compilers.run(job, limit))
            except Refusal as error:
                self._guarded = f"its guarded build failed ({error!s:.300})"
        return self._guarded


class _CudaRun(Runnable):
    def __init__(
        self,
        module: CudaModule,
        launch: Launch,
        shape: Shape,
        values: Sequence[Value],
        guarded: Image | str,
        gate: bytes,
    ) -> None:
        self._module = module
        self._streams = module.parts.streams
        self._symbol = module.program.entries[launch.kernel].symbol
        self._function = module.image.function(self._symbol)
        self._shape = shape
        self._variables = [value for value in values if type(value) is Region]
        self._buffers = PaddedArguments([(i, it) for i, it in enumerate(values) if isinstance(it, Allocation)], launch)
        self._arguments = Arguments(list(map(_as_bytes, values)))
        self._guarded = guarded
        self._gate = gate
        self._has_run = False
        self._lock = threading.Lock()  # guards _stoppable, which is true only while the flag's memory is sure to exist
        self._stoppable = False

    def screen(self, arena: Arena, timed: Timed, on_output: Callable[[bytes], None]) -> Screened:
        if isinstance(self._guarded, str):
            return Screened(unguarded=self._guarded)
        self._module.charge_stack(self._function, arena.room)
        try:
            return Screened(self._screen(self._guarded, arena, timed, on_output))
        except screening.Unscreenable as error:
            return Screened(unguarded=str(error))
        except Refusal as error:  # If the plain build is at fault too, its own launch says so.
            return Screened(unguarded=f"its guarded build did not launch ({error!s:.300})")

    def execute(self, heap_room: int, on_output: Callable[[bytes], None]) -> Outcome:
        self._module.charge_stack(self._function, heap_room)
        host_timed = self._module.parts.traits.info.clock_note
        gate = self._streams.gate(self._gate) if self._has_run and not host_timed else None
        self._buffers.poison()
        with self._module.printing_to(on_output):
            began = time.perf_counter()
            outcome = run_kernel(self._streams, self._function.handle, self._shape, self._arguments, gate)
            waited = time.perf_counter() - began
        self._has_run = True
        self._buffers.check()
        return Outcome(waited) if host_timed else outcome

    def stop(self) -> None:
        with self._lock:
            if self._stoppable:
                self._streams.stop_flag.cell.value = 1

    def _screen(self, guarded: Image, arena: Arena, timed: Timed, on_output: Callable[[bytes], None]) -> float:
        module, streams = self._module, self._streams
        function = screening.guarded_function(guarded, self._symbol, self._function, self._shape)
        symbols = sorted(set(module.program.variables.values()))
        screening.arm(streams, module.image, guarded, symbols)
        variables = {*filter(None, map(module.image.variable, symbols)), *self._variables}
        printed: list[bytes] = []
        self._buffers.poison()  # The copy must read what the kernel itself will.
        with screening.undoing(streams, arena, [*module.parts.exposed, *variables]):
            try:
                with module.printing_to(printed.append), self._open_to_stops(), timed(module.parts.stretch):
                    seconds = run_kernel(streams, function.handle, self._shape, self._arguments).seconds
            except BaseException:  # The plain build will not run, so this is all that the client can get.
                on_output(b"".join(printed))
                raise
        return seconds

    @contextlib.contextmanager
    def _open_to_stops(self) -> Iterator[None]:
        with self._streams.context.current():
            self._stoppable = True
            try:
                yield
            finally:
                with self._lock:
                    self._stoppable = False
            if self._streams.stop_flag.cell.value:
                raise SessionEnded


def _check(launch: Launch, function: Function, traits: Traits) -> Shape:
    name, info = launch.kernel, traits.info
    if launch.returns:
        raise InvalidArgument("a CUDA kernel returns nothing. Leave out `returns`, and write to a buffer.")
    check_geometry(launch, "a CUDA")
    grid, block = (*launch.grid, 1, 1)[:3], (*launch.block, 1, 1)[:3]
    if math.prod(block) > function.most_threads or any(map(int.__gt__, block, info.max_block)):
        raise LaunchError(
            f"a block of {launch.block} is too large: {name}, with {function.registers} registers a thread, allows "
            f"{function.most_threads} threads in a block, and at most {info.max_block} along each axis. "
            "Use a smaller block."
        )
    if any(map(int.__gt__, grid, traits.max_grid)):
        raise LaunchError(f"a grid of {launch.grid} is too large: the most along each axis is {traits.max_grid}.")
    if (total := function.shared_bytes + launch.shared_bytes) > info.max_shared_bytes:
        raise LaunchError(
            f"{name} would use {format_bytes(total)} of shared memory; the device has "
            f"{format_bytes(info.max_shared_bytes)}. Use a smaller tile."
        )
    return Shape(grid, block, launch.shared_bytes)


def _as_bytes(value: Value) -> bytes:
    if isinstance(value, Scalar):
        return value.data
    assert isinstance(value, Region)  # No CUDA signature takes LocalMemory.
    return pointer(value.address)
