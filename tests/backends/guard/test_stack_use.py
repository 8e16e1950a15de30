"""Which kernels may run on PoCL's own stack, judged from real machine code by the real objdump."""

import platform
import subprocess

import pytest

from arenad.server.backends.guard.stackuse import StackUse, find_stack_use
from fixtures.needs import need_program

pytestmark = pytest.mark.linux

X86_64 = {
    "mov %rdx, (%rdi); ret": StackUse.NONE,
    "1: popcnt %rax, %rax; dec %ecx; jne 1b; ret": StackUse.NONE,
    "1: jmp 1b": StackUse.NONE,
    "test %eax, %eax; je 1f; ret; 1: ud2": StackUse.NONE,
    "push %rbx; push %r15; xor %ebx, %ebx; pop %r15; pop %rbx; ret": StackUse.PUSHES,
    "je 1f; push %rbp; mov %eax, %ebp; pop %rbp; 1: ret": StackUse.PUSHES,
    "mov %eax, -40(%rsp,%rcx,4); ret": None,
    "push %rbp; mov %rsp, %rbp; pop %rbp; ret": None,
    "push %rax; pop %rax; ret": None,
    "je 1f; push %rbx; 1: ret": None,
    "1: push %rbx; jmp 1b": None,
    "pop %rbx; push %rbx; ret": None,
    "call memset@plt; ret": None,
    "jmp memset@plt": None,
    "jmp *%rax": None,
    "je 1f; ret; 1:": None,
    "mov %eax, (%rdi)": None,
    ".byte 6; ret": None,
}
AARCH64 = {
    "str x2, [x0]; ret": StackUse.NONE,
    "1: fadd v0.4s, v1.4s, v18.4s; subs x9, x9, 1; b.ne 1b; cbz x1, 1b; tbnz w1, 3, 1b; ret": StackUse.NONE,
    "1: b 1b": StackUse.NONE,
    "cbz x0, 1f; ret; 1: brk 1": StackUse.NONE,
    "str x0, [sp, -16]!; add sp, sp, 16; ret": None,
    "mov w19, 1; ret": None,
    "mov x30, x0; ret": None,
    "fmov d8, x0; ret": None,
    "ld4 {v6.4s-v9.4s}, [x0]; ret": None,
    "bl memset; ret": None,
    "b memset": None,
    "br x0": None,
    "ret x0": None,
    "cbz x0, 1f; ret; 1:": None,
    "str x2, [x0]": None,
    ".inst 0xffffffff; ret": None,
}
CASES = {"x86_64": X86_64, "aarch64": AARCH64}


def build(folder, machine, code):
    """The library, and the objdump that can read it."""
    prefix = "" if machine == platform.machine() else f"{machine}-linux-gnu-"
    source = f".text\n.globl k\n.type k, %function\nk: {code}\n.size k, . - k\nother: ret\n"
    command = [need_program(f"{prefix}gcc", f"{prefix}gcc"), "-shared", "-nostdlib", "-xassembler", "-", "-o", "k.so"]
    subprocess.run(command, input=source, text=True, cwd=folder, check=True)
    return folder / "k.so", f"{prefix}objdump"


@pytest.mark.parametrize(
    ("machine", "code"),
    [(machine, code) for machine in sorted({"aarch64", platform.machine()}) for code in CASES.get(machine, ())],
)
def test_only_code_that_cannot_misuse_its_stack_may_run_on_pocls(tmp_path, machine, code):
    library, objdump = build(tmp_path, machine, code)
    assert find_stack_use(library, "k", objdump) is CASES[machine][code]


def test_code_that_cannot_be_read_keeps_the_whole_guard(tmp_path):
    library, _ = build(tmp_path, platform.machine(), "ret")
    assert find_stack_use(library, "k") is StackUse.NONE
    assert find_stack_use(library, "absent") is None
    assert find_stack_use(library, "k", str(tmp_path / "no-objdump")) is None
    library.write_bytes(library.read_bytes()[:100])
    assert find_stack_use(library, "k") is None
