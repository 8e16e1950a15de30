// needs: 100a

// expect tensor_memory: it uses tcgen05
extern "C" __global__ void tensor_memory(int n) {
    for (int i = 0; i < n; i++) asm volatile("tcgen05.wait::ld.sync.aligned;");
}

// expect wide: screened
extern "C" __global__ void wide(float *y, int n) {
    for (int i = 0; i < n; i++)
        asm volatile("st.global.v8.f32 [%0], {%1,%1,%1,%1,%1,%1,%1,%1};" ::"l"(y + 8 * i), "f"(1.0f * i));
}
