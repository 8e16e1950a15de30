"""Reads the files that people write, such as configs and problems. `mistake` is the error to raise."""

import re
from collections.abc import Callable
from pathlib import Path

import yaml

from arenad.shared.text import NotText, decode_document

_NO_TAGS = "YAML drops a `!` and the word that it starts. In a condition, write `not`; put quotes round other text."
_STANDARD_TAGS = ("str", "int", "float", "bool", "null", "seq", "map")
# For a line that is not valid YAML.
_HINTS = {
    r"^[^#]*\t": "Use spaces, not tabs.",
    r"^[^#\"']*(^|[\s,[{])!(?!=)": _NO_TAGS,
    r"^```": "Remove the ``` lines.",
    r": +\[[\da-fA-F:]+\]:\d": 'Put quotes round an IPv6 address: "[::1]:7451".',
    r'^[^#]*"[^"]*\\': "In double quotes a backslash starts an escape. Use single quotes, or forward slashes.",
    r"^[^#]*(\w\[|\] *[^],}\s#])": "Put quotes round a value that has '[' in it.",
}


def read_text(
    path: Path,
    what: str,
    mistake: type[Exception],
    most: int = 1 << 20,
    decode: Callable[[bytes], str] = decode_document,
) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(most + 1)
    except OSError as error:
        raise mistake(f"{path}: cannot read the {what}: {error.strerror}.") from None
    if len(data) > most:
        raise mistake(f"{path}: this is too large to be a {what}.")
    try:
        return decode(data)
    except NotText as error:
        raise mistake(f"{path}:{error.line}: {error}") from None


def parse_yaml(path: Path, text: str, what: str, mistake: type[Exception]) -> yaml.Node | None:
    try:
        if line := _first_tag(text):
            raise mistake(f"{path}:{line}: {_NO_TAGS}")
        node: yaml.Node | None = yaml.compose(text, yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        written = "".join(text.split("\n")[line - 1 : line])
        hint = next((f" {hint}" for pattern, hint in _HINTS.items() if re.search(pattern, written)), "")
        problem = " ".join(filter(None, (error.context, error.problem)))
        raise mistake(f"{path}:{line}: this is not valid YAML: {problem}.{hint}") from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise mistake(f"{path}:{line}: the file has a control character. Remove it.") from None
    except RecursionError:
        raise mistake(f"{path}: this is nested too deeply to be a {what}.") from None
    return node


def _first_tag(text: str) -> int | None:
    """Its line. A tag such as `!!str` says what the text already does, so it loses nothing."""
    for token in yaml.scan(text, yaml.SafeLoader) if "!" in text else ():
        if isinstance(token, yaml.TagToken) and not (token.value[0] == "!!" and token.value[1] in _STANDARD_TAGS):
            return int(token.start_mark.line) + 1
    return None


def is_null(node: yaml.Node) -> bool:
    return bool(node.tag == "tag:yaml.org,2002:null")
