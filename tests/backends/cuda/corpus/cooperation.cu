// expect tiled: screened
extern "C" __global__ void tiled(float *c, const float *a, const float *b, int n) {
    __shared__ float left[16][16], right[16][16];
    int x = threadIdx.x, y = threadIdx.y, row = blockIdx.y * 16 + y, column = blockIdx.x * 16 + x;
    float sum = 0;
    for (int at = 0; at < n; at += 16) {
        left[y][x] = a[row * n + at + x];
        right[y][x] = b[(at + y) * n + column];
        __syncthreads();
        for (int k = 0; k < 16; k++) sum += left[y][k] * right[k][x];
        __syncthreads();
    }
    c[row * n + column] = sum;
}

// expect tree: screened
extern "C" __global__ void tree(int *y, int n) {
    extern __shared__ int partial[];
    partial[threadIdx.x] = y[threadIdx.x] + n;
    for (int half = blockDim.x / 2; half; half /= 2) {
        __syncthreads();
        if (threadIdx.x < half) partial[threadIdx.x] += partial[threadIdx.x + half];
    }
    if (threadIdx.x == 0) y[0] = partial[0];
}

// expect relax: screened
extern "C" __global__ void relax(int *y) {
    while (__syncthreads_or(y[threadIdx.x] > 1)) y[threadIdx.x] /= 2;
}

// expect butterfly: screened
extern "C" __global__ void butterfly(int *y, int n) {
    int v = y[threadIdx.x];
    for (int round = 0; round < n; round++) {
        v += __shfl_xor_sync(~0u, v, 1 << round % 5) + __ballot_sync(~0u, v & 1);
        __syncwarp();
    }
    y[threadIdx.x] = v;
}

// expect histogram: screened
extern "C" __global__ void histogram(unsigned *bins, const unsigned char *x, int n) {
    for (int i = threadIdx.x; i < n; i += blockDim.x) atomicAdd(bins + x[i], 1);
}

// expect locked: screened
extern "C" __global__ void locked(int *lock, volatile int *total) {
    while (atomicCAS(lock, 0, 1)) {}
    *total = *total + 1;
    __threadfence();
    atomicExch(lock, 0);
}

// expect counted: bar.sync on a named or counted barrier
extern "C" __global__ void counted(int *y, int n) {
    for (int i = 0; i < n; i++) asm volatile("bar.sync 0, 64;" ::: "memory");
}

// expect named: on a named or counted barrier
extern "C" __global__ void named(int *y, int n) {
    for (int i = 0; i < n; i++) asm volatile("barrier.sync 3;" ::: "memory");
}

// expect producer: bar.arrive
extern "C" __global__ void producer(int *y, int n) {
    for (int i = 0; i < n; i++) asm volatile("bar.arrive 1, 64;" ::: "memory");
}

// expect counted_once: plain
extern "C" __global__ void counted_once() { asm volatile("bar.sync 1, 64;" ::: "memory"); }
