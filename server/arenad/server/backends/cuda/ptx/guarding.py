"""Rewrites a module so that its kernels exit soon after the host sets a flag.

`choices` says which kernels, and `polling` has the code. This puts a poll on every cycle, and limits registers.

A screened kernel calls private copies of its functions. The originals stay for the other kernels, whose threads may
have to leave in another way, or not at all. And the assembler holds a function to its kernel's register limit only
if the function is neither exported nor called through a pointer; otherwise it refuses the whole module.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

from arenad.server.backends.cuda.ptx import polling
from arenad.server.backends.cuda.ptx.choices import GuardChoices, judge
from arenad.server.backends.cuda.ptx.graphs import reach, reverse
from arenad.server.backends.cuda.ptx.polling import CONTROL, TANK, Polls, control_block
from arenad.server.backends.cuda.ptx.reading import Function, Program

__all__ = ["CONTROL", "Guarded", "control_block", "guard"]

_GRANULE = 8  # registers are given to a thread in eights
_FREE_REGISTERS = 32  # so many never limit how many threads are resident
_ANY_BLOCK_REGISTERS = 64  # so many fit a block of any size
_MOST_REGISTERS = 255


@dataclass(frozen=True)
class Guarded:
    """A kernel that is neither screened nor unguarded has no loop or recursion, and ends by itself."""

    text: str  # empty if no kernel is screened; only screened kernels may be launched from it
    screened: frozenset[str]
    unguarded: Mapping[str, str]  # the reason, as a lower-case clause


class _Edit(NamedTuple):
    start: int
    end: int
    text: str


def guard(program: Program, registers: Mapping[str, int]) -> Guarded:
    """`registers` says how many each untouched kernel uses, where that is known."""
    choices = judge(program, registers)
    if not choices.screened:
        return Guarded("", frozenset(), choices.unguarded)
    edits = [_insert(program.header_end, polling.DECLARATION)]
    for number, polls in enumerate(sorted(set(choices.screened.values()))):
        edits += _Family(program, choices, polls, number).edits()
    doubles = reach([name for name in program.functions if _has_double_mma(program, name)], reverse(choices.calls))
    for name in choices.screened:
        roomy = name in doubles or (program.debug and choices.calls[name])
        least = _ANY_BLOCK_REGISTERS if roomy else _FREE_REGISTERS
        edits += _cap_registers(program.functions[name], registers.get(name), least)
    text = _apply(program.text, edits, 0, len(program.text))
    return Guarded(text, frozenset(choices.screened), choices.unguarded)


class _Family:
    """The screened kernels that poll in one way, and their copies of the functions that they reach."""

    def __init__(self, program: Program, choices: GuardChoices, polls: Polls, number: int) -> None:
        self._program, self._verdicts, self._polls = program, choices, polls
        self._kernels = [name for name, its in choices.screened.items() if its == polls]
        reached = sorted(reach(self._kernels, choices.calls) - program.entries.keys())
        self._copies = {name: f"$arenad_{number}_{serial}" for serial, name in enumerate(reached)}
        self._prices = {name: _price(program.functions[name]) for name in reached}

    def edits(self) -> Iterator[_Edit]:
        program, choices, poll = self._program, self._verdicts, self._polls.at_entry()
        for name in self._kernels:
            yield from self._add_polls(name, polling.BLOCK_ENTRY if name in choices.with_barriers else poll)
        for name, copy in self._copies.items():
            function = program.functions[name]
            head = f".func {function.result} {copy}({function.parameters})"
            if any(setting.name == "noreturn" for setting in function.settings):
                head += " .noreturn"
            edits = self._add_polls(name, poll if name in choices.recursive else "")
            yield _insert(program.header_end, f"{head};\n")
            yield _insert(function.end, f"{head}\n{_apply(program.text, edits, function.start, function.end)}\n")

    def _add_polls(self, name: str, at_entry: str) -> Iterator[_Edit]:
        body = self._program.functions[name].body
        yield _insert(body.start, at_entry + (polling.FUEL if body.loops else ""))
        for call in body.calls:
            callee = self._program.resolve(call.callee)
            if callee:
                yield _Edit(call.at, call.at + len(call.callee), self._copies[callee])
            if body.loops:
                yield _insert(call.end, polling.burn(self._prices[callee] if callee else TANK))
        spent = [0, *accumulate(map(polling.cost, body.instructions))]
        amounts: dict[int, int] = {}
        for loop in body.loops:
            amounts[loop.through] = max(amounts.get(loop.through, 0), spent[loop.last + 1] - spent[loop.first])
        for index, amount in amounts.items():
            yield _insert(body.instructions[index].start, self._polls.in_loop(amount, serial=index))


def _price(function: Function) -> int:
    """The fuel that a call burns. A callee has a tank of its own, and may return many times without emptying it."""
    body = function.body
    return TANK if body.calls else sum(map(polling.cost, body.instructions)) + (TANK // 8 if body.loops else 0)


def _has_double_mma(program: Program, name: str) -> bool:
    """The ISA asks for a limit of at least 64 registers to assemble these, however few are then used."""
    instructions = program.functions[name].body.instructions
    return any(each.opcode.startswith("mma.") and ".f64" in each.opcode for each in instructions)


def _cap_registers(kernel: Function, used: int | None, least: int) -> Iterator[_Edit]:
    """Keeps to the plain kernel's granule: then the same blocks launch, and as many of them are resident at once."""
    settings = {setting.name for setting in kernel.settings}
    if used is not None:
        cap = min(max(least, -(-used // _GRANULE) * _GRANULE), _MOST_REGISTERS)
    elif settings & {"maxntid", "reqntid"} and "maxnreg" not in settings:
        return  # the assembler fits the largest block that may be launched
    else:
        cap = _ANY_BLOCK_REGISTERS
    yield from (_Edit(setting.start, setting.end, " ") for setting in kernel.settings if setting.name == "maxnreg")
    yield _insert(kernel.start, f".maxnreg {cap}\n")


def _insert(offset: int, code: str) -> _Edit:
    return _Edit(offset, offset, "\n" + code)


def _apply(text: str, edits: Iterable[_Edit], start: int, end: int) -> str:
    """That part of the text, edited. Edits at one offset keep their order."""
    pieces: list[str] = []
    done = start
    for edit in sorted(edits, key=lambda edit: edit.start):
        pieces += (text[done : edit.start], edit.text)
        done = edit.end
    return "".join([*pieces, text[done:end]])
