"""Reads certificates and keys, and says what is wrong with them. gRPC says only that it cannot listen."""

import datetime
import re
from pathlib import Path

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa

from arenad.server.core.errors import Unavailable
from arenad.server.frontends.grpc.gate import Certificates
from arenad.server.host.config.file import ConfigError
from arenad.server.host.config.settings import Tls
from arenad.shared.text import tidy_pem

PrivateKey = rsa.RSAPrivateKey | ec.EllipticCurvePrivateKey | ed25519.Ed25519PrivateKey

_CURVES = ("secp256r1", "secp384r1", "secp521r1")
_MOST_BYTES = 4 << 20


def read_certificates(tls: Tls) -> Certificates | None:
    """Raises `ConfigError` or `Unavailable`."""
    if not (tls.cert and tls.key):
        return None
    chain, key = read_chain("tls.cert", tls.cert), read_key("tls.key", tls.key)
    if chain[0].public_key() != key.public_key():
        raise Unavailable(
            f"tls.key, {tls.key}, is not the key of the first certificate in tls.cert, {tls.cert}. "
            "Give two that belong together, with the daemon's own certificate before its CA's."
        )
    client_ca = encode_chain(*read_chain("tls.client_ca", tls.client_ca)) if tls.client_ca else None
    return Certificates(encode_chain(*chain), encode_key(key), client_ca, expiry(*chain))


def expiry(*chain: x509.Certificate) -> datetime.datetime:
    return min(certificate.not_valid_after_utc for certificate in chain)


def read_chain(what: str, path: Path) -> list[x509.Certificate]:
    try:
        return x509.load_pem_x509_certificates(_read(what, path))
    except (ValueError, x509.InvalidVersion):
        raise ConfigError(f"{what}, {path}, holds no certificate in PEM form, or a damaged one.") from None


def read_key(what: str, path: Path) -> PrivateKey:
    content = _read(what, path)
    if re.search(rb"ENCRYPTED PRIVATE KEY|,ENCRYPTED", content):
        raise ConfigError(f"{what}, {path}, needs a passphrase. Give a copy without one, readable by arenad alone.")
    try:
        key = serialization.load_pem_private_key(content, None)
    except (ValueError, TypeError, UnsupportedAlgorithm):
        raise ConfigError(f"{what}, {path}, holds no private key in PEM form, or a damaged one.") from None
    if not isinstance(key, PrivateKey) or (
        isinstance(key, ec.EllipticCurvePrivateKey) and key.curve.name not in _CURVES
    ):
        raise ConfigError(f"{what}, {path}, is a kind of key that gRPC cannot use. Use RSA, or ECDSA on P-256.")
    return key


def encode_chain(*chain: x509.Certificate) -> bytes:
    return b"".join(certificate.public_bytes(serialization.Encoding.PEM) for certificate in chain)


def encode_key(key: PrivateKey) -> bytes:
    return key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )


def _read(what: str, path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            return tidy_pem(file.read(_MOST_BYTES))
    except OSError as error:
        raise ConfigError(f"cannot read {what}, {path}: {error.strerror}.") from None
