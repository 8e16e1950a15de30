// needs: 80

// expect pipelined: screened
extern "C" __global__ void pipelined(float *y, const float4 *x, int n) {
    __shared__ float4 stages[2][128];
    for (int at = 0; at < n; at++) {
        unsigned to = __cvta_generic_to_shared(&stages[at & 1][threadIdx.x]);
        asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(to), "l"(x + at * 128 + threadIdx.x));
        asm volatile("cp.async.commit_group; cp.async.wait_group 1;" ::: "memory");
        __syncthreads();
        y[threadIdx.x] += stages[~at & 1][127 - threadIdx.x].x;
    }
}

// expect reduced: screened
extern "C" __global__ void reduced(unsigned *y, int n) {
    for (int i = 0; i < n; i++) y[i] = __reduce_add_sync(~0u, y[i] + threadIdx.x);
}

// expect phased: it uses mbarrier.
extern "C" __global__ void phased() {
    __shared__ unsigned long long barrier;
    unsigned at = __cvta_generic_to_shared(&barrier);
    if (threadIdx.x == 0) asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(at), "r"(blockDim.x) : "memory");
    __syncthreads();
    asm volatile("{ .reg .pred over; .reg .b64 phase; mbarrier.arrive.shared.b64 phase, [%0];"
                 "wait: mbarrier.test_wait.shared.b64 over, [%0], phase; @!over bra wait; }" ::"r"(at));
}

// expect signalled: it uses cp.async.mbarrier
extern "C" __global__ void signalled(unsigned barrier, int n) {
    for (int i = 0; i < n; i++) asm volatile("cp.async.mbarrier.arrive.shared.b64 [%0];" ::"r"(barrier));
}
