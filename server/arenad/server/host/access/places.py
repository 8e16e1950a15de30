"""Where `arenad init` puts an instance's config, certificates and tokens."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import platformdirs

from arenad.server import system
from arenad.server.host.config.file import ConfigError

ADMIN = "admin"  # the token of whoever can read the folder
CLIENT = "client"  # the token that is handed out first


@dataclass(frozen=True)
class Places:
    """The daemon reads `config`, `cert`, `key`, `tokens` and, for mutual TLS, `ca`. It never needs the rest."""

    folder: Path

    @classmethod
    def of_machine(cls, instance: str | None = None) -> Self:
        """A system service's: /etc/arenad or %ProgramData%\\arenad, or a sub-folder for a named instance."""
        return cls(system.machine_config_root() / "arenad" / check_instance(instance))

    @classmethod
    def find(cls, instance: str | None = None, folder: Path | None = None) -> Self:
        """Under `folder` if one is given, else the machine's for an administrator, else this user's own."""
        if folder is None and system.is_administrator():
            return cls.of_machine(instance)
        root = folder or platformdirs.user_config_path("arenad", appauthor=False)
        return cls(root.expanduser().absolute() / check_instance(instance))

    @property
    def config(self) -> Path:
        return self.folder / "arenad.yaml"

    @property
    def ca(self) -> Path:
        return self.folder / "ca.pem"

    @property
    def ca_key(self) -> Path:
        return self.folder / "ca.key"

    @property
    def cert(self) -> Path:
        return self.folder / "server.pem"

    @property
    def key(self) -> Path:
        return self.folder / "server.key"

    @property
    def tokens(self) -> Path:
        return self.folder / "tokens.yaml"

    def bundle(self, name: str) -> Path:
        return self.folder / f"{name}.bundle"


def check_instance(name: str | None) -> str:
    """The name becomes part of a path, a service's name and an account's. Empty for the unnamed instance."""
    if name is not None and not re.fullmatch(r"[a-z0-9][a-z0-9_-]{0,23}", name):
        raise ConfigError(
            f"{name!r} cannot name an instance. Use up to 24 lower-case letters, digits, - and _, such as gpu0."
        )
    return name or ""
