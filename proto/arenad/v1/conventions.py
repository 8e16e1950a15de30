"""What client and daemon agree on besides the messages: sizes, addresses, intervals and where the token is kept."""

import ipaddress
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

DEFAULT_ADDRESS = "127.0.0.1:7451"
CHUNK_BYTES = 1 << 20
MAX_MESSAGE_BYTES = 4 << 20
MAX_COMMANDS = 16384
MIN_PING_INTERVAL_MS = 5000
# Left to itself, gRPC lets a fast sender get tens of MiB ahead of its reader, which holds all of that.
WINDOW_OPTIONS = {
    "grpc.http2.bdp_probe": 0,
    "grpc.http2.lookahead_bytes": 4 * CHUNK_BYTES,
    "grpc.http2.max_frame_size": 2 * CHUNK_BYTES,
}


@dataclass(frozen=True)
class Address:
    host: str
    port: int

    @classmethod
    def parse(cls, text: str) -> "Address":
        host, _, port = text.strip().rpartition(":")
        bracketed = host.startswith("[") and host.endswith("]")
        host = host[1:-1] if bracketed else host
        odd = any(c.isspace() or c in "/[]" or not c.isprintable() for c in host) or (":" in host and not bracketed)
        if not host or odd or not (port.isascii() and port.isdigit() and len(port) <= 5 and int(port) <= 65535):
            raise ValueError(f"{text!r} is not an address. Write HOST:PORT, such as {DEFAULT_ADDRESS} or [::1]:7451.")
        return cls(host, int(port))

    @property
    def is_loopback(self) -> bool:
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return self.host.lower() == "localhost"

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def state_dir() -> Path:
    if chosen := os.environ.get("ARENAD_STATE_DIR"):
        return Path(chosen).expanduser().absolute()
    import platformdirs

    return platformdirs.user_state_path("arenad", appauthor=False)


def token_file() -> Path:
    return state_dir() / "token"


def is_valid_token(token: str) -> bool:
    """Whether gRPC can carry it as metadata."""
    return bool(token) and token.isascii() and token.isprintable()


def median_interval(ordered: Sequence[float]) -> tuple[float, float]:
    """Two of the sorted samples, between which the true median lies 19 times in 20, whatever their distribution.

    Of fewer than 6 they are the ends, which are less sure. `Benchmark.noise` bounds the interval.
    """
    outside = max(0, round(len(ordered) / 2 - 0.98 * len(ordered) ** 0.5) - 1)
    return ordered[outside], ordered[-1 - outside]
