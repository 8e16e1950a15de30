"""What a source says of its types."""

import re
from collections import defaultdict
from dataclasses import replace

from arenad.server.core.kernels import Signature, Source
from arenad.shared.options import ANY_NUMBERS

_COMMENT = re.compile(r'//[^\n]*|/\*.*?\*/|("(?:\\.|[^"\\\n])*")', re.DOTALL)
_ALIASES = (
    re.compile(r"^[ \t]*#[ \t]*define[ \t]+(?P<name>\w+)(?P<text>(?:[ \t].*)?)$", re.MULTILINE),
    re.compile(r"\btypedef\s(?P<text>[^;{}]{1,200}?)\b(?P<name>\w+)\s*;"),
    re.compile(r"\busing\s+(?P<name>\w+)\s*=(?P<text>[^;]{1,200});"),
)
_QUALIFIERS = {"const", "volatile", "__restrict__", "__restrict", "__grid_constant__"}


class Aliases:
    """What the names of types stand for. There is no preprocessor here, so only what is said once is trusted."""

    def __init__(self, source: Source) -> None:
        text = "\n".join([source.text, *source.headers.values()]).replace("\r\n", "\n")
        self.text = _COMMENT.sub(lambda found: found[1] or " ", text)
        """The source and its headers, with no comments."""
        self._meanings: defaultdict[str, set[str]] = defaultdict(set)
        for name, value in source.defines.items():
            self._meanings[name].add(value.strip())
        for option in source.options:  # A macro from here is left unknown.
            for name in re.findall(r"(?:^|\s(?=-D))(?:-D|--define-macro)?[= ]?(\w+)", option):
                self._meanings[name].add("?")
        for pattern in _ALIASES:
            for found in pattern.finditer(self.text):
                self._meanings[found["name"]].add(found["text"].strip())
        for name in re.findall(r"\b(?:typename|class)\s+(\w+)", self.text):
            self._meanings[name].add("?")

    def expand(self, text: str, depth: int = 0) -> list[str]:
        """Its words without qualifiers, with "?" for what is unknown."""
        words = []
        for word in re.findall(r"\w+|\S", text)[:20]:
            if meanings := self._meanings.get(word):
                words += self.expand(next(iter(meanings)), depth + 1) if len(meanings) == 1 and depth < 4 else ["?"]
            elif word not in _QUALIFIERS:
                words.append(word)
        return words


def relax(signature: Signature, source: Source) -> Signature:
    """A source can ask that its pointers take any numbers of their width."""
    if ANY_NUMBERS not in source.defines:
        return signature
    return replace(signature, parameters=tuple(replace(parameter, any_kind=True) for parameter in signature.parameters))
