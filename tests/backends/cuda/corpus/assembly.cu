__device__ __forceinline__ unsigned halve_until_odd(unsigned v) {
    asm volatile("{ .reg .pred odd; .reg .b32 bit; again: and.b32 bit, %0, 1; setp.ne.u32 odd, bit, 0; @odd bra done;"
                 " shr.u32 %0, %0, 1; /* bra done; } */ bra.uni again; done: }"
                 : "+r"(v));
    return v;
}

// expect repeated_labels: screened
extern "C" __global__ void repeated_labels(unsigned *y) { y[0] = halve_until_odd(halve_until_odd(y[0]) + 1); }

__device__ __forceinline__ unsigned skip_if_zero(unsigned v) {
    asm volatile("{ .reg .pred zero; setp.eq.u32 zero, %0, 0; @zero bra over; add.u32 %0, %0, 5; over: }" : "+r"(v));
    return v;
}

// The second jump is forwards too, though a label of its name came before.
// expect forward_labels: plain
extern "C" __global__ void forward_labels(unsigned *y) { y[0] = skip_if_zero(skip_if_zero(y[0]) * 3); }

// The carry is live across the jump.
// expect carried: screened
extern "C" __global__ void carried(unsigned *y, int n) {
    asm volatile("{ .reg .pred more; add.cc.u32 %0, %0, %0;\n"
                 "next: addc.cc.u32 %0, %0, 0x9e3779b9; sub.s32 %1, %1, 1; setp.gt.s32 more, %1, 0; @more bra next; }"
                 : "+r"(y[threadIdx.x]), "+r"(n));
}

// expect jump_table: screened
extern "C" __global__ void jump_table(unsigned *y) {
    asm volatile("{ .reg .b32 way; ways: .branchtargets grow, shrink, out, grow;\n"
                 "grow: mad.lo.u32 %0, %0, 3, 1; shrink: shr.u32 %0, %0, 1;\n"
                 "and.b32 way, %0, 3; brx.idx way, ways; out: }"
                 : "+r"(y[threadIdx.x]));
}

// expect forward_table: plain
extern "C" __global__ void forward_table(unsigned *y) {
    asm volatile("{ .reg .b32 way; and.b32 way, %0, 1; ways: .branchtargets one, two; brx.idx way, ways;\n"
                 "one: add.u32 %0, %0, 9; two: }"
                 : "+r"(y[threadIdx.x]));
}

// expect private_global: a global variable inside a function
extern "C" __global__ void private_global(int n) {
    for (int i = 0; i < n; i++) asm volatile("{ .global .u32 tally; red.global.add.u32 [tally], 1; }");
}

// expect clashing: a name that the guard needs
extern "C" __global__ void clashing(int *y, int n) {
    for (int i = 0; i < n; i++) asm volatile("{ .reg .b32 %%arenad_fuel; mov.b32 %%arenad_fuel, %0; }" ::"r"(i));
}
