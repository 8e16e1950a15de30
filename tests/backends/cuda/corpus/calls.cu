__device__ __noinline__ int digits(unsigned v) {
    int count = 0;
    for (; v; v /= 10) count += v % 10;
    return count;
}

__device__ __noinline__ int fibonacci(int n) { return n < 2 ? n : fibonacci(n - 1) + fibonacci(n - 2); }

__device__ int pong(int n);
__device__ __noinline__ int ping(int n) { return n < 1 ? 1 : pong(n - 1) ^ pong(n / 2); }
__device__ __noinline__ int pong(int n) { return n < 1 ? 2 : ping(n - 1) * 3 + ping(n / 3); }

__device__ __noinline__ int twice(int v) { return 2 * v; }

// expect outer: screened
extern "C" __global__ void outer(int *y, int n) {
    for (int i = 0; i < n; i++) y[threadIdx.x] += digits(i + threadIdx.x);
}

// expect loop_in_callee: screened
extern "C" __global__ void loop_in_callee(int *y, int n) { y[threadIdx.x] = digits(n); }

// expect recursive: screened
extern "C" __global__ void recursive(int *y, int n) { y[threadIdx.x] = fibonacci(n); }

// expect mutual: screened
extern "C" __global__ void mutual(int *y, int n) { y[threadIdx.x] = ping(n); }

// expect shallow: plain
extern "C" __global__ void shallow(int *y) { y[threadIdx.x] = twice(y[threadIdx.x]); }

// expect talkative: screened
extern "C" __global__ void talkative(int *y, int n) {
    for (int i = 0; i < n; i++) {
        assert(y[i] >= 0);
        printf("%d; } // %d\n", i, y[i]);
    }
}

__device__ int (*choices[2])(int) = {twice, fibonacci};

// expect indirect: through a pointer
extern "C" __global__ void indirect(int *y, int n) { y[0] = choices[n & 1](n); }

// expect allocating: it calls malloc
extern "C" __global__ void allocating(void **y, int n) {
    for (int i = 0; i < n; i++) y[i] = malloc(digits(i));
}
