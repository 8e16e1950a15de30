/* Each thread that runs kernels gets a stack for them, far from anything else, and one for the signal handler:
 *
 *     fence | kernel stack | fence | signal stack
 *
 * So neither a runaway recursion nor an overrun of a local array can reach the daemon's own frames. */
#include "guard.h"
#include <pthread.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/resource.h>

enum { STACK_BYTES = 32 << 20, SIGNAL_STACK_BYTES = 128 << 10, WIDE_FENCE = 1 << 30, NARROW_FENCE = 1 << 20 };

struct stack {
    char *bottom;
    size_t fence;
    struct stack *next;
};

static THREAD_LOCAL struct stack *own;
static pthread_key_t on_exit_key;
static pthread_mutex_t pool_lock = PTHREAD_MUTEX_INITIALIZER; /* guards pooled_stacks */
static struct stack *pooled_stacks;

static size_t mapped_bytes(size_t fence) { return 2 * fence + STACK_BYTES + SIGNAL_STACK_BYTES; }

static void release(void *value) {
    struct stack *stack = value;
    pthread_mutex_lock(&pool_lock);
    for (struct stack **link = &pooled_stacks; *link; link = &(*link)->next)
        if (*link == stack) {
            *link = stack->next;
            break;
        }
    pthread_mutex_unlock(&pool_lock);
    sigaltstack(&(stack_t){.ss_flags = SS_DISABLE}, NULL);
    munmap(stack->bottom - stack->fence, mapped_bytes(stack->fence));
    free(stack);
    own = NULL;
}

__attribute__((constructor)) static void make_key(void) { pthread_key_create(&on_exit_key, release); }

static char *map_stack(size_t fence) {
    char *base = mmap(NULL, mapped_bytes(fence), PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (base == MAP_FAILED) return NULL;
    char *bottom = base + fence, *signal_stack = bottom + STACK_BYTES + fence;
    if (mprotect(bottom, STACK_BYTES, PROT_READ | PROT_WRITE) ||
        mprotect(signal_stack, SIGNAL_STACK_BYTES, PROT_READ | PROT_WRITE)) {
        munmap(base, mapped_bytes(fence));
        return NULL;
    }
    madvise(bottom, STACK_BYTES, MADV_NOHUGEPAGE);
    sigaltstack(&(stack_t){.ss_sp = signal_stack, .ss_size = SIGNAL_STACK_BYTES}, NULL);
    return bottom;
}

word thread_stack(bool pooled) {
    if (!own) {
        struct stack *stack = calloc(1, sizeof *stack);
        if (!stack) return 0;
        struct rlimit space; /* A limit on address space is meant for real memory. */
        bool roomy = !getrlimit(RLIMIT_AS, &space) && space.rlim_cur == RLIM_INFINITY;
        if (!(roomy && (stack->bottom = map_stack(stack->fence = WIDE_FENCE))) &&
            !(stack->bottom = map_stack(stack->fence = NARROW_FENCE))) {
            free(stack);
            return 0;
        }
        pthread_setspecific(on_exit_key, own = stack);
        if (pooled) {
            pthread_mutex_lock(&pool_lock);
            stack->next = pooled_stacks;
            pooled_stacks = stack;
            pthread_mutex_unlock(&pool_lock);
        }
    }
    return (word)own->bottom + STACK_BYTES;
}

enum termination classify_address(word address) {
    if (!own) return SIGNALLED;
    word bottom = (word)own->bottom, top = bottom + STACK_BYTES;
    if (inside(&(struct range){bottom - own->fence, bottom}, address)) return STACK_OVERFLOW;
    if (inside(&(struct range){top, top + own->fence}, address)) return STACK_SMASHED;
    return SIGNALLED;
}

void shrink_thread_stack(void) {
    if (own) madvise(own->bottom, STACK_BYTES, MADV_DONTNEED);
}

/* Only in the device's turn. */
EXPORT void arenad_shrink_stacks(void) {
    pthread_mutex_lock(&pool_lock);
    for (struct stack *stack = pooled_stacks; stack; stack = stack->next)
        madvise(stack->bottom, STACK_BYTES, MADV_DONTNEED);
    pthread_mutex_unlock(&pool_lock);
}
