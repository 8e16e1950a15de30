"""cpu kernels, each named `k`, that the guard can neither stop nor contain."""

HEADERS = "#define _GNU_SOURCE\n" + "".join(
    f"#include <{h}.h>\n" for h in ["dlfcn", "omp", "pthread", "signal", "stdlib", "string", "unistd"]
)

UNSTOPPABLE = {
    "deadlock": "void k(void) { static pthread_mutex_t m; pthread_mutex_lock(&m); pthread_mutex_lock(&m); }",
    "hang on an OpenMP worker": """void k(void) {
        #pragma omp parallel num_threads(2)
        { while (omp_get_thread_num()) __asm__ volatile("");
        #pragma omp barrier
        } }""",
    "constructor that deadlocks": """__attribute__((constructor)) void first(void) {
        static pthread_mutex_t m; pthread_mutex_lock(&m); pthread_mutex_lock(&m); } void k(void) {}""",
}
UNCONTAINABLE = {
    # With dlopen in play the library shares libc's heap, and so the daemon's.
    "heap corruption": """void k(void) { char *volatile p = malloc(2000); if (!p) dlopen("", 0);
        for (int i = 1; i <= 16; i++) ((volatile char *)p)[-i] = 0x41; free(p); }""",
    "fault on an OpenMP worker": """void k(void) {
        #pragma omp parallel num_threads(2)
        { if (omp_get_thread_num()) *(volatile int *)8 = 1;
        #pragma omp barrier
        } }""",
}
