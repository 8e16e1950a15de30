/* Entering and leaving a kernel's stack on x86-64. */
#include "guard.h"
#ifdef __x86_64__

word *program_counter(void *context) { return (word *)&((ucontext_t *)context)->uc_mcontext.gregs[REG_RIP]; }

/* The way out trusts no register, since a kernel that overran an array may have restored garbage into any. */
__asm__(
    ".text\n"
    ".globl guard_enter, guard_leave, pocl_stubs\n"
    ".hidden guard_enter, guard_leave, pocl_stubs\n"
    ".p2align 4\n"
    "guard_enter:\n"
    "  .cfi_startproc\n"
    "  .cfi_undefined rip\n" /* an exception's search ends here */
    "  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15\n"
    "  mov %rsp, (%r9)\n"
    "  mov 8(%r9), %rax\n"
    "  test %rax, %rax\n"
    "  cmovnz %rax, %rsp\n"
    "  and $-16, %rsp\n"
    "  call *16(%r9)\n"
    "1:mov guard_frame@gottpoff(%rip), %rax\n"
    "  mov %fs:(%rax), %rax\n"
    "  mov (%rax), %rsp\n"
    "  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp\n"
    "  ret\n"
    "guard_leave:\n"
    "  cld\n"
    "  jmp 1b\n"
    "  .cfi_endproc\n"

    /* See pocl.c. Each stub is 16 bytes. */
    ".p2align 4\n"
    "pocl_stubs:\n"
    ".set .Lslot, 0\n"
    ".rept " POCL_SLOTS_TEXT "\n"
    "  mov $.Lslot, %r9d\n"
    "  jmp pocl_work_group\n"
    "  .p2align 4\n"
    "  .set .Lslot, .Lslot + 1\n"
    ".endr\n");
#endif
