"""Reads a DLL, and changes it so that loading it runs none of its code."""

import inspect
import io
import re
import struct

import pefile
from elftools.dwarf.dwarfinfo import DebugSectionDescriptor, DwarfConfig, DWARFInfo

from arenad.server.backends.cpu.dwarf import read_functions
from arenad.server.backends.cpu.library import Library, name_kernels, refusing_damage
from arenad.server.backends.guard.native import Feature
from arenad.server.core.errors import InvalidArgument

_DEFERRED_AT = 40  # spare words of the DOS header, where library.c finds the entry point and the TLS callbacks
_SYMBOL_BYTES = 18
_TABLES = [pefile.DIRECTORY_ENTRY[f"IMAGE_DIRECTORY_ENTRY_{x}"] for x in ("EXPORT", "IMPORT", "TLS", "BASERELOC")]

# Memory can be the library's own only if none of it passes to or from code that uses the C runtime's heap.
_SYSTEM_LIBRARY = re.compile(r"(api-ms-win-.*|kernel32|ntdll|user32|advapi32|ucrtbase|msvcrt|vcruntime140(_1)?)\.dll")
_SHARES_MEMORY = re.compile(
    r"_w?(fullpath|getd?cwd|dupenv_s|tempnam)|_(wcs|mbs)dup|_(expand|recalloc|aligned_(offset_.*|recalloc|msize))"
    r"|_(m|c|re)alloc_.*|_free_.*|_+(W_)?Get(days|months|tnames)"
)
# Such threads would run on after a stop, so their library is left to end by itself, as with no guard.
_STARTS_UNSEEN_THREADS = re.compile(
    r"GOMP_.*|_vcomp_.*|__kmpc_.*|pthread_create|_beginthread|thrd_create|_Thrd_(start|create)|_ZNSt6thread.*"
    r"|QueueUserWorkItem|.*Threadpool.*|.*@Concurrency@@.*"
)
_PRINTS = re.compile(r".*(printf|put[scw]|write|perror|iob|WriteFile|WriteConsole|GetProcAddress).*")
_STARTUP_EXPORTS = {"_CRT_INIT", "atexit", "DllMain", "DllMainCRTStartup"}


def prepare_library(binary: bytes, machine: str, log: str = "", *, signatures: bool = True) -> Library:
    if not binary.startswith(b"MZ"):
        raise InvalidArgument("the binary is not a DLL, and this daemon runs on Windows. Build one for 64-bit Windows.")
    with refusing_damage():
        return _prepare(binary, machine, log, signatures)


def _prepare(binary: bytes, machine: str, log: str, signatures: bool) -> Library:
    pe = pefile.PE(data=binary, fast_load=True)
    if (built_for := pefile.MACHINE_TYPE.get(pe.FILE_HEADER.Machine, "another processor")) != machine:
        raise InvalidArgument(f"the binary is built for {built_for}, and this device needs {machine}.")
    if not pe.FILE_HEADER.IMAGE_FILE_DLL:
        raise InvalidArgument("the binary is a program, not a DLL. Link it with -shared or /LD.")
    ends = [section.PointerToRawData + section.SizeOfRawData for section in pe.sections]
    if len(ends) < pe.FILE_HEADER.NumberOfSections or max(ends) > len(binary):
        raise InvalidArgument("the binary is cut short. Send the whole file.")
    pe.parse_data_directories(_TABLES)

    sources = getattr(pe, "DIRECTORY_ENTRY_IMPORT", ())
    needed = tuple(source.dll.decode().lower() for source in sources)
    imports = {use.name.decode() for source in sources for use in source.imports if use.name}
    self_contained = all(map(_SYSTEM_LIBRARY.fullmatch, needed))

    def imports_any(pattern: re.Pattern[str]) -> bool:
        return any(map(pattern.fullmatch, imports))

    features = Feature(0) if imports_any(_STARTS_UNSEEN_THREADS) else Feature.ARMED
    if self_contained and not imports_any(_SHARES_MEMORY):
        features |= Feature.PRIVATE_HEAP
    described = read_functions(lambda: _debug_information(pe, binary)) if signatures else ()
    symbols, kernels = name_kernels(described, _exported_functions(pe))
    return Library(
        binary=_defer_startup(pe, bytearray(binary)),
        log=log,
        kernels=kernels,
        symbols=symbols,
        static_bytes=pe.OPTIONAL_HEADER.SizeOfImage,
        needed=needed,
        imports=frozenset(imports),
        features=features,
        # Every DLL has start-up code, and nothing tells whether it matters. It runs as part of the first launch.
        has_constructors=False,
        has_destructors=False,
        prints=not self_contained or imports_any(_PRINTS),
        pins_threads="SetProcessAffinityMask" in imports,
    )


def _exported_functions(pe: pefile.PE) -> dict[str, bool]:
    """Linkers export a little of MinGW's start-up code along with the source's functions."""
    exports = pe.DIRECTORY_ENTRY_EXPORT.symbols if hasattr(pe, "DIRECTORY_ENTRY_EXPORT") else ()
    functions = {}
    for export in exports:
        section = pe.get_section_by_rva(export.address)
        if export.name and section and section.IMAGE_SCN_MEM_EXECUTE:
            name = export.name.decode()
            if name not in _STARTUP_EXPORTS and not name.startswith("__mingw"):
                functions[name] = bool(re.match(r"_Z(NK?)?(St|Sa|Ss|9__gnu|n[wa]|d[la])", name))
    return functions


def _defer_startup(pe: pefile.PE, image: bytearray) -> bytes:
    header, callbacks = pe.OPTIONAL_HEADER, 0
    struct.pack_into("<I", image, header.get_field_absolute_offset("AddressOfEntryPoint"), 0)
    if (tls := getattr(pe, "DIRECTORY_ENTRY_TLS", None)) and tls.struct.AddressOfCallBacks:
        callbacks = tls.struct.AddressOfCallBacks - header.ImageBase
        field = tls.struct.get_field_absolute_offset("AddressOfCallBacks")
        struct.pack_into("<Q", image, field, 0)
        # Or the loader would move the zero along with the image.
        address = pe.get_rva_from_offset(field)
        for block in getattr(pe, "DIRECTORY_ENTRY_BASERELOC", ()):
            for relocation in block.entries:
                if relocation.rva == address:
                    struct.pack_into("<H", image, relocation.struct.get_file_offset(), 0)
    struct.pack_into("<II", image, _DEFERRED_AT, header.AddressOfEntryPoint, callbacks)
    return bytes(image)


def _debug_information(pe: pefile.PE, binary: bytes) -> DWARFInfo:
    """As MinGW and zig leave it. Microsoft's compiler puts its own kind in another file."""
    long_names = pe.FILE_HEADER.PointerToSymbolTable + pe.FILE_HEADER.NumberOfSymbols * _SYMBOL_BYTES
    found = {}
    for section in pe.sections:
        if section.Name.startswith(b"/"):
            start = long_names + int(section.Name[1:].rstrip(b"\0"))
            name = binary[start : binary.index(b"\0", start)].decode()
            data = binary[section.PointerToRawData :][: section.Misc_VirtualSize]
            found[f"{name[1:]}_sec"] = DebugSectionDescriptor(io.BytesIO(data), name, 0, len(data), 0)
    # It wants every section named, and their number grows from one version to the next.
    wanted = [name for name in inspect.signature(DWARFInfo).parameters if name.endswith("_sec")]
    return DWARFInfo(DwarfConfig(True, "x64", 8), **{name: found.get(name) for name in wanted})
