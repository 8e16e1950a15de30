/* The threads that run a TVM module's parallel loops. They know nothing of its calls, errors or workspaces. */
#pragma once
#include <stdatomic.h>
#include <stdint.h>

enum { MAX_TASKS = 512 };

/* TVMParallelGroupEnv, and the loop body that gets it. */
struct tvm_team { void *unused; int32_t size; };
typedef int (*tvm_body)(int task, struct tvm_team *, void *closure);

struct loop_task {
    _Alignas(128) atomic_int state; /* of its thread; task 0 runs on the caller's */
    atomic_uint barriers;           /* that it has reached in this loop */
};

/* Only tvm_loops.c looks inside. */
struct loops {
    atomic_bool expected, failed; /* `expected` is set between expect_loops and end_loops */
    int threads;                  /* for a loop that names no size */
    atomic_int widest;            /* since `threads` was last changed */
    tvm_body body;                /* of the loop under way */
    void *closure;
    struct tvm_team team;
    struct loop_task tasks[MAX_TASKS];
};

enum loop_outcome { LOOP_DONE, LOOP_BODY_FAILED, LOOP_NESTED, LOOP_BAD_SIZE, LOOP_NO_THREAD };

/* All four act on the current library. */
void expect_loops(uint64_t threads);
enum loop_outcome run_loop(tvm_body, void *closure, int size);
int loop_barrier(int task, struct tvm_team *);
void end_loops(void);
