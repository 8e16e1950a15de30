template <int Count> __device__ __forceinline__ void churn(float *y, int n) {
    float held[Count];
#pragma unroll
    for (int i = 0; i < Count; i++) held[i] = y[i * blockDim.x + threadIdx.x];
#pragma unroll 1
    for (int round = 0; round < n; round++) {
#pragma unroll
        for (int i = 0; i < Count; i++) held[i] = held[i] * held[(i + 7) % Count] + round;
    }
#pragma unroll
    for (int i = 0; i < Count; i++) y[i * blockDim.x + threadIdx.x] = held[i];
}

// expect near_limit: screened
extern "C" __global__ void near_limit(float *y, int n) { churn<28>(y, n); }

// expect crowded: screened
extern "C" __global__ void crowded(float *y, int n) { churn<130>(y, n); }

// expect bounded: screened
extern "C" __global__ void __launch_bounds__(1024) bounded(float *y, int n) { churn<60>(y, n); }

// expect resident: screened
extern "C" __global__ void __launch_bounds__(256, 4) resident(float *y, int n) { churn<40>(y, n); }

// expect limited: screened
extern "C" __global__ void __maxnreg__(44) limited(float *y, int n) { churn<40>(y, n); }

// A function whose address is taken is assembled alone, with no regard to its caller's limit.
__device__ __noinline__ void exposed(float *y, int n) { churn<12>(y, n); }
__device__ void (*pointer_to_exposed)(float *, int) = exposed;

// expect calls_exposed: screened
extern "C" __global__ void calls_exposed(float *y, int n) { exposed(y, n); }
