"""What a TVM client can call: the server's few global functions, and those of its own modules."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from arenad.server.backends.cpu.tvm.packed import Place, Plain, Tag, Tensor
from arenad.server.backends.cpu.tvm.toolkit import Toolkit
from arenad.server.core.errors import InvalidArgument, QuotaExceeded
from arenad.server.core.units import quote
from arenad.server.frontends.tvm.client_sessions import ClientSessions
from arenad.server.frontends.tvm.files import Files
from arenad.server.frontends.tvm.modules import Module, TimingRequest
from arenad.server.frontends.tvm.tensors import Tensors
from arenad.server.frontends.tvm.wire import Handle, Value
from arenad.server.measure.evaluator import Repeats

_SERVER = "tvm.rpc.server."
_EVALUATOR = "runtime.RPCTimeEvaluator"
_FLUSH = "cache_flush_cpu_non_first_arg"
# No other global function can be found. A client's handle for each is fixed, and far above the session's own.
GLOBALS = (
    *(_SERVER + name for name in ("upload", "download", "remove", "listdir", "GetCRTMaxPacketSize")),
    *(_SERVER + name for name in ("load_module", "download_linked_module", "ModuleGetFunction", "ImportModule")),
    "tvm.contrib.random.random_fill",
    "tvm.contrib.random.random_fill_for_measure",
    _EVALUATOR,
    "runtime.config_threadpool",
    "runtime.NumThreads",
)
_FIRST_GLOBAL = 1 << 48
# Told this, TVM's client cuts a copy into packets. Its buffers then stay small, which makes it much faster.
_COPY_PACKET_BYTES = 1 << 20
_MOST_HANDLES = 16384


@dataclass(frozen=True, slots=True)
class _Held:
    module: Module
    call: Callable[[Sequence[Value]], Plain] | None = None  # None for the module itself


class Functions:
    def __init__(self, client_sessions: ClientSessions, tensors: Tensors, toolkit: Toolkit) -> None:
        self._client_sessions = client_sessions
        self._tensors = tensors
        self._toolkit = toolkit
        self._files = Files(client_sessions.host)
        self._held: dict[int, _Held] = {}

    def find_global(self, name: str) -> Handle:
        return Handle(_FIRST_GLOBAL + GLOBALS.index(name) if name in GLOBALS else 0)

    def drop(self, handle: int) -> None:
        if not _is_global(handle):
            self._find(handle)
            self._held.pop(handle).module.let_go()

    def call(self, handle: int, values: Sequence[Value]) -> Plain | Handle:
        if _is_global(handle):
            return self._call_global(GLOBALS[handle - _FIRST_GLOBAL], values)
        if (call := self._find(handle).call) is None:
            raise InvalidArgument(f"handle {handle} is a module, not a function.")
        return call(values)

    def _call_global(self, name: str, values: Sequence[Value]) -> Plain | Handle:
        match name.rpartition(".")[2], values:
            case "upload", [str(file), bytes(data)]:
                self._files.upload(file, data)
            case "download", [str(file)]:
                return self._files.read(file)
            case "remove", [str(file)]:
                self._files.remove(file)
            case "listdir", [str(folder)]:
                return self._files.list(folder)
            case "GetCRTMaxPacketSize", []:
                return _COPY_PACKET_BYTES
            case "load_module", [str(file)]:
                self._check_room()
                module = Module(self._client_sessions, self._tensors, self._toolkit, file, self._files.read(file))
                return self._keep(_Held(module))
            case "download_linked_module", [str(file)]:
                data, host = self._files.read(file), self._client_sessions.host
                with host.lifecycle.command() as command:
                    return self._toolkit.link(file, data, host.compile_limit(command))
            case "ModuleGetFunction", [Handle() as handle, str(function), int(in_imports)]:
                owner = self._module(handle).find(function, bool(in_imports))
                return self._keep(_Held(owner, partial(owner.call, function))) if owner else None
            case "ImportModule", [Handle() as parent, Handle() as child]:
                self._module(parent).add_import(self._module(child))
            case "random_fill" | "random_fill_for_measure", [Tensor() as tensor]:
                self._tensors.fill_randomly(tensor)
            case "config_threadpool", [int(), int(threads)] if threads >= 0:  # The first says which cores to pin to.
                self._client_sessions.threads = threads
            case "NumThreads", []:
                return self._toolkit.count_threads(self._client_sessions.threads)
            case "RPCTimeEvaluator", [Handle() as handle, str(function), *numbers, str(before)] if len(numbers) == 9:
                return self._evaluator(self._module(handle), function, numbers, before)
            case "RPCTimeEvaluator", [None, *_]:
                raise InvalidArgument("only a module's own functions can be timed here, not global ones.")
            case _:
                raise InvalidArgument(f"{name} does not take {describe(values)}.")
        return None

    def _evaluator(self, module: Module, function: str, values: Sequence[Value], before: str) -> Handle:
        if len(numbers := [value for value in values if isinstance(value, int)]) < len(values):
            raise InvalidArgument(f"{_EVALUATOR} takes whole numbers, not {describe(values)}.")
        kind, index, number, repeat, least_ms, zero_limit, cooldown_ms, cooldown_every, flush_bytes = numbers
        self._client_sessions.device(Place(kind, index))
        if before not in ("", _FLUSH):
            raise InvalidArgument(f"f_preproc can only be {_FLUSH} here, not {quote(before)}.")
        if not (owner := module.find(function, in_imports=True)):
            raise InvalidArgument(f"the module has no function {quote(function)}.")
        cooldown = min(max(cooldown_ms, 0), 1 << 31) / 1000
        repeats = Repeats(number, repeat, least_ms / 1000, zero_limit, cooldown, cooldown_every)
        return self._keep(
            _Held(owner, partial(owner.time, function, TimingRequest(repeats, bool(before), flush_bytes > 0)))
        )

    def _keep(self, held: _Held) -> Handle:
        self._check_room()
        held.module.hold()
        self._held[handle := next(self._client_sessions.handles)] = held
        return Handle(handle, Tag.FUNCTION if held.call else Tag.MODULE)

    def _check_room(self) -> None:
        if len(self._held) >= _MOST_HANDLES:
            raise QuotaExceeded(
                f"this session holds {_MOST_HANDLES} modules and functions, which is the limit. Drop some."
            )

    def _module(self, handle: Handle) -> Module:
        if (held := self._find(handle.number)).call:
            raise InvalidArgument(f"handle {handle.number} is a function, not a module.")
        return held.module

    def _find(self, handle: int) -> _Held:
        if held := self._held.get(handle):
            return held
        raise InvalidArgument(f"this session has no module or function {handle}: it was dropped, or never made here.")


def describe(values: Sequence[Value]) -> str:
    return f"({', '.join(type(value).__name__ for value in values[:16])}{', ...' if len(values) > 16 else ''})"


def _is_global(handle: int) -> bool:
    return 0 <= handle - _FIRST_GLOBAL < len(GLOBALS)
