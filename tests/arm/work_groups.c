/* Kernels as PoCL builds them. */
typedef unsigned long word;

void sum_workgroup(word *out, word context, word x, word y, word z) { out[x] = context + x + y + z; }

void endless_workgroup(volatile word *began) {
    for (;;) *began = 1;
}

void null_workgroup(volatile word *zero) { *(volatile word *)*zero = 1; }
