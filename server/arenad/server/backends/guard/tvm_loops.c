/* A TVM module's parallel loops, on threads that count as the library's own.
 *
 * A thread that is stopped or crashes simply never reports back. Whoever waits for it watches the report too, and returns
 * into the halted code, which is the way out. */
#include "library.h"
#include "tvm_loops.h"

enum { GONE, STARTING, IDLE, WORKING };
/* A thread waits this long for the next call. Any longer, and it would spin beside another session's measurement. */
static const uint64_t LINGER_NANOSECONDS = 2000000;

static bool halted(void) { return current_library()->watch.report.termination != FINE; }

static void serve(void *argument) {
    struct loops *loops = &current_library()->loops;
    struct loop_task *task = argument;
    guard_frame->task = (int)(task - loops->tasks);
    atomic_compare_exchange_strong(&task->state, &(int){STARTING}, IDLE);
    for (uint64_t last_needed = nanoseconds(); !halted();) {
        if (task->state == WORKING) {
            if (loops->body(guard_frame->task, &loops->team, loops->closure)) loops->failed = true;
            task->state = IDLE;
        } else if (loops->expected && guard_frame->task < loops->widest) {
            last_needed = nanoseconds();
            yield_processor();
        } else if (nanoseconds() - last_needed < LINGER_NANOSECONDS) {
            yield_processor();
        } else if (atomic_compare_exchange_strong(&task->state, &(int){IDLE}, GONE)) {
            return;
        }
    }
}

static bool start(struct loop_task *task, int state) {
    task->state = state;
    if (start_library_thread(serve, task)) return true;
    task->state = GONE;
    return false;
}

static void wait_for_all(struct loops *loops, int size, int to_leave) {
    for (int i = 1; i < size; i++)
        while (loops->tasks[i].state == to_leave && !halted()) yield_processor();
}

/* Before the clock starts, so that no time includes the start of a thread. */
void expect_loops(uint64_t threads) {
    struct loops *loops = &current_library()->loops;
    int most = threads < MAX_TASKS ? (int)threads : MAX_TASKS;
    if (most != loops->threads) loops->threads = most, loops->widest = 0;
    loops->expected = true;
    for (int i = 1; i < loops->widest; i++)
        if (loops->tasks[i].state == GONE) start(&loops->tasks[i], STARTING);
    wait_for_all(loops, loops->widest, STARTING);
}

void end_loops(void) { current_library()->loops.expected = false; }

enum loop_outcome run_loop(tvm_body body, void *closure, int size) {
    struct loops *loops = &current_library()->loops;
    if (loops->body) return LOOP_NESTED;
    if (size < 0 || size > MAX_TASKS) return LOOP_BAD_SIZE;
    if (!size) size = loops->threads;
    if (size > loops->widest) loops->widest = size;
    loops->body = body, loops->closure = closure, loops->team.size = size, loops->failed = false;
    for (int i = 0; i < size; i++) loops->tasks[i].barriers = 0;

    bool no_thread = false;
    for (int i = 1; i < size && !loops->failed; i++) {
        struct loop_task *task = &loops->tasks[i];
        if (!atomic_compare_exchange_strong(&task->state, &(int){IDLE}, WORKING) && !start(task, WORKING))
            loops->failed = no_thread = true;
    }
    if (!loops->failed && body(0, &loops->team, closure)) loops->failed = true;
    wait_for_all(loops, size, WORKING);
    if (!halted()) loops->body = NULL;
    return no_thread ? LOOP_NO_THREAD : loops->failed ? LOOP_BODY_FAILED : LOOP_DONE;
}

int loop_barrier(int task, struct tvm_team *team) {
    struct loops *loops = &current_library()->loops;
    (void)task, (void)team;
    unsigned reached = ++loops->tasks[guard_frame->task].barriers;
    for (int i = 0; i < loops->team.size; i++)
        while (loops->tasks[i].barriers < reached) {
            if (loops->failed || halted()) return -1;
            yield_processor();
        }
    return 0;
}
