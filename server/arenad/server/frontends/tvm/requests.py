"""Carries out a TVM client's requests."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import NamedTuple

from arenad.server.backends.cpu.tvm.packed import DataType, Place, Plain, Tensor
from arenad.server.backends.cpu.tvm.toolkit import Toolkit
from arenad.server.core.errors import InvalidArgument, Refusal
from arenad.server.core.units import format_bytes, quote
from arenad.server.frontends.tvm import wire
from arenad.server.frontends.tvm.attributes import Attribute, read_attribute
from arenad.server.frontends.tvm.channel import Packet
from arenad.server.frontends.tvm.client_sessions import ClientSessions
from arenad.server.frontends.tvm.functions import Functions, describe
from arenad.server.frontends.tvm.tensors import Tensors
from arenad.server.frontends.tvm.wire import Code, Handle, Malformed, Reader, Value

_FRAMING_ALLOWANCE = 1 << 20
_LOCAL_SESSION = "rpc.LocalSession"


class Reply(NamedTuple):
    start: bytes
    rest: Iterator[bytes] | None = None  # of a tensor that is read as it is sent


class Requests:
    def __init__(
        self, client_sessions: ClientSessions, toolkit: Toolkit, calling: Callable[[], AbstractContextManager[None]]
    ) -> None:
        """`calling` goes round the work that can take any time."""
        self._calling = calling
        self._client_sessions = client_sessions
        self._tensors = Tensors(client_sessions)
        self._functions = Functions(client_sessions, self._tensors, toolkit)
        self._started = False
        self._streams: dict[str, Handle] = {}
        host = client_sessions.host
        self._largest = min(host.limits.binary_size or host.arena.room, host.arena.room) + _FRAMING_ALLOWANCE

    def carry_out(self, packet: Packet) -> Reply:
        """Raises `Malformed`, `Gone`, `SessionEnded` or a `Refusal`."""
        if not Code.INIT <= packet.code <= Code.CURRENT_STREAM or packet.code in (Code.RETURN, Code.ERROR, Code.DATA):
            raise Malformed(f"a packet has the code {packet.code}, which is no request.")
        if (packet.code == Code.INIT) == self._started:
            raise Malformed("a session has one packet that starts it, and that comes first.")
        self._client_sessions.touch()
        if packet.code == Code.WRITE:
            return Reply(self._write(packet))
        self._check_size(packet)
        body = Reader(packet.take(packet.left))
        match packet.code:
            case Code.CALL:
                with self._calling():
                    return Reply(wire.result(self._functions.call(body.number(), body.values())))
            case Code.READ:
                return self._read(body)
            case Code.INIT:
                self._start(body.text(), body.values())
                return Reply(wire.answer(None))
        return Reply(wire.answer(self._answer(Code(packet.code), body.values())))

    def _start(self, version: str, constructor: list[Value]) -> None:
        if version != wire.VERSION:
            raise Malformed(f"the client speaks version {quote(version)} of the protocol, not {wire.VERSION}.")
        if constructor not in ([], [_LOCAL_SESSION]):
            raise Malformed("this server makes no other kind of session. Leave out session_constructor_args.")
        self._started = True

    def _check_size(self, packet: Packet, refusal: str = "") -> None:
        if packet.left > self._largest:
            raise Malformed(
                refusal
                or f"a packet of {format_bytes(packet.left)} is too large; the limit is {format_bytes(self._largest)}. "
                "Send less, or raise limits.binary_size on the server."
            )

    def _write(self, packet: Packet) -> bytes:
        """The data is as large as the tensor, so it goes there piece by piece."""
        head = packet.take(wire.TENSOR_HEAD.size)
        body = Reader(head + packet.take(8 * wire.check_rank(wire.TENSOR_HEAD.unpack(head)[3]) + 16))
        tensor, size = body.tensor(), body.number()
        if size != packet.left:
            raise Malformed(f"a copy of {size} bytes came in a packet that has room for {packet.left}.")
        try:
            self._tensors.write(tensor, size, packet.take)
        except Refusal as error:
            self._check_size(packet, str(error))  # For the session to go on, the rest must be read and dropped.
            raise
        return wire.answer(None)

    def _read(self, body: Reader) -> Reply:
        tensor, size = body.tensor(), body.number()
        body.finish()
        pieces = self._tensors.read(tensor, size)
        first = next(pieces, b"")
        return Reply(wire.head(Code.DATA, size) + first, pieces if len(first) < size else None)

    def _answer(self, code: Code, values: list[Value]) -> Plain | Handle:
        """Every request has done its work when it is answered, so a stream is only a number."""
        client_sessions, tensors = self._client_sessions, self._tensors
        match code, values:
            case Code.ALLOCATE_TENSOR, [Tensor() as tensor, None | "" | "global"]:
                return Handle(tensors.allocate(tensor.place, tensor.size))
            case Code.ALLOCATE_TENSOR, [Tensor(), str(scope)]:
                raise InvalidArgument(f"there is no memory of the scope {quote(scope)} here. Leave out mem_scope.")
            case Code.ALLOCATE_BYTES, [Place() as place, int(size), int(alignment), DataType()]:
                return Handle(tensors.allocate(place, size, alignment))
            case Code.FREE, [Place(), Handle(number)]:
                tensors.free(number)
            case Code.FIND_GLOBAL, [str(name)]:
                return self._functions.find_global(name)
            case Code.DROP_HANDLE, [Handle(number)]:
                self._functions.drop(number)
            case Code.COPY, [Tensor() as source, Tensor() as target, Handle() | None]:
                tensors.copy(source, target)
                return Handle(0)
            case Code.ATTRIBUTE, [Place() as place, Attribute.EXISTS]:
                return int(client_sessions.find_device(place) is not None)
            case Code.ATTRIBUTE, [Place() as place, int(attribute)]:
                with client_sessions.host.lifecycle.command():
                    return read_attribute(client_sessions.device(place), attribute)
            case (Code.SELECT_DEVICE, [Place() as place]) | (Code.SYNC | Code.FREE_STREAM, [Place() as place, _]):
                client_sessions.device(place)
            case Code.NEW_STREAM, [Place() as place]:
                client_sessions.device(place)
                return Handle(next(client_sessions.handles))
            case Code.SET_STREAM, [Place() as place, Handle() | None as stream]:
                self._streams[client_sessions.device(place).info.id] = stream or Handle(0)
            case Code.CURRENT_STREAM, [Place() as place]:
                return self._streams.get(client_sessions.device(place).info.id, Handle(0))
            case _:
                raise InvalidArgument(f"the request {code.name.lower()} does not take {describe(values)}.")
        return None
