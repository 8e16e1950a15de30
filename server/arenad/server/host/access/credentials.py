"""Reads the secrets that a config names. Only the supervisor does, so a restarted daemon gets what was last good."""

import os

from arenad.server.frontends.grpc.gate import Access, digest
from arenad.server.host.access.certificates import read_certificates
from arenad.server.host.access.tokens import read_tokens
from arenad.server.host.config.file import ConfigError
from arenad.server.host.config.settings import Config
from arenad.server.host.processes.state import find_token

DEFAULT_HOLDER = "default"


def read_access(config: Config) -> Access:
    """Raises `ConfigError`, `Unavailable`, or `OSError` if the state folder is of no use."""
    certificates = read_certificates(config.tls)
    tokens = dict(read_tokens(config.auth.tokens)) if config.auth.tokens else {}
    if config.auth.tokens is None or os.environ.get("ARENAD_TOKEN", "").strip():
        if DEFAULT_HOLDER in tokens:
            raise ConfigError(
                f"ARENAD_TOKEN's holder is {DEFAULT_HOLDER!r}, and {config.auth.tokens} has that name too. "
                "Rename it there, or unset the variable."
            )
        tokens[DEFAULT_HOLDER] = digest(find_token())
    return Access(tokens, certificates)
