"""Where a daemon listens."""

import ipaddress
from dataclasses import dataclass

DEFAULT_ADDRESS = "127.0.0.1:7451"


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
