"""Where to connect, and as whom: from the arguments, then a bundle, then the environment."""

import os
from dataclasses import dataclass, field
from pathlib import Path

from arenad.client._errors import AuthError, InvalidArgument
from arenad.shared.address import DEFAULT_ADDRESS, Address
from arenad.shared.bundle import Bundle
from arenad.shared.local_token import token_file
from arenad.shared.text import NotText, decode_document, tidy_pem
from arenad.v1.conventions import is_valid_token

Pem = str | bytes | os.PathLike[str]


@dataclass(frozen=True)
class Credentials:
    address: Address
    token: str = field(repr=False)
    token_source: str
    ca: bytes | None
    ca_source: str
    cert: bytes | None
    key: bytes | None = field(repr=False)

    @property
    def secure(self) -> bool:
        return bool(self.ca or self.cert)


def find_credentials(
    address: str | None,
    bundle: str | os.PathLike[str] | None,
    token: str | None,
    ca: Pem | None,
    cert: Pem | None,
    key: Pem | None,
) -> Credentials:
    if bool(cert) != bool(key):
        raise AuthError("a client certificate needs both cert= and key=.")
    if bundle is None and token is None and ca is None:  # Else the caller has another daemon in mind.
        bundle = os.environ.get("ARENAD_BUNDLE") or None
    token_source, ca_source = "token=", "ca=" if ca else "gRPC's default CAs"
    pems = {name: _read_pem(name, pem, f"{name}=") for name, pem in (("ca", ca), ("cert", cert), ("key", key))}
    if bundle is not None:
        carried, source = _read_bundle(bundle), f"the bundle {os.fspath(bundle)}"
        address = address or carried.address
        if token is None:
            token, token_source = carried.token, source
        ca_source = source if carried.ca and not ca else ca_source
        for name in [name for name in pems if not pems[name]]:
            text = getattr(carried, name) or ""
            pems[name] = _read_pem(name, text.encode(errors="replace"), f"{name!r} in {source}")
    try:
        where = Address.parse(str(address or os.environ.get("ARENAD_ADDRESS") or DEFAULT_ADDRESS))
    except ValueError as error:
        raise InvalidArgument(str(error)) from None
    token, token_source = find_token(token, where, token_source)
    return Credentials(where, token, token_source, pems["ca"], ca_source, pems["cert"], pems["key"])


def find_token(token: str | None, address: Address, source: str = "token=") -> tuple[str, str]:
    if token is None:
        token, source = os.environ.get("ARENAD_TOKEN", "").strip(), "ARENAD_TOKEN"
        # This machine's own token must not go to another machine.
        if not token and address.is_loopback:
            try:
                token, source = decode_document(token_file().read_bytes()), str(token_file())
            except OSError:
                token = ""
            except NotText as error:
                raise AuthError(f"{token_file()}: {error}") from None
    token = str(token).strip()
    if token and not is_valid_token(token):
        raise AuthError(f"the token from {source} is not one line of printable ASCII.")
    return token, source


def _read_bundle(path: str | os.PathLike[str]) -> Bundle:
    if not isinstance(path, str | os.PathLike) or '"token"' in str(path):
        raise InvalidArgument("a bundle is named by its file's path, not given by its contents.")
    try:
        return Bundle.read(Path(path))
    except ValueError as error:
        raise AuthError(str(error)) from None


def _read_pem(name: str, pem: Pem | None, what: str) -> bytes | None:
    if not pem:
        return None
    if isinstance(pem, str) and "-----BEGIN" in pem:
        pem = pem.encode(errors="replace")
    try:
        content = tidy_pem(pem if isinstance(pem, bytes) else Path(pem).read_bytes())
    except OSError as error:
        # A key that has lost its first line looks like a path.
        shown = repr(os.fspath(pem)) if len(os.fspath(pem).splitlines()) == 1 else "..."
        raise AuthError(f"cannot read {name}={shown}: {error.strerror}.") from None
    kind = "PRIVATE KEY" if name == "key" else "CERTIFICATE"
    if f"{kind}-----".encode() not in content:
        raise AuthError(f"{what} holds no {kind.lower()} in PEM form.")
    if b"ENCRYPTED" in content and name == "key":
        raise AuthError(f"{what} needs a passphrase. Give a copy without one.")
    return content
