"""Finds the PoCL kernels that are safe to run on PoCL's own stack. Runs in a worker.

The guard gives other code a stack of its own, and saves and restores PoCL's registers round every work-group, which a
work-group of a few nanoseconds feels. Code that never takes the stack's address, and calls nothing, can neither overrun
a frame nor run out of stack, so it needs none of that. Whatever is not understood here keeps the whole guard.
"""

import re
import subprocess
from dataclasses import dataclass
from enum import Enum
from pathlib import Path

_INSTRUCTION = re.compile(r"^ *([0-9a-f]+):\t([^<\n]*)")
_TARGET = re.compile(r"\s([0-9a-f]+) $")


class StackUse(Enum):
    """A file with this suffix beside a kernel's library tells the guard. See `shortcuts` in the guard's C source."""

    NONE = ".stackless"  # It leaves the stack pointer and its caller's registers alone.
    PUSHES = ".pushes"  # It only pushes registers, and pops them.


@dataclass(frozen=True)
class _Syntax:
    """Patterns in one processor's instructions, as objdump prints them."""

    unsafe: str  # uses the stack pointer, leaves the function, or could not be decoded
    kept: str  # a register that the caller expects to get back
    branch: str
    jump: str  # a branch that is always taken
    end: str  # of a path through the function


_SYNTAXES = {
    "elf64-x86-64": _Syntax(
        unsafe=r"%[re]?spl?\b|\b(l?call|enter|leave|iret|lret|ljmp|sys|int\b|xbegin)|\*|\(bad\)|\.byte|\bret.*\$"
        r"|\b(push(?!q? +%r(bx|bp|1[2-5]) *$)|pop(?!cnt|q? +%r(bx|bp|1[2-5]) *$))",
        kept=r"%([re]?bx|b[lh]|[re]?bpl?|r1[2-5][dwb]?)\b",
        branch=r"\b(j[a-z]+|loop[a-z]*)\b",
        jump=r"^jmpq?\b",
        end=r"\b(retq?|ud2)\b",
    ),
    # It has so many scratch registers that light kernels save none.
    "elf64-littleaarch64": _Syntax(
        unsafe=r"\b(w?sp|[xw](19|2[0-9]|30))\b|[\s{-][bhsdqvz]([89]|1[0-5])\b(?! $)"
        r"|^(bl|bl?r(a\w+)?|svc|ret[a-z]+|pac\w+|aut\w+)\b|^ret\s+x|^\.",
        kept=r"(?!)",
        branch=r"^(bc?|cbn?z|tbn?z)\b",
        jump=r"^b\s",
        end=r"^(ret|brk)\b",
    ),
}


def find_stack_use(library: Path, function: str, objdump: str = "objdump") -> StackUse | None:
    """None if the function may do anything with its stack."""
    command = [objdump, f"--disassemble={function}", "--disassemble-zeroes", "--no-show-raw-insn", str(library)]
    syntax, code = None, {}
    try:
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, errors="replace") as reader:
            for line in reader.stdout or ():
                if not syntax:
                    syntax = _SYNTAXES.get(line.rpartition(" ")[2].strip())
                elif instruction := _INSTRUCTION.match(line):
                    if re.search(syntax.unsafe, instruction[2]):
                        return None  # A long kernel gets here in its first few lines, so the rest is never decoded.
                    code[int(instruction[1], 16)] = instruction[2]
    except OSError:
        return None
    if reader.returncode or not syntax or not code or not _is_closed(code, syntax):
        return None
    return StackUse.PUSHES if re.search(syntax.kept, "\n".join(code.values())) else StackUse.NONE


def _is_closed(code: dict[int, str], syntax: _Syntax) -> bool:
    """Whether every path stays in the function, and pops what it pushed before it returns.

    Where a kernel has undefined behaviour, LLVM lets a path run on into whatever comes next.
    """
    following = dict(zip(code, [*list(code)[1:], None], strict=True))
    depths: dict[int, int] = {}
    paths: list[tuple[int | None, int]] = [(next(iter(code)), 0)]
    while paths:
        address, depth = paths.pop()
        if address is None or address not in code or depth < 0 or depths.get(address, depth) != depth:
            return False
        if address in depths:
            continue
        depths[address], text = depth, code[address]
        if re.search(syntax.end, text):
            if depth and "ret" in text:
                return False
            continue
        if re.search(syntax.branch, text):
            target = _TARGET.search(text)
            paths.append((int(target[1], 16) if target else None, depth))
        if not re.search(syntax.jump, text):
            paths.append((following[address], depth + text.startswith("push") - bool(re.match(r"popq? ", text))))
    return True
