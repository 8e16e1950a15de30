"""Reads a fleet file. docs/fleet.md describes it.

A secret may be pasted anywhere in one, so no error quotes a value, or a key that could be one.
"""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from arenad.client import ArenadError
from arenad.shared.address import Address
from arenad.shared.bundle import Bundle
from arenad.shared.documents import read_text
from arenad.tuning.errors import ProblemError
from arenad.tuning.fleet.members import Member
from arenad.tuning.problems.fields import Field, suggest
from arenad.v1.conventions import is_valid_token

_WHAT = "fleet file"
_VERSION = "1"
_TOKENS = ("token", "token_file", "token_env")
_SHARED = ("bundle", *_TOKENS, "ca", "cert", "key", "devices")

Entries = Mapping[str, Field]


def load_fleet(file: str | os.PathLike[str]) -> list[Member]:
    """Reads a fleet file, and checks the files that it names. Raises `ProblemError`."""
    try:
        top = Field.read(Path(file), _WHAT)
    except ProblemError as error:  # YAML takes a token that starts with * or ! for a name, and quotes it.
        said = re.sub(
            r"(alias|anchor|handle) '.*'", r"\1. Put quotes round a value that starts with * & or !", str(error)
        )
        raise ProblemError(said) from None
    if top["version"] and _text(top["version"]) != _VERSION:
        raise top["version"].error(f"this release reads version {_VERSION} only. Upgrade arenad.")
    _entries(top, ("version", "defaults", "daemons"))
    defaults = _entries(top["defaults"], _SHARED)
    members: list[Member] = []
    lines: dict[str, int] = {}
    for item in top["daemons"].needed().items():
        own = {"address": item} if item.needed().is_plain else _entries(item, ("address", *_SHARED))
        member = _member(item, _inherited(defaults, own) | own)
        if (name := member.address.lower()) in lines:
            raise item.error(f"{member.address} is repeated; line {lines[name]} has it too. Keep one.")
        lines[name] = item.line
        members.append(member)
    if not members:
        raise top["daemons"].error("it lists no daemon. Give at least one.")
    return members


def _entries(field: Field, keys: Sequence[str]) -> dict[str, Field]:
    entries = field.entries()
    for name, entry in entries.items():
        if name in keys:
            if not entry and name not in ("defaults", "daemons", "version"):
                raise entry.error("this is empty. Remove it, or put quotes round a value that starts with # & or !.")
        elif re.fullmatch(r"[A-Za-z_ <-]{1,12}", name):
            raise entry.error(f"this key does not belong here. {suggest(name, keys)}")
        else:
            raise Field(field.file, entry.line, field.key, None).error(
                f"a key does not belong here, or has no space after its colon. Choose from: {', '.join(keys)}."
            )
    return entries


def _inherited(defaults: Entries, own: Entries) -> dict[str, Field]:
    """A daemon's own bundle has all its credentials, and its own token replaces one of any form."""
    replaced = _SHARED[:-1] if "bundle" in own else _TOKENS if own.keys() & _TOKENS else ()
    return {name: field for name, field in defaults.items() if name not in replaced}


def _member(item: Field, given: Entries) -> Member:
    if ("cert" in given) != ("key" in given):
        raise given.get("cert", given.get("key", item)).error("`cert` and `key` go together. Give both, or neither.")
    files = {name: _file(given[name]) for name in ("bundle", "ca", "cert", "key") if name in given}
    try:
        carried = Bundle.read(files["bundle"]).address if "bundle" in files else None
    except ValueError as error:
        raise given["bundle"].error(str(error)) from None
    if not (address := _address(given["address"]) if "address" in given else carried):
        raise item.error("give it an `address` or a `bundle`.")
    devices = given["devices"].items() if "devices" in given else []
    member = Member(
        address,
        token=_token(given),
        bundle=files.get("bundle"),
        ca=files.get("ca"),
        cert=files.get("cert"),
        key=files.get("key"),
        devices=tuple(name for field in devices for name in _text(field).replace(",", " ").split()),
    )
    try:
        member.portable()
    except ArenadError as error:
        raise item.error(re.sub(r"\b(ca|cert|key)=", r"`\1`", str(error))) from None
    return member


def _address(field: Field) -> str:
    try:
        return str(Address.parse(_text(field)))
    except ValueError:
        raise field.error('this is not an address. Write HOST:PORT, such as gpu1:7451 or "[::1]:7451".') from None


def _token(given: Entries) -> str | None:
    if not (names := [name for name in _TOKENS if name in given]):
        return None
    if len(names) > 1:
        raise given[names[1]].error(f"`{names[0]}` gives the token too. Keep one.")
    field = given[names[0]]
    if "token_file" in given:
        try:
            token = read_text(_file(field), "token file", ValueError).strip()
        except ValueError as error:
            raise field.error(str(error)) from None
    elif "token_env" in given:
        if not (token := os.environ.get(_text(field), "").strip()):
            raise field.error("no environment variable of this name is set. Set it, and write its name with no $ or %.")
    else:
        token = _text(field)
    if not is_valid_token(token):
        raise field.error("the token is not one line of printable ASCII.")
    return token


def _file(field: Field) -> Path:
    path = field.file.parent / os.path.expanduser(_text(field).replace("\\", "/"))  # noqa: PTH111 (never raises)
    try:
        path.open("rb").close()
    except OSError as error:
        raise field.error(
            f"cannot read the file that this names: {error.strerror}. Give a path, which may be relative to "
            f"{field.file.parent.absolute()}."
        ) from None
    return path


def _text(field: Field) -> str:
    field.needed()
    try:
        if (text := field.text()).isprintable():
            return text
    except ProblemError:
        pass
    raise field.error("this takes one line of plain text. In double quotes, write \\ as / or \\\\.")
