"""Numbers as C spells them. To C, 0x9E3779B1 is an `unsigned int` and 2654435761 is a `long`."""

import functools
import re
from typing import Any

_INTEGER = re.compile(r"([-+]?(?:0x[\da-f]+|0b[01]+|[1-9]\d{0,76}|0[0-7]*))(u?l{0,2}|l{1,2}u)", re.I | re.ASCII)
_FLOAT = re.compile(
    r"([-+]?(?:(?:\d+\.\d*|\.\d+)(?:e[-+]?\d+)?|\d+e[-+]?\d+|0x(?:[\da-f]+\.?[\da-f]*|\.[\da-f]+)p[-+]?\d{1,3}))([fhl]?)",
    re.I | re.ASCII,
)


class Literal:
    """A number that remembers its spelling. It computes, prints and goes into JSON as the plain number."""

    text: str
    is_word = False
    """Whether it stands for a word, such as `16u`, which is what journals and results then hold."""

    def __eq__(self, other: object) -> bool:
        return self.is_word and self.text == other if isinstance(other, str) else super().__eq__(other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return super().__hash__()


class _Integer(Literal, int):
    pass


class _Float(Literal, float):
    pass


def spelled(number: float, text: str) -> float:
    """Only a spelling that C shares is kept, so `1_000` and `0o17` reach it as 1000 and 15."""
    if text == repr(number) or not (_INTEGER.fullmatch(text) or _FLOAT.fullmatch(text)):
        return number
    return _literal(number, text)


@functools.lru_cache(1024)
def read_word(word: str) -> Any:
    """The number in a word such as `16u` or `0.5f`. Any other word is returned as it is."""
    if (match := _INTEGER.fullmatch(word)) and not word.lstrip("+-").isdigit():
        return _literal(int(match[1], 8 if re.match(r"[-+]?0\d", word) else 0), word, is_word=True)
    if (match := _FLOAT.fullmatch(word)) and re.search("[fhlp]", word, re.I):
        try:
            return _literal((float.fromhex if "x" in word.lower() else float)(match[1]), word, is_word=True)
        except OverflowError:
            pass
    return word


def plain(value: Any) -> Any:
    """NumPy lets only Python's own numbers take the type of the array that they meet."""
    if isinstance(value, tuple):
        return tuple(map(plain, value))
    if isinstance(value, _Integer | _Float) and not value.is_word:
        return int(value) if isinstance(value, int) else float(value)
    return value


def changes_type(value: object) -> bool:
    """Whether C gives it another type than it gives the same number in decimal."""
    return isinstance(value, _Integer) and abs(value).bit_length() in (32, 64) and not value.text.strip("+-").isdigit()


def _literal(number: float, text: str, is_word: bool = False) -> float:
    literal = _Integer(number) if isinstance(number, int) else _Float(number)
    literal.text, literal.is_word = text, is_word
    return literal
