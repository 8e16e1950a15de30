// expect straight: plain
extern "C" __global__ void straight(float *y, const float *x, float a, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) y[i] += a * x[i];
}

// expect unrolled: plain
extern "C" __global__ void unrolled(float *y) {
#pragma unroll
    for (int i = 0; i < 8; i++) y[threadIdx.x * 8 + i] *= i;
}

// expect strided: screened
extern "C" __global__ void strided(int *y, int n) {
    for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < n; i += gridDim.x * blockDim.x) y[i] = 3 * y[i] + i;
}

// expect collatz: screened
extern "C" __global__ void collatz(int *y, int n) {
    int steps = 0;
    for (int start = 1 + threadIdx.x; start < n; start += blockDim.x)
        for (unsigned long long v = start; v != 1; steps++) v = v & 1 ? 3 * v + 1 : v / 2;
    y[threadIdx.x] = steps;
}

// expect spin: screened
extern "C" __global__ void spin(volatile int *flag) {
    while (!*flag) {}
}

// expect sleeper: screened
extern "C" __global__ void sleeper(volatile int *flag) {
    while (!*flag) __nanosleep(1000000);
}

// A loop with two ways in.
// expect tangled: screened
extern "C" __global__ void tangled(int *y, int n) {
    int v = y[threadIdx.x];
    if (v & 1) goto odd;
even:
    v = v * 5 + 1;
    if (--n < 0) goto done;
odd:
    v ^= v >> 3;
    if (--n >= 0) goto even;
done:
    y[threadIdx.x] = v;
}

// expect interpreter: screened
extern "C" __global__ void interpreter(int *y, const unsigned char *code) {
    int v = y[threadIdx.x];
    for (int at = 0;; at++) {
        switch (code[at]) {
        case 0: y[threadIdx.x] = v; return;
        case 1: v += 7; break;
        case 2: v *= v; break;
        case 3: v = __brev(v); break;
        case 4: v = y[v & 31]; break;
        case 5: at -= v & 3; break;
        case 6: v = __popc(v); break;
        case 7: y[32] = v; break;
        case 8: v /= at + 1; break;
        case 9: v = __clz(v); break;
        }
    }
}

// The slow path of a double's sine is a library function with a loop.
// expect sine: screened
extern "C" __global__ void sine(double *y) { y[threadIdx.x] = sin(y[threadIdx.x]); }
