"""Compiler options, as people write them."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

ANY_NUMBERS = "ARENAD_ANY_NUMBERS"
"""With this among its defines, a kernel's `float *` takes an int32 array, and its `int *` a float32 one."""
FOLDER_FLAGS = ("-iquote", "-I", "-isystem", "-idirafter")
"""In the order in which a compiler searches their folders."""
FILE_FLAGS = ("-include", "-imacros")
_SYNONYMS = {
    "--include-path": "-I",
    "--include-directory": "-I",
    "--pre-include": "-include",
    "--include": "-include",
    "--define-macro": "-D",
    "--undefine-macro": "-U",
}
_WITH_VALUE = re.compile(
    rf"(?:({'|'.join(_SYNONYMS)})(?:=|\s+|$)|({'|'.join((*FOLDER_FLAGS, *FILE_FLAGS))}|-[DUL])\s*)(.*)", re.DOTALL
)
# Where one word holds several options. A macro's value or a folder's name may have " -" in it, but hardly these.
_NEXT_AFTER_VALUE = re.compile(r"""(?:"[^"]*"|'[^']*')|(\s+)(?=-[DUI]|-cl-|-include|-isystem|-iquote|-w\b|-Werror)""")
_NEXT = re.compile(r"""(?:"[^"]*"|'[^']*')|(\s+)(?=-)""")
_PIECE = re.compile(r"""(\s+)|\\(["' ])|"((?:\\"|[^"])*)"|'([^']*)'|(.)""", re.DOTALL)


@dataclass(frozen=True)
class Option:
    flag: str
    """One of the flags above, -D, -U or -L. Empty for any other option."""
    value: str
    words: tuple[str, ...]
    """As it was written."""


def split_options(line: str) -> list[str]:
    """As a shell would, except that a backslash stays where it may be part of a Windows path. Raises `ValueError`."""
    words: list[str] = []
    begun = False
    for gap, escaped, double, single, plain in _PIECE.findall(line):
        if plain in ("'", '"'):
            raise ValueError(f"a {plain} is never closed")
        if not gap:
            words.append((words.pop() if begun else "") + escaped + double.replace('\\"', '"') + single + plain)
        begun = not gap
    return words


def parse_options(words: Iterable[str]) -> Iterator[Option]:
    """`-Idir`, `-I dir` in one word or two, and `-I"dir"` are all the same. One word may hold several options."""
    rest = (option for word in words for option in _separate(word.strip()))
    for word in rest:
        if not (match := _WITH_VALUE.fullmatch(word)):
            yield Option("", word, (word,))
            continue
        flag, apart = _SYNONYMS.get(match[1], match[2]), () if match[3] else (next(rest, ""),)
        value = match[3] or "".join(apart).strip()
        if flag not in ("-D", "-U"):
            value = re.sub(r"""^(["'])(.*)\1$""", r"\2", value.removeprefix("="))
        yield Option(flag, value, (word, *apart))


def _separate(word: str) -> Iterator[str]:
    while word:
        if re.match(r"-X|--[a-z]+-options", word):  # What follows is another tool's.
            yield word
            return
        gaps = (_NEXT_AFTER_VALUE if _WITH_VALUE.match(word) else _NEXT).finditer(word)
        start, end = next((gap.span() for gap in gaps if gap[1]), (len(word), len(word)))
        yield word[:start]
        word = word[end:]
