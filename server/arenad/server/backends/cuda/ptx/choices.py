"""Decides which kernels need the guard, which of those can have it, and how their threads must leave."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

from arenad.server.backends.cuda.ptx.declarations import HANDLES
from arenad.server.backends.cuda.ptx.graphs import Graph, cycle_breakers, reach, reverse, spread
from arenad.server.backends.cuda.ptx.polling import CONTROL, OWN_PREFIXES, Polls
from arenad.server.backends.cuda.ptx.reading import Function, Program
from arenad.server.backends.cuda.ptx.safety import Leaving, leaving, objection

_HARMLESS_EXTERNALS = frozenset({"vprintf", "__assertfail"})
_SETTINGS = frozenset({"maxnreg", "maxntid", "reqntid", "minnctapersm", "maxnctapersm", "pragma", "noreturn"})
_DIRECTIVES = frozenset(
    {"reg", "param", "local", "shared", "const", "global", "pragma", "callprototype", "calltargets"}
)
_CLASH = f"it has a name that the guard needs for itself ({CONTROL}, or one that begins {' or '.join(OWN_PREFIXES)})"
_ESCAPES = "which cannot be restored after a trial run"
# A debug build's functions ignore their kernel's register limit, so they need room for a poll below a limit of 64.
_DEBUG_REGISTERS = 48


@dataclass(frozen=True)
class GuardChoices:
    screened: Mapping[str, Polls]
    unguarded: Mapping[str, str]
    recursive: frozenset[str]  # enough functions to break every recursion
    with_barriers: frozenset[str]
    calls: Graph  # between functions that the module defines


def judge(program: Program, registers: Mapping[str, int]) -> GuardChoices:
    functions = program.functions
    calls = {
        name: sorted({target for call in function.body.calls if (target := program.resolve(call.callee))})
        for name, function in functions.items()
    }
    callers = reverse(calls)
    recursive = cycle_breakers(calls)
    cyclic = recursive | {name for name, function in functions.items() if function.body.loops}
    ways = {name: {leaving(each) for each in function.body.instructions} for name, function in functions.items()}

    def users(way: Leaving) -> set[str]:
        return reach([name for name in functions if way in ways[name]], callers)

    # Code that cannot be seen may loop. Any other objection matters only to a kernel that is known to.
    hidden = spread({name: why for name in functions for why in _hidden_code(program, name)}, callers)
    state = _escaping_state(program)
    objections = spread(
        {name: why for name in functions if (why := _objection(functions[name], ways[name], state))}, callers
    )
    looping, everywhere = reach(cyclic, callers), _module_objection(program)
    whole_warp, copying = users(Leaving.WHOLE_WARP), users(Leaving.AFTER_COPIES)
    screened, unguarded = {}, {}
    for name in program.entries:
        if name not in looping and name not in hidden:
            continue
        if why := hidden.get(name) or everywhere or objections.get(name):
            unguarded[name] = why
        elif name in whole_warp and program.version < (6, 2):
            unguarded[name] = "it uses warp-wide instructions, and PTX before 6.2 cannot make a warp leave as one"
        elif program.debug and calls[name] and not 0 < registers.get(name, 0) <= _DEBUG_REGISTERS:
            unguarded[name] = "it is a debug build that calls functions, and may have no registers to spare"
        else:
            screened[name] = Polls(name in whole_warp, name in copying)
    return GuardChoices(screened, unguarded, frozenset(recursive), frozenset(users(Leaving.BLOCK_BARRIER)), calls)


def _hidden_code(program: Program, name: str) -> Iterator[str]:
    body = program.functions[name].body
    for target in sorted(body.lost):
        yield f"it jumps to {target[:60]}, which is not a label that the guard can find"
    for directive in sorted(body.directives - _DIRECTIVES):
        yield f"it uses the directive .{directive}, which the guard does not know"
    for call in body.calls:
        if call.callee in program.externals:
            if call.callee not in _HARMLESS_EXTERNALS:
                yield f"it calls {call.callee}, which is not safe to leave half way"
        elif not program.resolve(call.callee):
            yield "it calls a function through a pointer, which the guard cannot follow"


def _module_objection(program: Program) -> str | None:
    if program.address_bits != 64:
        return "it uses 32-bit addresses"
    if program.version < (3, 1) or program.capability < 30:
        return "its PTX is older than version 3.1 or sm_30, and has no timer"
    variables = (variable.name for variable in program.declarations)
    if _clashes([*program.functions, *program.externals, *program.aliases, *variables]):
        return _CLASH
    return None


def _clashes(names: Iterable[str]) -> bool:
    return any(name == CONTROL or name.startswith(OWN_PREFIXES) for name in names)


def _escaping_state(program: Program) -> dict[str, str]:
    """The variables that a snapshot misses, and those that start out pointing at one."""
    reasons = {}
    for variable in program.declarations:
        if "managed" in variable.qualifiers:
            reasons[variable.name] = f"it uses the managed variable {variable.name}, {_ESCAPES}"
        elif variable.type in HANDLES or {"extern", "global"} <= variable.qualifiers:
            reasons[variable.name] = f"it uses {variable.name}, which lives outside the module"
    return spread(reasons, reverse({variable.name: variable.mentions for variable in program.declarations}))


def _objection(function: Function, ways: set[Leaving], state: Mapping[str, str]) -> str | None:
    if Leaving.UNSAFE in ways:
        return next(objection(each) for each in function.body.instructions if leaving(each) is Leaving.UNSAFE)
    for setting in function.settings:
        if setting.name not in _SETTINGS:
            return f"it is declared with .{setting.name}, which is not safe to leave half way"
    if "global" in function.body.directives:
        return f"it declares a global variable inside a function, {_ESCAPES}"
    if _clashes(function.mentions):
        return _CLASH
    return min((state[name] for name in function.mentions if name in state), default=None)
