"""The shared libraries of this machine that modules are linked with.

The loader knows one by its name, so while it is loaded, a new version of its file has no effect. One that is safe to
unload therefore goes with the last module that needs it. Any other stays for good, and a change to it is reported.
"""

import ctypes
import functools
import os
import re
import sys
import threading
from collections.abc import Iterable
from pathlib import Path
from typing import Any, cast

from elftools.common.exceptions import ELFError
from elftools.elf.dynamic import DynamicSegment
from elftools.elf.elffile import ELFFile

from arenad.server.backends.compiling.inputs import Stamp, stamp
from arenad.server.core.errors import MachineFault

_RUNTIME = re.compile(r"(ld-linux|lib(c|m|mvec|dl|rt|pthread|atomic|gcc_s)\.so).*")
_COMPILERS_OWN = re.compile(r"lib(gomp|stdc\+\+)\.so.*")
# With these, its code can be called after its module has gone.
_OUTLIVES = re.compile(r"(pthread|thrd|tss|timer)_(key_)?create|clone|dlopen|sig(action|nal)|on_exit|.*thread_atexit.*")
_LINK_MAP = 2


class Dependencies:
    def __init__(self) -> None:
        self._lock = threading.Lock()  # guards _loaded
        self._loaded: dict[str, tuple[str, Stamp]] = {}  # by name: the file, as it was when it was loaded

    def check(self, needed: Iterable[str]) -> None:
        """Before a module that needs these is loaded."""
        for name in filter(is_watched, needed):
            with self._lock:
                if not _path_of(name):
                    self._loaded.pop(name, None)
                elif (known := self._loaded.get(name)) and stamp(known[0]) != known[1]:
                    raise MachineFault(
                        f"{known[0]} has changed, but the daemon still has its old version loaded. "
                        "Close the modules that use it or, if that does not help, restart the daemon."
                    )

    def note(self, needed: Iterable[str]) -> list[str]:
        """After it is loaded. Returns the names of those that must stay."""
        lasting = []
        for name in filter(is_watched, needed):
            with self._lock:
                if name not in self._loaded and (path := _path_of(name)):
                    self._loaded[name] = path, stamp(path)
                    lasting += [] if _can_unload(*self._loaded[name]) else [name]
        return lasting


def is_watched(name: str) -> bool:
    """Windows lets nobody overwrite a DLL that is loaded."""
    return sys.platform != "win32" and not _RUNTIME.fullmatch(name) and not _COMPILERS_OWN.fullmatch(name)


def _path_of(name: str) -> str:
    """Empty if it is not loaded."""
    if sys.platform == "win32":
        return ""
    libc, link_map = ctypes.CDLL("libdl.so.2"), ctypes.POINTER(ctypes.c_char_p)()
    libc.dlopen.restype = ctypes.c_void_p
    if not (handle := libc.dlopen(os.fsencode(name), os.RTLD_LAZY | os.RTLD_NOLOAD)):
        return ""
    libc.dlinfo(ctypes.c_void_p(handle), _LINK_MAP, ctypes.byref(link_map))
    path = os.fsdecode(link_map[1])  # The name follows the address.
    libc.dlclose(ctypes.c_void_p(handle))
    return path


@functools.lru_cache(64)
def _can_unload(path: str, _version: Stamp) -> bool:
    try:
        with Path(path).open("rb") as file:
            (dynamic,) = (part for part in ELFFile(file).iter_segments() if isinstance(part, DynamicSegment))
            needed = [cast(Any, tag).needed for tag in dynamic.iter_tags("DT_NEEDED")]
            if not all(map(_RUNTIME.fullmatch, needed)):
                return False
            return not any(_OUTLIVES.fullmatch(symbol.name) for symbol in dynamic.iter_symbols())
    except (OSError, ValueError, ELFError):
        return False
