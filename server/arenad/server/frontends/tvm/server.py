"""The socket that TVM's clients connect to, and who may use it."""

import contextlib
import errno
import ipaddress
import socket
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass

from structlog.typing import FilteringBoundLogger

from arenad.server.backends.cpu.tvm.toolkit import Toolkit
from arenad.server.core.errors import Unavailable
from arenad.server.core.sessions import Sessions
from arenad.server.core.watchdog import Watchdog
from arenad.server.frontends.tvm.channel import configure
from arenad.server.frontends.tvm.client_sessions import HOST_DEVICE
from arenad.server.frontends.tvm.connection import Admission, Connection, ServerParts
from arenad.server.frontends.tvm.tracker import Tracker
from arenad.shared.address import Address

_BACKLOG = 512
_SPARE_THREADS = 3  # A client's next connection often comes before its last is torn down.
_WILDCARDS = ("0.0.0.0", "::")


@dataclass(frozen=True)
class TvmEndpoint:
    address: Address
    port_end: int | None  # if the port is taken, those up to but not including this one are tried
    key: str
    allowed: Sequence[ipaddress.IPv4Network | ipaddress.IPv6Network]  # if there are none, loopback
    tracker: Address | None
    advertised_host: str | None
    keepalive: float
    max_connections: int | None


class TvmServer:
    def __init__(
        self, endpoint: TvmEndpoint, sessions: Sessions, toolkit: Toolkit, watchdog: Watchdog, log: FilteringBoundLogger
    ) -> None:
        """Listens at once. Raises `Unavailable`."""
        if HOST_DEVICE not in sessions.devices:
            raise Unavailable(
                f"TVM's protocol needs {HOST_DEVICE}, where every module's host code runs. "
                "Add it to `backends` and `devices`, or see why `arenad doctor` says that it is off."
            )
        self._endpoint = endpoint
        self._log = log
        self._refusals = sessions.refusals
        self._gpus = [name for name in sessions.devices if name.startswith("cuda:")]
        self._parts = ServerParts(sessions, toolkit, watchdog, log, endpoint.key, self._admit)
        self._stopped = False
        self._lock = threading.Lock()  # guards the two below
        self._accepting = 0  # threads that wait for a client
        self._connections: dict[Connection, None] = {}  # oldest first
        self._listener = _listen(endpoint.address, endpoint.port_end)
        bound, port = self._listener.getsockname()[:2]
        self.address = Address(endpoint.address.host, port)
        host = endpoint.advertised_host or (None if bound in _WILDCARDS else bound)
        self._tracker = endpoint.tracker and Tracker(endpoint.tracker, endpoint.key, host, port, self._gpus, log)
        self._add_thread()

    def stop_listening(self) -> None:
        """Connections end with their sessions."""
        self._stopped = True
        if self._tracker:
            self._tracker.stop()
        with contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)  # On Linux, closing alone would not wake those that accept.
        self._listener.close()

    def wait_until_told(self, seconds: float) -> None:
        """A session is forgotten just before its client is told why it ended, so the process must not exit yet."""
        until = time.monotonic() + seconds
        with self._lock:
            owed = [connection for connection in self._connections if connection.has_session]
        for connection in owed:
            connection.told.wait(until - time.monotonic())

    def _admit(self, key: str) -> Admission | None:
        if key == self._endpoint.key:
            return Admission(self._gpus)
        return self._tracker.admit(key) if self._tracker else None

    def _add_thread(self) -> None:
        threading.Thread(target=self._keep_serving, name="tvm client", daemon=True).start()

    def _keep_serving(self) -> None:
        """A thread serves the client that it accepts, so that no client waits for one to start."""
        while not self._stopped:
            with self._lock:
                if self._accepting >= _SPARE_THREADS:
                    return
                self._accepting += 1
            try:
                connection = self._accept()
            except (OSError, RuntimeError) as error:  # such as too many open files, or no room for a thread
                if not self._stopped:
                    self._refusals.note("calls", "", repr(error))
                    time.sleep(0.01)
            else:
                if connection:
                    self._serve(connection)

    def _accept(self) -> Connection | None:
        try:
            accepted, (host, port, *_) = self._listener.accept()
        finally:
            with self._lock:
                self._accepting -= 1
                was_last = not self._accepting
        peer = str(Address(host, port))
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(accepted.close)
            if not self._is_allowed(host):
                self._refusals.note("tvm_network", peer, "its address is in no network of tvm.allow.")
            elif not self._make_room():
                self._refusals.note("calls", peer, "limits.connections has been reached.")
            else:
                configure(accepted, self._endpoint.keepalive)
                if was_last:
                    self._add_thread()
                connection = Connection(accepted, peer, self._parts)
                with self._lock:
                    self._connections[connection] = None
                on_failure.pop_all()
                return connection
        return None

    def _serve(self, connection: Connection) -> None:
        try:
            connection.serve()
        except Exception as error:  # Its session has ended, and a client's bytes must never cost the others a restart.
            self._log.error("command_failed", exc_info=error)
        finally:
            self._forget(connection)

    def _forget(self, connection: Connection) -> None:
        with self._lock:
            self._connections.pop(connection, None)

    def _is_allowed(self, host: str) -> bool:
        address = ipaddress.ip_address(host)
        address = getattr(address, "ipv4_mapped", None) or address
        allowed = self._endpoint.allowed
        return any(address in network for network in allowed) if allowed else address.is_loopback

    def _make_room(self) -> bool:
        """At the limit, a newcomer takes the place of the oldest connection that has no session."""
        with self._lock:
            if (most := self._endpoint.max_connections) is None or len(self._connections) < most:
                return True
            spare = next((connection for connection in self._connections if not connection.has_session), None)
        if spare:
            self._forget(spare)
            spare.hang_up()
        return spare is not None


def _listen(address: Address, port_end: int | None) -> socket.socket:
    ports = range(address.port, max(address.port + 1, port_end or 0))
    remedy = "Choose another with --host and --port, or tvm.listen."
    for port in ports:
        try:
            family, _, _, _, where = socket.getaddrinfo(address.host, port, type=socket.SOCK_STREAM)[0]
            return socket.create_server(where, family=family, backlog=_BACKLOG)
        except (OSError, UnicodeError) as error:
            if getattr(error, "errno", None) != errno.EADDRINUSE:
                reason = str(getattr(error, "strerror", None) or error).partition(" (")[0]
                raise Unavailable(f"cannot listen for TVM's clients on {address}: {reason}. {remedy}") from None
    taken = "the port is" if len(ports) == 1 else f"the ports up to {ports[-1]} are"
    raise Unavailable(f"cannot listen for TVM's clients on {address}: {taken} already in use. {remedy}")
