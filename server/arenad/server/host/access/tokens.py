"""The file of named tokens. It holds their digests, so reading it gives nobody a way in.

No message here quotes a value, nor a name that might be a token in the wrong place.
"""

import re
import secrets
from collections.abc import Mapping
from pathlib import Path

import yaml

from arenad.server.frontends.grpc.gate import digest
from arenad.server.host.config.file import ConfigError, read_text
from arenad.v1.conventions import is_valid_token

Digests = Mapping[str, bytes]  # by the holder's name

NAME_RULE = "Use up to 32 letters, digits and . _ @ -, starting with a letter or a digit."
_SHORTEST = 16
_HEADER = """\
# Who may use the daemon. `arenad token add` and `arenad token remove` rewrite this file; reload the daemon after.
# A value is a token's SHA-256, or the token itself.
"""


def new_token() -> str:
    return f"arenad_{secrets.token_hex(32)}"


def is_valid_name(name: str) -> bool:
    return bool(re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._@-]{0,31}", name))


def encode_tokens(digests: Digests) -> bytes:
    tokens = {name: f"sha256:{value.hex()}" for name, value in digests.items()}
    return (_HEADER + yaml.safe_dump({"version": 1, "tokens": tokens}, sort_keys=False)).encode()


def read_tokens(path: Path) -> Digests:
    """Raises `ConfigError`."""
    try:
        root = yaml.compose(read_text(path, "tokens file"), yaml.SafeLoader)
    except (yaml.YAMLError, RecursionError) as error:
        line = getattr(getattr(error, "problem_mark", None), "line", 0) + 1
        raise ConfigError(
            f"{path}:{line}: this is not valid YAML. Indent with spaces, and put quotes round a token with punctuation."
        ) from None

    def wrong(node: yaml.Node | None, text: str) -> ConfigError:
        return ConfigError(f"{path}:{node.start_mark.line + 1 if node else 1}: {text}")

    layout = "a tokens file has `version: 1`, then `tokens:`, then an indented `NAME: TOKEN` line for each holder."
    sections: dict[str, yaml.Node] = {}
    for key, value in root.value if isinstance(root, yaml.MappingNode) else ():
        if key.value not in ("version", "tokens") or key.value in sections:
            raise wrong(key, layout)
        sections[key.value] = value
    if (version := sections.get("version")) and version.value != "1":
        raise wrong(version, "this release reads version 1 of the tokens file. Upgrade arenad.")
    if (listed := sections.get("tokens")) is None or (listed.value and not isinstance(listed, yaml.MappingNode)):
        raise wrong(listed, layout)

    digests: dict[str, bytes] = {}
    for key, value in listed.value:
        if not (isinstance(key.value, str) and is_valid_name(key.value)):
            raise wrong(key, f"this cannot name a token. {NAME_RULE}")
        try:
            found = _read_digest(value.value)
        except ValueError as error:
            raise wrong(key, str(error)) from None
        if key.value in digests or found in digests.values():
            raise wrong(key, "an earlier line has the same name, or the same token. Each holder needs its own.")
        digests[key.value] = found
    return digests


def _read_digest(written: object) -> bytes:
    text = written.strip() if isinstance(written, str) else ""
    if text.lower().startswith("sha256"):
        if not (found := re.fullmatch(r"sha256:([0-9a-f]{64})", text.lower())):
            raise ValueError("a digest is `sha256:` and 64 hexadecimal digits, with no space.")
        return bytes.fromhex(found[1])
    if len(text) < _SHORTEST or not is_valid_token(text) or " " in text:
        raise ValueError(f"a token is {_SHORTEST} or more printable ASCII characters, with no space.")
    return digest(text)
