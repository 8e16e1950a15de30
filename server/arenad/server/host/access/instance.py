"""Makes and maintains an instance's folder: its CA, certificate, config, tokens and bundles."""

import contextlib
import json
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from cryptography import x509

from arenad.server import system
from arenad.server.core.errors import Unavailable
from arenad.server.frontends.grpc.gate import digest
from arenad.server.host.access.authority import DEFAULT_DAYS, Authority, hosts_of, new_key
from arenad.server.host.access.certificates import encode_chain, encode_key, read_chain, read_key
from arenad.server.host.access.places import ADMIN, CLIENT, Places
from arenad.server.host.access.tokens import NAME_RULE, Digests, encode_tokens, is_valid_name, new_token, read_tokens
from arenad.server.host.config.file import ConfigError, load_config
from arenad.server.host.config.settings import Config
from arenad.shared.address import Address
from arenad.shared.bundle import Bundle
from arenad.shared.locking import try_lock

_LOOPBACK = ("localhost", "127.0.0.1", "::1")
_EVERYWHERE = ("0.0.0.0", "::")
_LOCK_TIMEOUT = 30.0
_CONFIG = """\
# Made by `arenad init`, which never changes it again. `arenad config check FILE` prints every setting.
# A relative path starts at this file's folder.
version: 1
listen: {listen}  # 127.0.0.1 serves this machine alone, and 0.0.0.0 the network
devices: {devices}
tls:
  cert: {places.cert.name}
  key: {places.key.name}
  client_ca: {client_ca}  # {places.ca.name} asks each client for the certificate in its bundle, as well as its token
auth:
  tokens: {places.tokens.name}
metrics:
  listen: {metrics}
"""


@dataclass(frozen=True)
class InitOptions:
    """For a new instance. With no host it serves this machine alone."""

    hosts: Sequence[str]
    port: int
    metrics_port: int
    devices: Sequence[str]
    mutual: bool

    @property
    def listen(self) -> Address:
        if not all(Address(host, 0).is_loopback for host in self.hosts):
            return Address("0.0.0.0", self.port)  # gRPC takes this for IPv6 too
        return Address(next((host for host in self.hosts if host != "localhost"), "127.0.0.1"), self.port)


class Setup:
    """Its methods raise `ConfigError`, `Unavailable` or `OSError`."""

    def __init__(self, places: Places) -> None:
        self.places = places
        self.made: list[Path] = []

    def initialize(self, wanted: InitOptions) -> None:
        """Makes whatever is missing, and overwrites nothing. A token that was removed stays removed."""
        places = self.places
        system.create_guarded_folder(places.folder)
        with self._locked():
            for certificate, key in ((places.ca, places.ca_key), (places.cert, places.key)):
                if not certificate.exists():
                    self._make(key, lambda: encode_key(new_key()), secret=True)
            self._make(
                places.ca, lambda: encode_chain(Authority.create(read_key("the CA's key", places.ca_key)).certificate)
            )
            self._make(places.cert, lambda: encode_chain(self._certify(wanted.hosts, DEFAULT_DAYS)))
            self._make(places.config, lambda: _write_config(places, wanted))
            if not places.tokens.exists() and load_config(places.config).auth.tokens == places.tokens:
                self._make(places.tokens, lambda: encode_tokens({}), secret=True)
                try:
                    for name in (ADMIN, CLIENT):
                        self._admit(name, places.bundle(name), reuse=True)
                except BaseException:
                    places.tokens.unlink()  # so that the next run tries again
                    raise

    def add_token(self, name: str, out: Path | None) -> Path:
        """Returns the new holder's bundle."""
        if not is_valid_name(name):
            raise ConfigError(f"{name!r} cannot name a token. {NAME_RULE}")
        self._tokens_file()  # so that a folder that was never set up is named as such
        with self._locked():
            self._admit(name, path := out or self.places.bundle(name))
        return path

    def remove_token(self, name: str) -> None:
        self._tokens_file()
        with self._locked():
            if name not in (tokens := dict(self.tokens())):
                raise ConfigError(f"there is no token named {name!r}. There are: {', '.join(tokens) or 'none'}.")
            del tokens[name]
            _rewrite(self._tokens_file(), encode_tokens(tokens))
            self.places.bundle(name).unlink(missing_ok=True)

    def renew(self, hosts: Sequence[str], days: int) -> x509.Certificate:
        """With the same CA, so that every bundle stays good. `hosts` are added to those that it names."""
        if self.config().tls.cert != self.places.cert:
            raise ConfigError(
                f"tls.cert in {self.places.config} is not the certificate that `arenad init` made. "
                "Renew it with its own CA, then reload the daemon."
            )
        with self._locked():
            self._make(self.places.key, lambda: encode_key(new_key()), secret=True)
            certificate = self._certify([*hosts, *self.hosts()], days)
            _rewrite(self.places.cert, encode_chain(certificate))
        return certificate

    def config(self) -> Config:
        if not self.places.config.exists():
            raise ConfigError(
                f"there is no {self.places.config}. Run `arenad init`, or name the folder with --dir or --instance."
            )
        return load_config(self.places.config)

    def tokens(self) -> Digests:
        return read_tokens(self._tokens_file())

    def hosts(self) -> list[str]:
        """Those that the daemon's certificate names."""
        cert = self.config().tls.cert
        return hosts_of(read_chain("tls.cert", cert)[0]) if cert else []

    def _tokens_file(self) -> Path:
        if (path := self.config().auth.tokens) is None:
            raise ConfigError(
                f"{self.places.config} has no named tokens. Set auth.tokens to {self.places.tokens.name}, "
                "and run `arenad init`."
            )
        return path

    def _admit(self, name: str, path: Path, *, reuse: bool = False) -> None:
        tokens = self.tokens()
        if name.lower() in map(str.lower, tokens):  # Windows would take their bundles for one file.
            raise ConfigError(
                f"there is already a token named {name!r}. Choose another name, or remove that one first."
            )
        if path.exists() and not reuse:
            raise ConfigError(f"{path} is in the way. Remove it, or name another file with --out.")
        self._make(path, lambda: self._new_bundle(name).encode(), secret=True)
        try:
            token = Bundle.read(path).token
        except ValueError as error:
            raise ConfigError(str(error)) from None
        _rewrite(self._tokens_file(), encode_tokens({**tokens, name: digest(token)}))

    def _new_bundle(self, name: str) -> Bundle:
        config, hosts = self.config(), self.hosts()
        host = config.listen.host
        if host in _EVERYWHERE:
            host = "127.0.0.1" if name == ADMIN and "127.0.0.1" in hosts else next(iter(hosts), "127.0.0.1")
        elif hosts and host not in hosts:
            host = hosts[0]
        address = str(Address(host, config.listen.port))
        if config.tls.cert is None:
            return Bundle(name, address, new_token())
        ca = encode_chain(*read_chain("the CA's certificate", self.places.ca)).decode()
        if not (self.places.ca_key.exists() or config.tls.client_ca):
            return Bundle(name, address, new_token(), ca)
        # Every bundle has a certificate, so that mutual TLS can be turned on without handing out new ones.
        cert = encode_chain(self._authority().certify_client(key := new_key(), name))
        return Bundle(name, address, new_token(), ca, cert.decode(), encode_key(key).decode())

    def _certify(self, hosts: Sequence[str], days: int) -> x509.Certificate:
        key = read_key("the daemon's key", self.places.key)
        return self._authority().certify_server(key, list(dict.fromkeys([*hosts, *_LOOPBACK])), days)

    def _authority(self) -> Authority:
        certificate = read_chain("the CA's certificate", self.places.ca)[0]
        key = read_key("the CA's key", self.places.ca_key)
        if certificate.public_key() != key.public_key():
            raise ConfigError(f"{self.places.ca_key} is not the key of {self.places.ca}. Restore the one that is.")
        return Authority(certificate, key)

    def _make(self, path: Path, content: Callable[[], bytes], *, secret: bool = False) -> None:
        if path.exists():
            return
        data = content()
        system.create_private(path, data)
        if not secret:
            path.chmod(0o644)
        self.made.append(path)

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        """Two commands that ran together would each drop the other's token."""
        places = self.places
        folder = places.folder
        refuse_foreign(
            folder, places.config, places.ca, places.ca_key, places.tokens, *map(places.bundle, (ADMIN, CLIENT))
        )
        with contextlib.suppress(FileExistsError):
            system.create_private(folder / ".lock", b"")
        deadline = time.monotonic() + _LOCK_TIMEOUT
        with (folder / ".lock").open("r+b") as lock:
            while not try_lock(lock):
                if time.monotonic() > deadline:
                    raise Unavailable(f"another arenad command is changing {folder}. Try again when it is done.")
                time.sleep(0.02)
            yield


def refuse_foreign(*paths: Path) -> None:
    """Whoever planted one of these could let themselves in."""
    for path in paths:
        if path.exists() and system.is_foreign(path):
            raise Unavailable(
                f"{path} belongs to another account, which could change it. "
                "Run this as that account, or check its contents and take it over."
            )


def _write_config(places: Places, wanted: InitOptions) -> bytes:
    return _CONFIG.format(
        places=places,
        listen=json.dumps(str(wanted.listen)) if ":" in wanted.listen.host else wanted.listen,
        devices=json.dumps(list(wanted.devices)) if wanted.devices else "all",
        client_ca=places.ca.name if wanted.mutual else "null",
        metrics=Address("127.0.0.1", wanted.metrics_port),
    ).encode()


def _rewrite(path: Path, content: bytes) -> None:
    """In place, so that the file keeps the owner and the permissions that let the service read it."""
    with path.open("r+b") as file:
        file.write(content)
        file.truncate()
