"""Poison in the slack on both sides of a buffer: a read of it spoils the answer, and a write to it is found."""

import struct
from collections.abc import Iterator, Sequence
from typing import Generic, Protocol, TypeVar

from arenad.server.core.errors import KernelFault
from arenad.server.core.kernels import BufferArgument, Launch, NumberKind, NumberType

# On each side of a buffer in a device's own memory, where it is read back after every run. It keeps CUDA's alignment.
DEVICE_SLACK_BYTES = 512

_FLOAT16 = NumberType(NumberKind.FLOAT, 2)
_BFLOAT16 = NumberType(NumberKind.OPAQUE, 2)
_FLOAT32 = NumberType(NumberKind.FLOAT, 4)

# A buffer's place among the buffers of a launch, and the type of its elements where that is known.
Role = tuple[int, NumberType | None]


class Slack:
    """The `before` bytes that precede a buffer of `size` bytes, and the `after` that follow it."""

    def __init__(self, before: int, size: int, after: int) -> None:
        # As offsets from the data's start, which is aligned. An overrun is looked for past the end first.
        self.sides = [side for side in (range(size, size + after), range(-before, 0)) if side]
        self.role: Role | None = None  # that it was last poisoned for
        self.poison: list[bytes] = []  # of each side


class Padded(Protocol):
    @property
    def size(self) -> int: ...

    @property
    def slack(self) -> Slack: ...

    def write(self, offset: int, data: bytes | memoryview) -> None:
        """The offset may lie in the slack."""

    def read_slack(self) -> Sequence[bytes]:
        """What each side holds now."""


B = TypeVar("B", bound=Padded)


class PaddedArguments(Generic[B]):
    """The buffers of one launch, each with its index among the arguments. Call `poison`, run, then call `check`."""

    def __init__(self, buffers: Sequence[tuple[int, B]] = (), launch: Launch | None = None) -> None:
        arguments = launch.arguments if launch else ()
        self._roles: dict[B, tuple[int, Role]] = {}
        for index, buffer in buffers:
            argument = arguments[index] if index < len(arguments) else None
            element = argument.type if isinstance(argument, BufferArgument) else None
            self._roles.setdefault(buffer, (index, (len(self._roles), element)))

    def __iter__(self) -> Iterator[tuple[int, B]]:
        return ((index, buffer) for buffer, (index, _) in self._roles.items())

    def poison(self) -> None:
        """Costs nothing for a buffer that has the same role as in its last launch."""
        for buffer, (_, role) in self._roles.items():
            if (slack := buffer.slack).role != role:
                slack.role, slack.poison = None, [_poison(side, *role) for side in slack.sides]
                for side, poison in zip(slack.sides, slack.poison, strict=True):
                    buffer.write(side.start, poison)
                slack.role = role

    def check(self) -> None:
        """Raises `KernelFault` for the first byte of poison that has changed."""
        for buffer, (index, _) in self._roles.items():
            slack = buffer.slack
            if (sides := buffer.read_slack()) != slack.poison:
                for side, poison, found in zip(slack.sides, slack.poison, sides, strict=True):
                    for offset, kept, byte in zip(side, poison, found, strict=True):
                        if kept != byte:
                            raise KernelFault(f"wrote {out_of_bounds(index, buffer.size, offset)}.")


def out_of_bounds(index: int, size: int, offset: int) -> str:
    side = "before the start" if offset < 0 else "past the end"
    return f"out of bounds, {side} of argument {index}: at byte offset {offset} of a buffer of {size} bytes"


def _poison(side: range, place: int, element: NumberType | None) -> bytes:
    """Reads as NaN in float16, bfloat16, float32 and float64, and as a large positive integer of 16 bits or more.

    It differs by place, or a copy that overran two buffers alike would go unseen.

    A processor leaves a quiet NaN as it is when it adds to it, so only a signalling one shows `out[n] += x`. No bits
    signal in every format, and a float64's NaN is a quiet one in float32. So where a buffer is known to hold one of the
    narrower floats, its poison signals in that format, at the price of being a NaN in fewer of the others.
    """
    word = (0x7C81 if element == _FLOAT16 else 0x7F81) + place % 63
    last = word if element in (_FLOAT16, _BFLOAT16, _FLOAT32) else 0x7FF0 + place % 8
    eight = struct.pack("<4H", word, word, word, last)
    # Where the data ends within eight bytes, or within two, no number of that width is all slack. What is left of them
    # serves the narrower numbers better without `last`, and with a first byte that differs by place.
    rest = -side.start % 8
    head = eight[: rest % 2] + eight[: rest - rest % 2]
    return (head + eight * (len(side) // 8 + 1))[: len(side)]
