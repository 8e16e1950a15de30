"""What a PTX module holds: its kernels and their parameters, its variables, and its functions' code."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from arenad.server.backends.cuda.ptx.bodies import LINE_INFO, Body, read_body
from arenad.server.backends.cuda.ptx.declarations import HANDLES, Declared, declared, split
from arenad.server.backends.cuda.ptx.scanning import NAME, Scanner, Unreadable, names_in

__all__ = ["Directive", "Function", "Param", "Program", "Unreadable", "Variable", "read"]

_VERSION = re.compile(r"\.version\s++(\d{1,3})\.(\d{1,3})\b")
_TARGET = re.compile(r"\.target\s++(\w++(?:\s*+,\s*+\w++)*+)")
_ARCHITECTURE = re.compile(r"\b(?:sm|compute)_(\d{2,4})[a-z]?\b")
_ADDRESS_SIZE = re.compile(r"\.address_size\s++(32|64)\b")
_IGNORED = re.compile(
    rf"{LINE_INFO}|{_TARGET.pattern}|\.section\s++[\w.]++\s*+\{{[^}}]*+\}}|@@DWARF[^\n]*+|\.pragma\b[^;]*+;|;"
)
_ALIAS = re.compile(rf"\.alias\s++({NAME})\s*+,\s*+({NAME})\s*+;")
_LINKAGE = r"(?:\.(?:extern|visible|weak|common)\s*+)*+"
_FUNCTION = re.compile(
    rf"{_LINKAGE}\.(?P<kind>entry|func)\b\s*+(?:\.attribute\s*+\((?:[^()]|\([^()]*+\))*+\)\s*+)?"
    rf"(?P<result>\([^()]*+\))?\s*+(?P<name>{NAME})\s*+(?:\((?P<parameters>[^()]*+)\))?"
)
_SETTING = re.compile(r"\.(pragma)\b[^;]*+;|\.(\w++)[\w\s,]*+")
_OPENING = re.compile(r"[{;]")
_VARIABLES = re.compile(rf"({_LINKAGE}\.(global|const|shared|local|reg|tex)\b[^;]*+);")


@dataclass(frozen=True)
class Param:
    type: str  # "u32", "f32", "b8"...
    size: int  # in bytes, of the whole array
    array: bool
    pointer: bool  # it has .ptr, which many compilers leave out


@dataclass(frozen=True)
class Variable:
    name: str
    size: int
    constant: bool


@dataclass(frozen=True)
class Directive:
    """A directive between a function's parameters and its body, such as `.maxnreg 40`."""

    name: str
    start: int
    end: int


@dataclass(frozen=True)
class Function:
    result: str  # as declared, with its parentheses, or ""
    parameters: str  # as declared, without them
    settings: tuple[Directive, ...]
    start: int  # the offsets of its opening brace, and of what follows its closing one
    end: int
    body: Body
    mentions: frozenset[str]  # every name in it


@dataclass(frozen=True)
class Program:
    version: tuple[int, int]
    target: str  # "sm_90a"
    entries: Mapping[str, tuple[Param, ...]]
    variables: tuple[Variable, ...]  # those defined at module scope in global or constant memory
    externals: frozenset[str]  # functions declared here and defined elsewhere
    capability: int  # 90
    address_bits: int
    debug: bool
    text: str = field(repr=False)
    header_end: int = field(repr=False)  # the offset at which declarations may begin
    functions: Mapping[str, Function] = field(repr=False)  # kernels too
    aliases: Mapping[str, str] = field(repr=False)
    declarations: tuple[Declared, ...] = field(repr=False)  # at module scope, in any state space

    def resolve(self, callee: str) -> str | None:
        """The device function in this module that a call names, if there is one."""
        name = self.aliases.get(callee, callee)
        return name if name in self.functions and name not in self.entries else None


def read(text: str) -> Program:
    """Raises Unreadable. It does not prove the text valid: only an assembler can."""
    text = text.rstrip("\0")
    scanner = Scanner(text)
    try:
        return _read_module(scanner, text)
    except ValueError as error:
        raise scanner.error(str(error)) from None


def _read_module(scanner: Scanner, text: str) -> Program:
    version = scanner.expect(_VERSION, "the .version directive")
    targets = scanner.expect(_TARGET, "the .target directive")[1]
    target = _ARCHITECTURE.search(targets)
    if not target:
        raise scanner.error(".target names no architecture, such as sm_80")
    address_size = scanner.take(_ADDRESS_SIZE)
    header_end = scanner.position
    entries: dict[str, tuple[Param, ...]] = {}
    functions: dict[str, Function] = {}
    prototypes: set[str] = set()
    aliases: dict[str, str] = {}
    declarations: list[Declared] = []
    while scanner.more():
        if found := scanner.take(_FUNCTION):
            name, function = found["name"], _read_function(scanner, found)
            if function is None:
                prototypes.add(name)
            elif functions.setdefault(name, function) is not function:
                raise scanner.error(f"{name} is defined twice", found.start())
            elif found["kind"] == "entry":
                entries[name] = _parameters(function.parameters)
        elif found := scanner.take(_ALIAS):
            aliases[found[1]] = found[2]
        elif not scanner.take(_IGNORED):
            found = scanner.expect(_VARIABLES, "a function, a variable or a known directive")
            if found[2] != "reg":
                declarations += declared(found[1])
    return Program(
        version=(int(version[1]), int(version[2])),
        target=target[0],
        entries=entries,
        variables=tuple(Variable(d.name, d.size, "const" in d.qualifiers) for d in declarations if _has_storage(d)),
        externals=frozenset(prototypes - functions.keys() - aliases.keys()),
        capability=int(target[1]),
        address_bits=int(address_size[1]) if address_size else 32,
        debug="debug" in names_in(targets),
        text=text,
        header_end=header_end,
        functions=functions,
        aliases=aliases,
        declarations=tuple(declarations),
    )


def _read_function(scanner: Scanner, head: re.Match[str]) -> Function | None:
    """Reads what follows the parameters. A prototype gives None."""
    settings = []
    while found := scanner.take(_SETTING):
        settings.append(Directive(found[1] or found[2], *found.span()))
    opening = scanner.expect(_OPENING, "a function's body")
    if opening[0] == ";":
        return None
    body = read_body(scanner)
    result, parameters = head["result"] or "", head["parameters"] or ""
    mentions = names_in(scanner.code[head.start() : scanner.position])
    return Function(result, parameters, tuple(settings), opening.start(), scanner.position, body, mentions)


def _parameters(code: str) -> tuple[Param, ...]:
    return tuple(Param(d.type, d.size, d.array, "ptr" in d.qualifiers) for item in split(code) for d in declared(item))


def _has_storage(variable: Declared) -> bool:
    qualifiers = variable.qualifiers
    return bool(qualifiers & {"global", "const"}) and "extern" not in qualifiers and variable.type not in HANDLES
