"""A GPU's one warm context, which all of its sessions share, and how it is replaced."""

import contextlib
import threading
from collections.abc import Callable, Iterator

from arenad.server.backends.cuda.driver import STICKY, DriverError, call, cu, cupy_driver, refusing
from arenad.server.backends.cuda.usage import Usage, free_memory
from arenad.server.core.errors import DeviceLost, Poisoned, ServerUnavailable

# The wait counts against a launch's timeout, and loading PTX can take seconds.
_GATING_TIMEOUT = 0.02


class Context:
    def __init__(self, gpu: "Gpu") -> None:
        self.gpu = gpu
        self._handle: int = call(cupy_driver.ctxCreate, gpu.ordinal)
        self._changed = threading.Condition()  # guards the five below
        self._callers = 0
        self._allocators = 0  # callers that take or give back memory
        self._gated = False
        self._holders = 0  # open queues, buffers and modules
        self._lost = ""  # why. Once it is set no call begins, so the context can be destroyed when _callers is 0.
        self.spent = False  # it holds memory that only its destruction gives back

    def check(self) -> None:
        if self._lost:
            raise DeviceLost(
                f"{self.gpu.name} was reset, which lost this session's memory: {self._lost}. This session was not at "
                "fault; open a new one."
            )

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        """Every driver call goes in here, on any thread. A sticky error leaves as `DeviceLost`."""
        with self._changed:
            self.check()
            self._callers += 1
        try:
            call(cupy_driver.ctxSetCurrent, self._handle)
            yield
        except DriverError as error:
            if error.code in STICKY:
                self.lose(f"the driver reported a fault ({error})")
                self.check()
            raise
        finally:
            with self._changed:
                self._callers -= 1
                self._changed.notify_all()

    @contextlib.contextmanager
    def allocating(self) -> Iterator[None]:
        """For calls that may wait for the device, and keep other threads out of the driver meanwhile. Do not nest."""
        with self._changed:
            self._changed.wait_for(lambda: not self._gated)
            self._allocators += 1
        try:
            with self.current(), self.gpu.usage.changing():
                yield
        finally:
            with self._changed:
                self._allocators -= 1
                self._changed.notify_all()

    @contextlib.contextmanager
    def gating(self) -> Iterator[None]:
        """Keeps `allocating` out while a gate is shut. It would wait for the gate, and the gate's launch for it."""
        try:
            with self._changed:
                self._gated = True
                self._changed.wait_for(lambda: not self._allocators, _GATING_TIMEOUT)
            yield
        finally:
            with self._changed:
                self._gated = False
                self._changed.notify_all()

    def lose(self, why: str) -> None:
        with self._changed:
            self._lost = self._lost or why

    def hold(self) -> None:
        with self._changed:
            self._holders += 1

    def release(self, *steps: Callable[[], object]) -> None:
        """Ends a `hold`, taking every step even if one fails. What a lost context held goes when it is destroyed."""
        try:
            with contextlib.suppress(DeviceLost), self.allocating(), contextlib.ExitStack() as stack:
                for step in reversed(steps):
                    stack.callback(step)
        finally:
            with self._changed:
                self._holders -= 1
            self.gpu.refresh(self)

    def is_due(self) -> bool:
        return bool(self._lost or (self.spent and not self._holders))

    def destroy(self) -> int | None:
        """Returns the device's free memory just before, if the context could still tell."""
        self.lose("the daemon renewed its context")
        with self._changed:
            self._changed.wait_for(lambda: not self._callers)
        free = None
        with contextlib.suppress(DriverError):
            call(cupy_driver.ctxSetCurrent, self._handle)
            free = free_memory()
        try:
            call(cupy_driver.ctxDestroy, self._handle)
        except DriverError as error:
            if error.code not in STICKY:  # If it is, the new context's trial decides.
                raise
        return free


class Gpu:
    def __init__(self, name: str, ordinal: int, usage: Usage) -> None:
        self.name = name
        self.ordinal = ordinal
        self.usage = usage
        self._lock = threading.Lock()  # guards the two below, and is held while a context is made or destroyed
        self._context: Context | None = None
        self._beyond_repair = ""

    def hold(self) -> Context:
        """The context, made on first use. The caller must `release` it."""
        with self._lock:
            if self._context is None:
                with refusing("a context", ServerUnavailable, "Is the GPU in exclusive mode, and in use?"):
                    self._context = Context(self)
                self.usage.look_for_listing()
            context = self._fresh(self._context)
            context.hold()
            return context

    def refresh(self, context: Context) -> None:
        """Replaces a context that is lost, or spent and unused. Raises `Poisoned` if a new one does not work."""
        if context.is_due():
            with self._lock:
                if context is self._context:
                    self._fresh(context)

    def renew(self) -> None:
        """As soon as no session uses the context."""
        if context := self._context:
            context.spent = True
            self.refresh(context)

    def free_memory(self) -> int | None:
        with contextlib.suppress(DeviceLost, DriverError):
            if context := self._context:
                with context.current():
                    return free_memory()
        return None

    def _fresh(self, context: Context) -> Context:
        if context.is_due() and not self._beyond_repair:
            try:
                free = context.destroy()
                context = Context(self)
                call(cu.cuMemFree, call(cu.cuMemAlloc, 1))
                call(cu.cuCtxSynchronize)
            except DriverError as error:
                self._beyond_repair = f"a new context on {self.name} does not work ({error})."
            else:
                self._context = context
                self.usage.context_replaced(free)
        if self._beyond_repair:
            raise Poisoned(self._beyond_repair)
        return context
