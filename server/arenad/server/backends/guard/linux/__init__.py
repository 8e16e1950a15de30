"""The guard's C source for Linux, and what differs between processors there."""

from dataclasses import dataclass
from pathlib import Path

SOURCES = Path(__file__).parent
OPTIONS = ("-O2", "-std=gnu11", "-shared", "-fPIC", "-fvisibility=hidden", "-U_FORTIFY_SOURCE")
LIBRARIES = ("-ldl", "-lm", "-lpthread")


@dataclass(frozen=True)
class Processor:
    elf_machine: str
    integer_registers: int  # for arguments
    options: tuple[str, ...]  # The guard leaves calls by a side door, which control-flow protection would forbid.


PROCESSORS = {
    "x86_64": Processor("EM_X86_64", 6, ("-fcf-protection=none",)),
    "aarch64": Processor("EM_AARCH64", 8, ("-mbranch-protection=none",)),
}
