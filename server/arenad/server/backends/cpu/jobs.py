"""What compile workers do for the cpu back end."""

import ctypes
import re
import sys
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from arenad.server.backends.compiling.aliases import relax
from arenad.server.backends.compiling.inputs import Inputs, Stamped
from arenad.server.backends.compiling.job import Lost, compile_failed, compiler_lost, loader_lost
from arenad.server.backends.compiling.layout import SOURCE_FOLDER, hidden_name, lay_out
from arenad.server.backends.cpu.library import Library
from arenad.server.backends.toolchain import LIBRARY_SUFFIX, Compiler, hand_filled_folders
from arenad.server.core.checks import check_size
from arenad.server.core.errors import CompileError, InvalidArgument, Refusal
from arenad.server.core.kernels import Source
from arenad.server.system import describe_exit

if sys.platform == "win32":
    from _ctypes import FreeLibrary as unload

    from arenad.server.backends.cpu.pe import prepare_library

    _SYSTEM_OPTIONS = ("-gdwarf-4", "-UNDEBUG")  # or zig would write a PDB, and drop assertions
    _OWN_CXX_LIBRARY = ()
else:
    from _ctypes import dlclose as unload

    from arenad.server.backends.cpu.elf import prepare_library

    _SYSTEM_OPTIONS = (
        "-fPIC",
        "-fno-semantic-interposition",
        "-fstack-clash-protection",  # so that a huge local array cannot step over the stack's fence
        "-Wl,-Bsymbolic",  # so that a function called `step` or `index` is the source's own, not libc's
        "-Wl,-z,defs",
        "-Wl,--as-needed",
    )
    # With its own copy of the C++ library, all of a module's memory, threads and aborts pass the guard.
    _OWN_CXX_LIBRARY = ("-static-libstdc++", "-Wl,--exclude-libs,ALL")

__all__ = ["CompileLibrary", "InspectLibrary", "loaded_on_trial", "prepare_library"]

_OPTIONS = ("-O2", "-g", "-shared", "-pthread", *_SYSTEM_OPTIONS, "-iquote", SOURCE_FOLDER)  # -g is for the signatures.
_OPENMP = re.compile(r"pragma\W+omp\b|\bomp\.h\b|\b_OPENMP\b", re.IGNORECASE)


@dataclass(frozen=True)
class CompileLibrary:
    source: Source
    compiler: Compiler
    machine: str
    processor_features: str  # part of the key, for -march=native
    size_limit: int | None

    def run(self) -> Stamped[Library]:
        source, folder, compiler = self.source, Path.cwd(), self.compiler
        name = "kernel.cpp" if source.language == "c++" else "kernel.c"
        layout = lay_out(source, name)
        Path(hidden_name(name)).write_bytes((layout.macros + layout.body).encode())
        Path(name).write_bytes(source.text.encode())  # gcc quotes from it in its messages.
        inputs = Inputs(source, layout, hand_filled_folders(), compiler.include_folders(source.language or "c"))
        inputs.add_linked(layout.words, compiler.library_folders())
        built = Path(f"kernel{LIBRARY_SUFFIX}")
        options = [*_OPTIONS, *compiler.runtime_options, *self._language_options(folder)]
        options += [word for pair in layout.folders for word in pair]
        status, log = compiler.run([*options, hidden_name(name), *layout.words, "-o", built.name, "-lm"], folder)
        if status < 0:
            raise Lost(describe_exit(status))
        if status or not built.is_file():
            raise compile_failed(log)
        check_size("the compiled library", built.stat().st_size, self.size_limit, "limits.binary_size")
        try:
            library = _try_loading(prepare_library(built.read_bytes(), self.machine, log))
        except InvalidArgument as error:
            raise CompileError(f"the source builds, but {error}", log or str(error)) from None
        kernels = {name: signature and relax(signature, source) for name, signature in library.kernels.items()}
        return inputs.stamped(replace(library, kernels=kernels))

    def failed(self, how: str) -> Refusal:
        return compiler_lost(how)

    def _language_options(self, folder: Path) -> list[str]:
        if self.compiler.zig_cache:
            return []  # It links its C++ library statically by itself, and has no OpenMP.
        options = []
        texts = (self.source.text, *self.source.headers.values(), *self.source.defines.values())
        if any(map(_OPENMP.search, texts)):
            options.append("-fopenmp")
        if self.source.language == "c++" and "/" in self.compiler.run(["-print-file-name=libstdc++.a"], folder)[1]:
            options += _OWN_CXX_LIBRARY
        return options


@dataclass(frozen=True)
class InspectLibrary:
    binary: bytes
    machine: str

    def run(self) -> Library:
        return _try_loading(prepare_library(self.binary, self.machine))

    def failed(self, how: str) -> Refusal:
        return loader_lost(how)


def _try_loading(library: Library) -> Library:
    with loaded_on_trial(library):
        return library


@contextmanager
def loaded_on_trial(library: Library) -> Iterator[ctypes.CDLL]:
    """A damaged file can crash the loader, so it does that to a worker first."""
    path = Path(f"{uuid.uuid4().hex}{LIBRARY_SUFFIX}").absolute()
    path.write_bytes(library.binary)
    try:
        loaded = ctypes.CDLL(str(path), winmode=0)
    except OSError as error:
        why = str(error).removeprefix(f"{path}: ")
        if sys.platform == "win32":  # Its loader does not say what it missed.
            found = "a DLL is missing" if isinstance(error, FileNotFoundError) else str(error.strerror).rstrip(".")
            why = f"{found}. It needs {', '.join(library.needed) or 'no other DLL'}."
        raise InvalidArgument(f"the library does not load: {why}") from None
    try:
        yield loaded
    finally:
        unload(loaded._handle)
