"""Makes the launches that a TVM module's host code has asked for, on the cuda back end."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from arenad.server.backends.cpu.tvm.devicecode import DeviceCode, DeviceKernel
from arenad.server.backends.cpu.tvm.packed import CPU, CUDA, Frame, Note, PackedArgument, Place, Tensor
from arenad.server.core.errors import InvalidArgument
from arenad.server.core.kernels import Argument, BufferArgument, Launch, Source
from arenad.server.core.session import Session
from arenad.server.core.units import quote
from arenad.server.frontends.tvm.client_sessions import ClientSessions

_SELECTS_DEVICE = "__tvm_set_device"


class GpuCode:
    """One module's. Each part is built and loaded on a GPU when a call there first needs it."""

    def __init__(self, client_sessions: ClientSessions, parts: Sequence[DeviceCode]) -> None:
        self._client_sessions = client_sessions
        self._parts = parts
        self._loaded: dict[tuple[Session, int], int] = {}

    @contextmanager
    def launches(self, frame: Frame, arguments: Sequence[PackedArgument]) -> Iterator[tuple[Session, list[Launch]]]:
        """For the call that `frame` has just made. Its workspaces last as long as the block."""
        tensors = {index: given for index, given in enumerate(arguments) if isinstance(given, Tensor)}
        on_gpu = {Frame.device_address(index): tensor for index, tensor in tensors.items() if tensor.place.kind != CPU}
        if len(places := {tensor.place for tensor in on_gpu.values()}) > 1:
            raise InvalidArgument("the call's tensors are on several GPUs. Put them all on one.")
        session = self._client_sessions.session(next(iter(places), Place(CUDA, 0)))
        buffers = {address: tensor.data for address, tensor in on_gpu.items()}
        workspaces = _Workspaces(self._client_sessions, session)
        try:
            launches = []
            for note in frame.notes():
                match note:
                    case Note("+", (address, size)):
                        buffers[int(address)] = workspaces.take(int(size))
                    case Note("-", (address,)):
                        workspaces.give_back(buffers.pop(int(address), 0))
                    case Note(name) if name != _SELECTS_DEVICE:
                        launches.append(self._launch(session, note, buffers))
            yield session, launches
        finally:
            workspaces.free()

    def unload(self) -> None:
        for (session, _), handle in self._loaded.items():
            session.unload(handle)

    def _launch(self, session: Session, note: Note, buffers: dict[int, int]) -> Launch:
        part = next((index for index, part in enumerate(self._parts) if note.name in part.kernels), None)
        if part is None:
            raise InvalidArgument(f"the module calls {quote(note.name)}, which is none of its own kernels.")
        kernel = self._parts[part].kernels[note.name]
        count = len(kernel.parameters)
        if len(note.values) != count + len(kernel.extents):
            raise InvalidArgument(f"the module calls its kernel {quote(note.name)} with the wrong number of values.")
        arguments = tuple(_argument(kernel, index, note, buffers) for index in range(count))
        grid, block, shared = kernel.geometry(note.values[count:])
        return Launch(
            self._load(session, part), note.name, arguments, grid, block, shared, self._client_sessions.launch_timeout
        )

    def _load(self, session: Session, part: int) -> int:
        if (session, part) not in self._loaded:
            handle, code = next(self._client_sessions.handles), self._parts[part].code
            if isinstance(code, Source):
                session.compile(handle, code)
            else:
                session.load(handle, code)
            self._loaded[session, part] = handle
        return self._loaded[session, part]


class _Workspaces:
    """Kernels run one after another, so a workspace that the host code has freed can serve a later request."""

    def __init__(self, client_sessions: ClientSessions, session: Session) -> None:
        self._client_sessions = client_sessions
        self._session = session
        self._sizes: dict[int, int] = {}
        self._spare: set[int] = set()

    def take(self, size: int) -> int:
        size %= 1 << 64
        if fitting := [handle for handle in self._spare if self._sizes[handle] >= size]:
            self._spare.remove(handle := min(fitting, key=self._sizes.__getitem__))
            return handle
        self._session.allocate(handle := next(self._client_sessions.handles), size)
        self._sizes[handle] = size
        return handle

    def give_back(self, handle: int) -> None:
        if handle in self._sizes:
            self._spare.add(handle)

    def free(self) -> None:
        for handle in self._sizes:
            self._session.free(handle)


def _argument(kernel: DeviceKernel, index: int, note: Note, buffers: dict[int, int]) -> Argument:
    value = note.values[index]
    if not kernel.is_address(index):
        return kernel.scalar(index, value)
    if value not in buffers:
        raise InvalidArgument(
            f"argument {index} of the kernel {quote(note.name)} is not the start of a tensor or a workspace on the "
            "GPU. Pass the whole tensor, and add any offset inside the kernel."
        )
    return BufferArgument(buffers[int(value)])
