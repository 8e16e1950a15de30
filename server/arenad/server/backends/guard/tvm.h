/* What code from Apache TVM's compiler expects of its host. Each OS's library.h includes this.
 *
 * TVM's own thread pool and workspace pool outlive a module, and know nothing of the guard. Ours belong to the library,
 * so they are stopped and released with it. tvm.c uses tvm_loops.c, and never the other way round. */
#pragma once
#include "tvm_loops.h"
#include <stdbool.h>

enum { KEPT_WORKSPACES = 16, TVM_OUTPUT_BYTES = 1 << 20, TVM_ERROR_BYTES = 4096 };

struct workspace { void *data; uint64_t size; bool used; };

/* Only tvm.c looks inside. */
struct tvm {
    bool bound;
    struct tvm_call *call; /* only for the caller's thread, since others may outlast a stopped call */
    atomic_bool has_error;
    uint64_t device_workspaces;
    char error[TVM_ERROR_BYTES];
    struct { _Alignas(128) struct workspace workspaces[KEPT_WORKSPACES]; } tasks[MAX_TASKS];
    char output[TVM_OUTPUT_BYTES];
};
