"""The host's processors as a device."""

import itertools
import os
import platform
from dataclasses import dataclass
from pathlib import Path

import psutil

from arenad.server import system
from arenad.server.backends.compiling.faults import working_in
from arenad.server.backends.cpu.dependencies import Dependencies
from arenad.server.backends.cpu.jobs import CompileLibrary, InspectLibrary
from arenad.server.backends.cpu.library import Library
from arenad.server.backends.cpu.module import CpuModule
from arenad.server.backends.support import BackendSupport
from arenad.server.backends.toolchain import LIBRARY_SUFFIX, find_compilers
from arenad.server.core.arena import Arena, Kind
from arenad.server.core.device import HOST, Buffer, Build, CompileLimit, Device, DeviceInfo, Module, Queue
from arenad.server.core.in_flight import NOBODY, InFlight, SharedInFlightSlot
from arenad.server.core.kernels import Source

_BOUNDED_SPIN = """
#include <time.h>
void spin(volatile int *flag) {
    *flag = 1;
    for (time_t end = time(0) + 2; time(0) < end;) {}
    *flag = 2;
}
"""


def discover(support: BackendSupport) -> list[Device]:
    return [CpuDevice(support)]


class CpuDevice(Queue):
    def __init__(self, support: BackendSupport) -> None:
        self._support = support
        self._guard = guard = support.guard
        self._compilers = {"c": guard.compiler}
        # If the machine's C compiler could not build the guard, its C++ compiler will do no better.
        for compiler in find_compilers("c++", support.cache):
            if compiler.zig_cache or not guard.compiler.zig_cache:
                self._compilers.setdefault("c++", compiler)
        self._features = system.processor_features()
        self._serial = itertools.count(1)
        self._dependencies = Dependencies()
        self.guard_note = "not enabled"
        memory = system.memory_bytes()
        self.info = DeviceInfo(
            id="cpu:0",
            name=system.processor_name(),
            kind="cpu",
            memory_bytes=memory,
            architecture=platform.machine(),
            driver_version=guard.compiler.name,
            compute_units=len(system.allowed_processors()),
            languages=tuple(self._compilers),
            max_buffer_bytes=memory,
            silicon=HOST,
            memory_pool=HOST,
            cache_bytes=system.cache_bytes(),
        )
        running = InFlight(NOBODY, self.info.id, "a module's destructor")
        self._destructors = SharedInFlightSlot(support.in_flight, running)

    def enable_guard(self) -> None:
        self.guard_note = ""

    def disable_guard(self, why: str) -> None:
        self.guard_note = why

    def bounded_spin(self) -> Source:
        return Source(_BOUNDED_SPIN)

    def compile(self, source: Source, limit: CompileLimit) -> Build:
        compiler, machine = self._compilers[source.language or "c"], self._guard.processor.machine
        job = CompileLibrary(source, compiler, machine, self._features, self._support.binary_limit)
        return self._support.compilers.run(job, limit)

    def inspect(self, binary: bytes, limit: CompileLimit) -> Build:
        return self._support.compilers.run(InspectLibrary(binary, self._guard.processor.machine), limit)

    def open_queue(self) -> Queue:
        return self

    def allocate(self, size: int) -> Buffer:
        return self._support.host_memory.allocate(size)

    def load(self, build: Build, arena: Arena) -> Module:
        assert isinstance(build, Library)
        self._dependencies.check(build.needed)
        with working_in(self._support.scratch):
            with arena.reserve(Kind.FILE) as slot:
                # The loader knows a library by its path, so each load gets a new one.
                file = slot.fill(_File(self._support.scratch / f"module-{next(self._serial)}{LIBRARY_SUFFIX}"))
                file.path.write_bytes(build.binary)
            module = CpuModule(self._support, build, file.path, self._destructors, guarded=not self.guard_note)
        for name in self._dependencies.note(build.needed):
            self._guard.functions.arenad_pin(os.fsencode(name))
        return module

    def close(self) -> None:
        """As a queue it has nothing to wait for: every call has returned before the next begins."""

    def free_memory(self) -> int | None:
        return psutil.virtual_memory().available

    def held_memory(self) -> int | None:
        return None

    def trim(self) -> None:
        self._guard.functions.arenad_shrink_stacks()

    def renew(self) -> None:
        system.trim_heap()


@dataclass(frozen=True)
class _File:
    path: Path

    def close(self) -> None:
        self.path.unlink(missing_ok=True)
