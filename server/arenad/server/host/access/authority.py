"""An instance's own certificate authority."""

import datetime
import ipaddress
import re
import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec, ed25519
from cryptography.x509.oid import ExtendedKeyUsageOID

from arenad.server.host.access.certificates import PrivateKey

DEFAULT_DAYS = 825
_CA_DAYS = 7300
_CLOCK_SKEW = datetime.timedelta(days=1)


def new_key() -> PrivateKey:
    return ec.generate_private_key(ec.SECP256R1())


def check_host(text: str) -> str:
    """As a certificate spells it. Raises `ValueError`."""
    host = text.strip().removeprefix("[").removesuffix("]").removesuffix(".").lower()
    if address := _as_ip(host):
        if address.is_unspecified or "%" in host:
            raise ValueError(f"no client can connect to {text!r}. Give this machine's name or address as they see it.")
        return str(address)
    try:
        host = host.encode("idna").decode()
    except UnicodeError:
        host = ""
    if len(host) > 253 or not re.fullmatch(r"[\w-]+(\.[\w-]+)*", host) or host.rpartition(".")[2].isdigit():
        raise ValueError(
            f"{text!r} is not a host. Write one name or IP address with no port, such as gpu1.example.org."
        )
    return host


def hosts_of(certificate: x509.Certificate) -> list[str]:
    try:
        names = certificate.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
    except x509.ExtensionNotFound:
        return []
    return [str(name.value) for name in names if isinstance(name, x509.DNSName | x509.IPAddress)]


@dataclass(frozen=True)
class Authority:
    certificate: x509.Certificate
    key: PrivateKey

    @classmethod
    def create(cls, key: PrivateKey) -> Self:
        # A name of its own, so that a client of another instance hears "unknown CA", not "bad signature".
        name = _name(f"arenad CA {secrets.token_hex(4)}")
        return cls(_sign(_draft(name, key, _CA_DAYS, is_ca=True).issuer_name(name), key), key)

    def certify_server(self, key: PrivateKey, hosts: Sequence[str], days: int) -> x509.Certificate:
        names = [x509.IPAddress(address) if (address := _as_ip(host)) else x509.DNSName(host) for host in hosts]
        draft = _draft(_name("arenad"), key, days).add_extension(x509.SubjectAlternativeName(names), critical=False)
        return self._issue(draft, ExtendedKeyUsageOID.SERVER_AUTH)

    def certify_client(self, key: PrivateKey, holder: str) -> x509.Certificate:
        """It lasts as long as the CA. Removing the holder's token is what shuts a client out."""
        return self._issue(_draft(_name(holder), key, _CA_DAYS), ExtendedKeyUsageOID.CLIENT_AUTH)

    def _issue(self, draft: x509.CertificateBuilder, purpose: x509.ObjectIdentifier) -> x509.Certificate:
        signer = x509.AuthorityKeyIdentifier.from_issuer_public_key(self.key.public_key())
        draft = draft.issuer_name(self.certificate.subject).add_extension(signer, critical=False)
        return _sign(draft.add_extension(x509.ExtendedKeyUsage([purpose]), critical=False), self.key)


def _draft(subject: x509.Name, key: PrivateKey, days: int, *, is_ca: bool = False) -> x509.CertificateBuilder:
    now = datetime.datetime.now(datetime.UTC)
    usage = x509.KeyUsage(
        digital_signature=not is_ca,
        key_cert_sign=is_ca,
        crl_sign=is_ca,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        encipher_only=False,
        decipher_only=False,
    )
    return (
        x509.CertificateBuilder()
        .subject_name(subject)
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(now - _CLOCK_SKEW)
        .not_valid_after(now + datetime.timedelta(days))
        .add_extension(x509.BasicConstraints(ca=is_ca, path_length=0 if is_ca else None), critical=True)
        .add_extension(usage, critical=True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
    )


def _sign(draft: x509.CertificateBuilder, key: PrivateKey) -> x509.Certificate:
    return draft.sign(key, None if isinstance(key, ed25519.Ed25519PrivateKey) else hashes.SHA256())


def _name(common_name: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, common_name)])


def _as_ip(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None
