"""The listening socket, and who may use it."""

import errno
import hmac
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
from arenad.server.frontends.grpc.service import SERVICE_NAME, Service
from arenad.v1.conventions import MAX_MESSAGE_BYTES, MIN_PING_INTERVAL_MS, Address

# Beyond one stream for each session, so that status and health calls are answered when sessions are at their limit.
_SPARE_CALLS = 256


@dataclass(frozen=True)
class Certificates:
    chain: bytes
    key: bytes
    client_ca: bytes | None


@dataclass(frozen=True)
class Endpoint:
    address: Address
    token: str
    certificates: Certificates | None
    keepalive: float  # a silent peer is dropped within this time
    max_connections: int | None
    max_sessions: int | None


class GrpcServer:
    def __init__(self, endpoint: Endpoint, service: Service) -> None:
        """Listens at once. Raises `Unavailable`."""
        most = endpoint.max_sessions
        self._server = grpc.server(
            _ThreadForEachCall(),
            handlers=[service.handler()],
            interceptors=[_RequireToken(endpoint.token)],
            options=list(_options(endpoint).items()),
            maximum_concurrent_rpcs=None if most is None else most + _SPARE_CALLS,
        )
        self._health = health.HealthServicer()
        self._health.set(SERVICE_NAME, health_pb2.HealthCheckResponse.SERVING)
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._server)
        reflection.enable_server_reflection([SERVICE_NAME, health.SERVICE_NAME, reflection.SERVICE_NAME], self._server)
        self.address = Address(endpoint.address.host, self._bind(endpoint))
        self._server.start()

    def stop(self, grace: float) -> None:
        """Gives the last replies so long to get out."""
        self._health.enter_graceful_shutdown()
        self._server.stop(grace).wait(grace + 1)

    def _bind(self, endpoint: Endpoint) -> int:
        address, tls = endpoint.address, endpoint.certificates
        _check_bindable(address)
        try:
            if tls is None:
                return self._server.add_insecure_port(str(address))
            credentials = grpc.ssl_server_credentials([(tls.key, tls.chain)], tls.client_ca, tls.client_ca is not None)
            return self._server.add_secure_port(str(address), credentials)
        except RuntimeError:
            hint = " Check that tls.cert and tls.key are PEM files that belong together." if tls else ""
            raise Unavailable(f"cannot listen on {address}.{hint}") from None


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
    """A pool never lets its threads go. These end with their calls, and gRPC bounds how many there are."""

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> "Future[Any]":
        future: Future[Any] = Future()

        def run() -> None:
            try:
                fn(*args, **kwargs)
            finally:
                future.set_result(None)

        threading.Thread(target=run, name="call", daemon=True).start()
        return future


class _RequireToken(grpc.ServerInterceptor):
    def __init__(self, token: str) -> None:
        self._expected = f"Bearer {token}".encode()
        # A streaming handler fits a call of any shape, and runs without waiting for a request.
        self._refusal: grpc.RpcMethodHandler[object, object] = grpc.stream_stream_rpc_method_handler(_refuse)

    def intercept_service(
        self, continuation: Callable[[grpc.HandlerCallDetails], Any], handler_call_details: grpc.HandlerCallDetails
    ) -> Any:
        given = dict(handler_call_details.invocation_metadata).get("authorization", "")
        allowed = hmac.compare_digest(str(given).encode(errors="replace"), self._expected)
        if allowed or handler_call_details.method.startswith(f"/{health.SERVICE_NAME}/"):
            return continuation(handler_call_details)
        return self._refusal


def _refuse(requests: object, context: grpc.ServicerContext) -> NoReturn:
    context.abort(grpc.StatusCode.UNAUTHENTICATED, "the token is missing or wrong")
