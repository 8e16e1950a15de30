"""The listening socket, and who may use it."""

import errno
import socket
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NoReturn

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from arenad.server.core.errors import Unavailable
from arenad.server.frontends.grpc.gate import Certificates, Gate
from arenad.server.frontends.grpc.kept_streams import MOST_KEPT
from arenad.server.frontends.grpc.service import SERVICE_NAME, Service
from arenad.shared.address import Address
from arenad.shared.heap import keep_freed_chunks
from arenad.v1.conventions import MAX_MESSAGE_BYTES, MIN_PING_INTERVAL_MS, WINDOW_OPTIONS

# Beyond one stream for each session, so that status and health calls are answered when sessions are at their limit.
# Parked streams can take a quarter of these.
_SPARE_CALLS = 4 * MOST_KEPT


@dataclass(frozen=True)
class Endpoint:
    address: Address
    keepalive: float  # a silent peer is dropped within this time
    max_connections: int | None
    max_sessions: Callable[[], int | None]  # a reload can change it


class GrpcServer:
    def __init__(self, endpoint: Endpoint, service: Service) -> None:
        """Listens at once. Raises `Unavailable`."""
        keep_freed_chunks()
        threads = _ThreadForEachCall()

        def is_full() -> bool:
            most = endpoint.max_sessions()
            # After a reload has lowered the limit, more sessions than that may be open.
            return most is not None and threads.running - _SPARE_CALLS >= max(most, service.open_sessions())

        self._server = grpc.server(
            threads,
            handlers=[service.handler()],
            interceptors=[_Admit(service, is_full)],
            options=list(_options(endpoint).items()),
        )
        self._kept_streams = service.kept_streams
        self._health = health.HealthServicer()
        self._health.set(SERVICE_NAME, health_pb2.HealthCheckResponse.SERVING)
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._server)
        reflection.enable_server_reflection([SERVICE_NAME, health.SERVICE_NAME, reflection.SERVICE_NAME], self._server)
        self.address = Address(endpoint.address.host, self._bind(endpoint.address, service.gate))
        self._server.start()

    def stop(self, grace: float) -> None:
        """Gives the last replies so long to get out."""
        self._health.enter_graceful_shutdown()
        self._kept_streams.close()
        self._server.stop(grace).wait(grace + 1)

    def _bind(self, address: Address, gate: Gate) -> int:
        tls = gate.access.certificates
        _check_bindable(address)
        try:
            if tls is None:
                return self._server.add_insecure_port(str(address))
            return self._server.add_secure_port(str(address), _renewable(tls, gate))
        except RuntimeError:
            hint = " Check that tls.cert and tls.key are PEM files that belong together." if tls else ""
            raise Unavailable(f"cannot listen on {address}.{hint}") from None


def _renewable(first: Certificates, gate: Gate) -> grpc.ServerCredentials:
    """gRPC asks at each new connection. Those that are open keep the certificate that they began with."""
    in_use = first

    def configure(tls: Certificates) -> grpc.ServerCertificateConfiguration:
        return grpc.ssl_server_certificate_configuration([(tls.key, tls.chain)], tls.client_ca)

    def fetch() -> grpc.ServerCertificateConfiguration | None:
        nonlocal in_use
        if (latest := gate.access.certificates) is None or latest == in_use:
            return None
        in_use = latest
        return configure(latest)

    return grpc.dynamic_ssl_server_credentials(configure(first), fetch, first.client_ca is not None)  # type: ignore[arg-type]


def _check_bindable(address: Address) -> None:
    """gRPC does not say why it cannot bind, and is content with one of a name's addresses."""
    try:
        for family, _, _, _, where in socket.getaddrinfo(
            address.host, address.port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE
        ):
            try:
                socket.create_server(where, family=family).close()
            except OSError as error:
                if error.errno == errno.EADDRINUSE or address.host == where[0]:
                    raise
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise Unavailable(
                f"cannot listen on {address}: the port is already in use. "
                "Stop what is using it, or choose another with --listen or `listen`."
            ) from None
        reason = (error.strerror or str(error)).partition(" (")[0]
        raise Unavailable(f"cannot listen on {address}: {reason}. Choose another with --listen or `listen`.") from None


def _options(endpoint: Endpoint) -> dict[str, int]:
    half = max(1, int(min(endpoint.keepalive, 1e6) * 500))
    options = {
        **WINDOW_OPTIONS,
        "grpc.so_reuseport": 0,  # or two daemons would share a port in silence
        "grpc.max_receive_message_length": MAX_MESSAGE_BYTES,
        "grpc.keepalive_time_ms": half,
        "grpc.keepalive_timeout_ms": half,
        "grpc.http2.ping_timeout_ms": half,
        "grpc.keepalive_permit_without_calls": 1,
        "grpc.http2.max_pings_without_data": 0,
        "grpc.http2.min_ping_interval_without_data_ms": MIN_PING_INTERVAL_MS - 1000,
        "grpc.server_handshake_timeout_ms": 10_000,
        "grpc.max_connection_idle_ms": 300_000,
    }
    if endpoint.max_connections is not None:
        options["grpc.max_allowed_incoming_connections"] = min(endpoint.max_connections, (1 << 31) - 1)
    return options


class _ThreadForEachCall(ThreadPoolExecutor):
    """A pool never lets its threads go. These end with their calls, and `_Admit` bounds how many stay."""

    def __init__(self) -> None:
        super().__init__()
        self._calls: set[object] = set()

    @property
    def running(self) -> int:
        return len(self._calls)

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> "Future[Any]":
        future: Future[Any] = Future()

        def run() -> None:
            try:
                fn(*args, **kwargs)
            finally:
                self._calls.discard(future)
                future.set_result(None)

        self._calls.add(future)
        threading.Thread(target=run, name="call", daemon=True).start()
        return future


class _Admit(grpc.ServerInterceptor):
    """Counts calls itself, since gRPC's own limit is fixed once the server has started."""

    def __init__(self, service: Service, is_full: Callable[[], bool]) -> None:
        self._service = service
        self._is_full = is_full

    def intercept_service(
        self, continuation: Callable[[grpc.HandlerCallDetails], Any], handler_call_details: grpc.HandlerCallDetails
    ) -> Any:
        call = handler_call_details
        if not call.method.startswith(f"/{health.SERVICE_NAME}/") and not self._service.gate.holder(
            call.invocation_metadata
        ):
            return self._refuse("token", grpc.StatusCode.UNAUTHENTICATED, "the token is missing or wrong")
        if self._is_full():
            return self._refuse("calls", grpc.StatusCode.RESOURCE_EXHAUSTED, "too many calls are under way")
        return continuation(call)

    def _refuse(self, why: str, code: grpc.StatusCode, text: str) -> "grpc.RpcMethodHandler[object, object]":
        def refuse(requests: object, context: grpc.ServicerContext) -> NoReturn:
            self._service.note_refusal(why, context, text)
            context.abort(code, text)

        # A streaming handler fits a call of any shape, and runs without waiting for a request.
        return grpc.stream_stream_rpc_method_handler(refuse)
