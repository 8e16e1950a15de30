/* Kernels as PoCL builds them. Those that go wrong do so in their third work-group. */
typedef unsigned long word;

void sum_workgroup(word *out, word context, word x, word y, word z) { out[x] = context + x + y + z; }

void endless_workgroup(volatile word *began, word context, word x) {
    while (x == 2) *began = 1;
}

void null_workgroup(volatile word *zero, word context, word x) {
    if (x == 2) *(volatile word *)*zero = 1;
    zero[x] = 0;
}

void caller_workgroup(void **out, word context, word x) { out[x] = __builtin_return_address(0); }
