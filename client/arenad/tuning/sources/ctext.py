"""As much of C's grammar as it takes to tell code from comments and strings, and to follow macros."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator

_COMMENT = r"(?P<comment>//(?:\\[ \t]*\n|[^\n])*|/\*.*?(?:\*/|\Z))"
_RAW = r'(?P<raw>R"(?P<fence>[^\s()\\]{0,16})\(.*?(?:\)(?P=fence)"|\Z))'
_QUOTED = r"""(?P<quoted>"(?:\\.|[^"\\\n])*+"|'(?:\\.|[^'\\\n])*+')"""
_NUMBER = r"\b\d[\w.]*(?:'\w+)+"  # whose digit separators are no quotes
_ASIDE = re.compile(f"{_COMMENT}|{_RAW}|{_NUMBER}|{_QUOTED}", re.DOTALL)
_DEFINE = re.compile(r"^[ \t]*#[ \t]*define[ \t]+(\w+)(.*)", re.MULTILINE)


def comments_and_strings(text: str) -> Iterator[re.Match[str]]:
    """The `lastgroup` of each is "comment", "raw" or "quoted"."""
    return (match for match in _ASIDE.finditer(text) if match.lastgroup)


def bare(text: str) -> str:
    """With no comments, and each directive on one line."""
    return re.sub(r"\\[ \t]*\n", "", _ASIDE.sub(lambda match: " " if match["comment"] else match[0], text))


def same_code(first: str, second: str) -> bool:
    """Whether only comments and the space between tokens differ."""

    def tokens(text: str) -> tuple[list[str], list[str]]:
        return [match[0] for match in comments_and_strings(text) if not match["comment"]], bare(text).split()

    return first == second or tokens(first) == tokens(second)


class Definitions:
    """Everything that each macro is defined as anywhere, whichever way the conditions go."""

    def __init__(self) -> None:
        self.bodies: dict[str, list[str]] = defaultdict(list)

    def read(self, code: str) -> None:
        """`code` is bare."""
        for name, body in _DEFINE.findall(code):
            self.bodies[name].append(body)

    def reach(self, texts: Iterable[str]) -> list[str]:
        """The texts, and the body of every macro that they may expand."""
        reached, seen = list(texts), set()
        for text in reached:  # It grows meanwhile.
            for name in re.findall(r"\w+", text):
                if name not in seen:
                    seen.add(name)
                    reached += self.bodies.get(name, ())
        return reached
