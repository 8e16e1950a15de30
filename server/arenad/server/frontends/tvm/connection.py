"""One TVM client's connection, from its greeting to the last word."""

import contextlib
import socket
import struct
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NoReturn

from structlog.typing import FilteringBoundLogger

from arenad.server.backends.cpu.tvm.packed import FunctionError
from arenad.server.backends.cpu.tvm.toolkit import Toolkit
from arenad.server.core.ending import Ending, Reason
from arenad.server.core.errors import CompileError, InvalidArgument, Refusal, SessionEnded
from arenad.server.core.sessions import Sessions
from arenad.server.core.units import quote
from arenad.server.core.watchdog import Watchdog
from arenad.server.frontends.tvm import wire
from arenad.server.frontends.tvm.channel import Channel, Gone, Packet
from arenad.server.frontends.tvm.client_sessions import ClientSessions
from arenad.server.frontends.tvm.requests import Reply, Requests
from arenad.server.frontends.tvm.wire import Code, Malformed

# For a client to greet, and to take its last reply.
_TIMEOUT = 10.0
# After the last word, a client is given this long to send its next request, which gets the same answer.
_LINGER = 1.0
# A deadline may pass while the client is busy elsewhere. If it then sent a tensor to a closed socket, it would see only
# a broken pipe.
_LINGER_AFTER_DEADLINE = 60.0
_LOOK_EVERY = 0.02
_LONGEST_GREETING = 1024
_DISCONNECTED = "the client's connection closed, or stopped answering."
_LOGGED_OUTPUT = 4096
_DEADLINES = (Reason.IDLE_TIMEOUT, Reason.SESSION_TIMEOUT)
# TVM's client knows the first of these, and raises it. The others begin the text of its RPCError.
_ERRORS = {
    **dict.fromkeys((Reason.LAUNCH_TIMEOUT, *_DEADLINES), "RPCSessionTimeoutError"),
    Reason.FAULT: "KernelFault",
}


@dataclass(frozen=True)
class Admission:
    """What a right key gives."""

    gpus: Sequence[str]
    give_back: Callable[[], None] = lambda: None


@dataclass(frozen=True)
class ServerParts:
    """What all connections share."""

    sessions: Sessions
    toolkit: Toolkit
    watchdog: Watchdog
    log: FilteringBoundLogger
    key: str
    admit: Callable[[str], Admission | None]  # given the client's key


class Connection:
    """Its thread carries out the requests. That may be waiting or stuck, so the teardown says the last word itself."""

    def __init__(self, connection: socket.socket, peer: str, parts: ServerParts) -> None:
        self.told = threading.Event()  # once nothing more is owed to the client
        self.has_session = False
        self._channel = Channel(connection, parts.sessions.observer)
        self._peer = peer
        self._parts = parts
        self._client_sessions: ClientSessions | None = None
        self._hang_up = parts.watchdog.alarm(self.hang_up)
        self._look = parts.watchdog.alarm(self._look_for_client)
        self._socket_lock = threading.Lock()  # guards _calling, and keeps other threads off a closed descriptor
        self._calling = False
        self._send_lock = threading.Lock()  # guards the three below, and keeps replies in single file
        self._unanswered = 0  # less than 0 if the last word has gone ahead of its request
        self._in_reply = False
        self._last_word = b""

    def serve(self) -> None:
        try:
            with contextlib.suppress(Gone):
                self._hang_up.set(_TIMEOUT)
                if client_sessions := self._greet():
                    self._converse(Requests(client_sessions, self._parts.toolkit, self._watching), client_sessions)
                self._repeat_last_word()
        finally:
            if client_sessions := self._client_sessions:
                self._client_sessions = None
                client_sessions.end(Reason.DISCONNECT, _DISCONNECTED)
            self._hang_up.discard()
            self._look.discard()
            self.hang_up()
            with self._send_lock, self._socket_lock:
                self._channel.close()
            self.told.set()

    def hang_up(self) -> None:
        with self._socket_lock:
            self._channel.hang_up()

    def _greet(self) -> ClientSessions | None:
        parts, channel = self._parts, self._channel
        if (magic := int.from_bytes(channel.receive(4), "little")) != wire.MAGIC:
            self._turn_away("tvm_greeting", f"its first word is {magic:#x}, so it is no client of TVM's.")
        if (length := int.from_bytes(channel.receive(4), "little")) > _LONGEST_GREETING:
            self._turn_away("tvm_greeting", f"its key has {length} bytes.")
        name, *options = channel.receive(length).decode(errors="replace").split() or [""]
        if not name.startswith("client:") or not (admission := parts.admit(name.removeprefix("client:"))):
            self._turn_away("tvm_key", "its key is not tvm.key, nor one that is on offer at the tracker.")
        self.has_session = True
        self._hang_up.set(None)
        own_name = f"server:{parts.key}".encode()
        try:
            channel.send(struct.pack("<ii", wire.MAGIC, len(own_name)) + own_name)
            self._client_sessions = ClientSessions(
                parts.sessions, self._peer, admission.gpus, _lifetime(options), self._ended, admission.give_back
            )
        except Exception as error:
            admission.give_back()
            if isinstance(error, Gone):
                raise
            self._say_last(self._explain(error))
        return self._client_sessions

    def _turn_away(self, word: str, why: str) -> NoReturn:
        self._parts.sessions.refusals.note(word, self._peer, why)
        self._channel.send(struct.pack("<i", wire.WRONG_KEY))
        self._channel.hang_up(socket.SHUT_WR)
        self._drain()

    def _converse(self, requests: Requests, client_sessions: ClientSessions) -> None:
        """Returns between two packets, once the session has ended."""
        try:
            while (packet := self._next_packet()).code != Code.CLOSE:
                try:
                    self._reply(self._carry_out(requests, packet))
                except SessionEnded:
                    packet.drop_rest()
                    return
                if packet.code == Code.CALL and (printed := client_sessions.take_output()):
                    self._parts.log.info("printed", session=client_sessions.host.number, text=printed[:_LOGGED_OUTPUT])
        except Malformed as error:
            client_sessions.end(Reason.DISCONNECT, f"the client broke TVM's protocol: {error}")
            self._drain()
        client_sessions.close()
        raise Gone

    def _next_packet(self) -> Packet:
        packet = Packet(self._channel)
        with self._send_lock:
            self._unanswered += 1
        return packet

    def _carry_out(self, requests: Requests, packet: Packet) -> Reply:
        try:
            return requests.carry_out(packet)
        except (Gone, Malformed, SessionEnded):
            raise
        except Exception as error:
            packet.drop_rest()
            return Reply(wire.error(self._explain(error)))

    def _reply(self, reply: Reply) -> None:
        with self._send_lock:
            if self._last_word:
                raise SessionEnded
            self._unanswered -= 1
            self._in_reply = reply.rest is not None
            self._channel.send(reply.start)
        if reply.rest is not None:
            try:
                for piece in reply.rest:
                    self._channel.send(piece)
            except (SessionEnded, Refusal):
                raise Gone from None  # The protocol has no way to take back half a packet.
            with self._send_lock:
                self._in_reply = False

    @contextlib.contextmanager
    def _watching(self) -> Iterator[None]:
        """Around a call. Nobody reads the socket meanwhile, so the watchdog looks whether the client is still there."""
        self._calling = True
        self._look.set(_LOOK_EVERY)
        try:
            yield
        finally:
            with self._socket_lock:
                self._calling = False

    def _look_for_client(self) -> None:
        with self._socket_lock:
            if not self._calling:
                return
            gone, client_sessions = self._channel.has_gone(), self._client_sessions
        if not client_sessions:
            return
        if gone:
            client_sessions.end(Reason.DISCONNECT, _DISCONNECTED)
        else:
            client_sessions.postpone_idle()
            self._look.set(_LOOK_EVERY)

    def _ended(self, ending: Ending) -> None:
        if ending.reason is not Reason.CLOSE:
            linger = _LINGER_AFTER_DEADLINE if ending.reason in _DEADLINES else _LINGER
            self._say_last(f"{_ERRORS.get(ending.reason, 'SessionLost')}: {ending.message}", linger)

    def _say_last(self, message: str, linger: float = _LINGER) -> None:
        """If the client has asked nothing, it takes this for the answer to whatever it asks next."""
        self._hang_up.set(_TIMEOUT)  # A client that has stopped reading would keep this thread for ever.
        with self._send_lock, contextlib.suppress(Gone):
            self._last_word = wire.error(message)
            if not self._in_reply:
                self._unanswered -= 1
                self._channel.send(self._last_word)
        self.told.set()
        self.has_session = False
        self._hang_up.set(linger)

    def _repeat_last_word(self) -> None:
        """A client that tidies up after an error would otherwise report the closed socket instead."""
        with contextlib.suppress(Malformed):
            while True:
                with self._send_lock:
                    while self._last_word and self._unanswered > 0:
                        self._unanswered -= 1
                        self._channel.send(self._last_word)
                if (packet := self._next_packet()).code == Code.CLOSE:
                    return
                packet.drop_rest()

    def _drain(self) -> NoReturn:
        """Closing a socket with unread bytes resets it, and a client that is still sending never sees the last word."""
        clock = self._parts.watchdog.clock
        until = clock() + _TIMEOUT
        while clock() < until:
            self._hang_up.set(_LINGER)
            self._channel.discard_some()
        raise Gone

    def _explain(self, error: Exception) -> str:
        match error:
            case FunctionError():
                return str(error)
            case CompileError():
                return f"CompileError: {error}\n{error.log}"
            case Refusal():
                return f"{type(error).__name__}: {error}"
        self._parts.log.error("command_failed", peer=self._peer, exc_info=error)
        return f"InternalError: the daemon failed with {error!r:.300}. Its log has more."


def _lifetime(options: Sequence[str]) -> float | None:
    given = [option.removeprefix("-timeout=") for option in options if option.startswith("-timeout=")]
    try:
        return float(given[-1]) or None if given else None
    except ValueError:
        raise InvalidArgument(f"session_timeout is {quote(given[-1])}. Give a number of seconds.") from None
