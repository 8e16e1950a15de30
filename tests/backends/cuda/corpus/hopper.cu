// needs: 90a

// expect warpgroup: it uses wgmma.fence
extern "C" __global__ void warpgroup(float *y, unsigned long long a, unsigned long long b, int n) {
    float c[4] = {};
    for (int i = 0; i < n; i++)
        asm volatile("wgmma.fence.sync.aligned;"
                     "wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {%0,%1,%2,%3}, %4, %5, 1, 1, 1, 0, 0;"
                     "wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;"
                     : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
                     : "l"(a + i), "l"(b));
    y[threadIdx.x] = c[0] + c[1] + c[2] + c[3];
}

// expect bulk: it uses cp.async.bulk
extern "C" __global__ void bulk(char *y, unsigned from, int n) {
    for (int i = 0; i < n; i++)
        asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], 256;" ::"l"(y + 256 * i), "r"(from));
}

// expect neighbours: it uses barrier.cluster
extern "C" __global__ void neighbours(int n) {
    for (int i = 0; i < n; i++) asm volatile("barrier.cluster.arrive; barrier.cluster.wait;");
}

// expect clustered: cluster
extern "C" __global__ void __cluster_dims__(2, 1, 1) clustered(int *y, int n) {
    for (int i = 0; i < n; i++) y[i] += i;
}

// expect specialised: it uses setmaxnreg
extern "C" __global__ void __launch_bounds__(384, 1) specialised(int *y, int n) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
    for (int i = 0; i < n; i++) y[i] += i;
}

// expect doubles: screened
extern "C" __global__ void doubles(double *y, int n) {
    double c[4] = {};
#pragma unroll 1
    for (int i = 0; i < n; i++)
        asm volatile("mma.sync.aligned.m16n8k4.row.col.f64.f64.f64.f64 {%0,%1,%2,%3}, {%4,%4}, {%4}, {%0,%1,%2,%3};"
                     : "+d"(c[0]), "+d"(c[1]), "+d"(c[2]), "+d"(c[3])
                     : "d"(y[i]));
    y[threadIdx.x] = c[0] + c[1] + c[2] + c[3];
}
