#include <mma.h>
using namespace nvcuda::wmma;

// expect fragments: screened
extern "C" __global__ void fragments(float *c, const half *a, const half *b, int n) {
    fragment<matrix_a, 16, 16, 16, half, row_major> left;
    fragment<matrix_b, 16, 16, 16, half, col_major> right;
    fragment<accumulator, 16, 16, 16, float> sum;
    fill_fragment(sum, 0);
    for (int at = 0; at < n; at += 16) {
        load_matrix_sync(left, a + at, n);
        load_matrix_sync(right, b + at, n);
        mma_sync(sum, left, right, sum);
    }
    store_matrix_sync(c, sum, 16, mem_row_major);
}

__device__ __forceinline__ void multiply(float *c, unsigned a0, unsigned a1, unsigned b) {
    asm volatile("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5}, {%6}, {%0,%1,%2,%3};"
                 : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
                 : "r"(a0), "r"(a1), "r"(b));
}

// expect matrices: screened
extern "C" __global__ void matrices(float *c, const uint4 *x, int n) {
    __shared__ uint4 tile[48];
    for (int at = 0; at < n; at++) {
        for (int i = threadIdx.x; i < 48; i += blockDim.x) tile[i] = x[at * 48 + i];
        __syncthreads();
        unsigned a0, a1, row = __cvta_generic_to_shared(tile + threadIdx.x % 16);
        asm volatile("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0,%1}, [%2];" : "=r"(a0), "=r"(a1) : "r"(row));
        multiply(c + 4 * threadIdx.x, a0, a1, tile[40].x);
        __syncthreads();
    }
}

// Its two callers must leave it in different ways.
__device__ __noinline__ unsigned root(unsigned v) {
    unsigned guess = v;
    while (guess * guess > v) guess = (guess + v / guess) / 2;
    return guess;
}

// expect scalar_root: screened
extern "C" __global__ void scalar_root(unsigned *y) { y[0] = root(y[0]); }

// expect matrix_root: screened
extern "C" __global__ void matrix_root(float *c, unsigned v) { multiply(c, v, v, root(v)); }
