"""Serves metrics over HTTP. The library's own server has no bound on its threads, and no timeout."""

import contextlib
import socket
import threading
from http.server import BaseHTTPRequestHandler

from prometheus_client import CollectorRegistry
from prometheus_client.exposition import choose_encoder

from arenad.server.core.errors import Unavailable
from arenad.server.core.watchdog import Watchdog
from arenad.shared.address import Address

_AT_ONCE = 16
_TIMEOUT = 10.0


class MetricsServer:
    def __init__(self, address: Address, registry: CollectorRegistry, watchdog: Watchdog) -> None:
        """Listens at once. Raises `Unavailable`."""
        self.registry = registry
        self._watchdog = watchdog
        self._vacancies = threading.Semaphore(_AT_ONCE)
        family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
        try:
            self._listener = socket.create_server((address.host, address.port), family=family)
        except OSError as error:
            why = (error.strerror or str(error)).partition(" (")[0]
            raise Unavailable(f"cannot serve metrics on {address}: {why}. Choose another metrics.listen.") from None
        self.address = Address(address.host, self._listener.getsockname()[1])
        self._stopped = threading.Event()
        threading.Thread(target=self._accept, name="metrics", daemon=True).start()

    def stop(self) -> None:
        self._stopped.set()
        _hang_up(self._listener)  # On Linux, closing alone does not wake `accept`.
        self._listener.close()

    def _accept(self) -> None:
        while not self._stopped.is_set():
            self._vacancies.acquire()
            try:
                threading.Thread(target=self._answer, args=self._listener.accept(), name="scrape", daemon=True).start()
            except (OSError, RuntimeError):  # out of handles or threads, which the audit deals with
                self._vacancies.release()
                self._stopped.wait(0.1)

    def _answer(self, connection: socket.socket, peer: tuple[str, int]) -> None:
        deadline = self._watchdog.alarm(lambda: _hang_up(connection))
        deadline.set(_TIMEOUT)
        try:
            # An exception that left this thread would restart the daemon, and anybody can send a bad request.
            with connection, contextlib.suppress(Exception):
                connection.settimeout(_TIMEOUT)
                _Scrape(connection, peer, self)  # type: ignore[arg-type]
        finally:
            deadline.discard()
            self._vacancies.release()


class _Scrape(BaseHTTPRequestHandler):
    server: MetricsServer  # type: ignore[assignment]

    def do_GET(self) -> None:
        if self.path.partition("?")[0] not in ("/", "/metrics"):
            self.send_error(404, "The metrics are at /metrics")
            return
        encode, kind = choose_encoder(self.headers.get("Accept", ""))
        body = encode(self.server.registry)
        self.send_response(200)
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def version_string(self) -> str:
        return "arenad"

    def log_message(self, format: str, *args: object) -> None:
        pass


def _hang_up(connection: socket.socket) -> None:
    with contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
