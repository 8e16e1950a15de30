"""Puts a source and its headers in a worker's folder, and says where the compiler is to look for them."""

import re
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath

from arenad.server.core.checks import header_path
from arenad.server.core.kernels import Source
from arenad.shared.options import FOLDER_FLAGS, Option, parse_options

SOURCE_FOLDER = "_sent_"
"""It holds the source and its headers. A relative include folder among the options starts here."""
_ANGLED_FOLDER = "_angled_"
_FALLBACK_FOLDER = "_fallback_"
_INCLUDE = re.compile(r'#[ \t]*include[ \t]*(?:"([^"\n]+)"|<([^>\n]+)>)')
# How the paths of headers start in a compiler's log. `_local_` is the client's, for the files that it gathers.
_OWN_PATH = re.compile(rf"(?:\.[/\\])?(?:_[a-z]+_[/\\]\.\.[/\\])?{SOURCE_FOLDER}[/\\](?:_local_[/\\])?")


@dataclass(frozen=True)
class Layout:
    macros: str
    """The defines, as text, since drivers disagree on how to quote a -D option."""
    body: str
    """The files of -include, which only some compilers know, and then the source."""
    folders: tuple[tuple[str, str], ...]
    """Each with its flag, in the order of search. `#include "..."` looks in SOURCE_FOLDER before them."""
    options: tuple[Option, ...]
    """The rest."""

    @property
    def words(self) -> list[str]:
        return [word for option in self.options for word in option.words]


def lay_out(source: Source, name: str) -> Layout:
    """`name` is the source's in messages."""
    Path(SOURCE_FOLDER).mkdir()
    includes = [found for text in (source.text, *source.headers.values()) for found in _INCLUDE.findall(text)]
    only_angled = {angled for _, angled in includes} - {quoted for quoted, _ in includes}
    for header, text in source.headers.items():
        path = header_path(header)
        _write(Path(SOURCE_FOLDER, path), _cleaned(text))
        # A header called time.h must not hide <time.h>, unless that is the only way in which the source asks for it.
        alias = Path(_ANGLED_FOLDER if str(path) in only_angled else _FALLBACK_FOLDER, path)
        _write(alias, f'#include "{"../" * len(path.parts)}{SOURCE_FOLDER}/{path}"\n')

    options = list(parse_options(source.options))
    folders = [("-I", _ANGLED_FOLDER)]
    folders += [(option.flag, _place(option.value)) for option in options if option.flag in FOLDER_FLAGS]
    folders += [("-idirafter", _FALLBACK_FOLDER)]
    forced = "".join(f'#include "{option.value}"\n' for option in options if option.flag == "-include")
    return Layout(
        "".join(f"#define {macro} {value}\n" for macro, value in source.defines.items()),
        f'{forced}#line 1 "{name}"\n{_cleaned(source.text)}\n',
        tuple(sorted((pair for pair in folders if _may_exist(pair[1])), key=lambda pair: FOLDER_FLAGS.index(pair[0]))),
        tuple(option for option in options if option.flag not in (*FOLDER_FLAGS, "-include")),
    )


def hidden_name(name: str) -> str:
    """Where the source is compiled from: beside its headers, under a name that none of them has."""
    return f"{SOURCE_FOLDER}/_source_{Path(name).suffix}"


def as_sent(log: str) -> str:
    """With headers under the names that the client knows."""
    return _OWN_PATH.sub("", log)


def _place(folder: str) -> str:
    return folder if PureWindowsPath(folder).anchor else f"{SOURCE_FOLDER}/{folder}"


def _may_exist(folder: str) -> bool:
    return folder not in (_ANGLED_FOLDER, _FALLBACK_FOLDER) or Path(folder).exists()


def _write(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text.encode())


def _cleaned(text: str) -> str:
    return text.removeprefix("\ufeff").replace("\r\n", "\n")
