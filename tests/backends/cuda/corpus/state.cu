#include <cuda_fp16.h>

struct Filter {
    double gain;
    short taps;
};

__constant__ float weights[5] = {1, 4, 6, 4, 1};
__device__ int visits[2][3];
__managed__ int shared_with_host;

// expect filtered: screened
extern "C" __global__ void filtered(__half *y, Filter filter, __half bias, char shift, double scale) {
    for (int i = 0; i < filter.taps; i++) y[i] += bias * __float2half(weights[(i + shift) % 5] * filter.gain * scale);
    visits[1][threadIdx.x % 3]++;
}

// expect managed: the managed variable shared_with_host
extern "C" __global__ void managed(int n) {
    for (int i = 0; i < n; i++) atomicAdd(&shared_with_host, i);
}

// expect textured: screened
extern "C" __global__ void textured(float *y, cudaTextureObject_t image, int n) {
    for (int i = 0; i < n; i++) y[i] = tex2D<float>(image, i, threadIdx.x);
}

// expect painted: it uses a surface
extern "C" __global__ void painted(cudaSurfaceObject_t image, int n) {
    for (int i = 0; i < n; i++) surf2Dwrite(i, image, 4 * i, threadIdx.x);
}

template <typename T, int Step> __global__ void scan(T *y, int n) {
    for (int i = Step; i < n; i += Step) y[i] += y[i - Step];
}

// expect _Z4scanIfLi1EEvPT_i: screened
template __global__ void scan<float, 1>(float *, int);
// expect _Z4scanIxLi4EEvPT_i: screened
template __global__ void scan<long long, 4>(long long *, int);
