"""Compiles the guard on first use, so that installing arenad needs no compiler."""

import ctypes
import hashlib
import platform
import tempfile
from dataclasses import dataclass
from pathlib import Path

from arenad.server.backends.guard.linux import LIBRARIES, OPTIONS, PROCESSORS, SOURCES, Processor
from arenad.server.backends.toolchain import Compiler, find_compilers
from arenad.server.core.errors import Unavailable

_POINTER, _INT = ctypes.c_void_p, ctypes.c_int
_PROTOTYPES: dict[str, tuple[type | None, list[type]]] = {
    "install_handlers": (None, []),
    "shrink_stacks": (None, []),
    "open": (_POINTER, [ctypes.c_char_p, _INT, ctypes.c_char_p, ctypes.c_size_t]),
    "pin": (None, [ctypes.c_char_p]),
    "usage": (_POINTER, [_POINTER]),
    "symbol": (_POINTER, [_POINTER, ctypes.c_char_p]),
    "call": (None, [_POINTER, _POINTER]),
    "stop": (None, [_POINTER]),
    "exit_handlers": (_INT, [_POINTER]),
    "live_threads": (_INT, [_POINTER]),
    "finalize": (None, [_POINTER]),
    "close": (_INT, [_POINTER]),
    "pocl_attach": (_POINTER, []),
    "pocl_overhead": (ctypes.c_double, []),
    "pocl_stop": (None, []),
    "pocl_finish": (None, [_POINTER]),
}


@dataclass(frozen=True)
class Guard:
    functions: ctypes.CDLL
    processor: Processor
    compiler: Compiler  # one that is known to work


def compiler_arguments(processor: Processor, output: Path) -> list[str]:
    return [*OPTIONS, *processor.options, *map(str, sorted(SOURCES.glob("*.c"))), "-o", str(output), *LIBRARIES]


def load_guard(cache: Path, scratch: Path) -> Guard:
    processor = PROCESSORS.get(platform.machine())
    if processor is None:
        raise Unavailable(f"the guard is written for {' and '.join(PROCESSORS)}, and this is {platform.machine()}.")
    problems = []
    for compiler in find_compilers("c", cache):
        try:
            return Guard(_open(_build(compiler, processor, cache, scratch)), processor, compiler)
        except (Unavailable, OSError) as error:
            problems.append(f"{compiler.name}: {error}")
    raise Unavailable(
        f"the guard could not be built or loaded ({'; '.join(problems) or 'there is no C compiler'}). "
        "Install gcc and the C library's headers, and make sure that the state folder allows executable files."
    )


def _build(compiler: Compiler, processor: Processor, cache: Path, scratch: Path) -> Path:
    digest = hashlib.sha256(repr((compiler, processor, OPTIONS)).encode())
    for source in sorted(SOURCES.glob("*.[ch]")):
        digest.update(source.read_bytes())
    target = cache / f"guard-{digest.hexdigest()[:16]}.so"
    if not target.exists():
        with tempfile.TemporaryDirectory(dir=scratch) as folder:
            built = Path(folder, "guard.so")
            status, log = compiler.run(compiler_arguments(processor, built), Path(folder))
            if status:
                raise Unavailable(log[:500])
            built.replace(target)
    return target


def _open(path: Path) -> ctypes.CDLL:
    try:
        functions = ctypes.CDLL(str(path))
    except OSError:
        path.unlink(missing_ok=True)  # If it is damaged, the next start builds it again.
        raise
    for name, (result, parameters) in _PROTOTYPES.items():
        function = getattr(functions, f"arenad_{name}")
        function.restype, function.argtypes = result, parameters
    return functions
