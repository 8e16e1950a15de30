/* Gets between PoCL and its kernels.
 *
 * PoCL looks each compiled kernel up with dlsym("..._workgroup"), keeps the pointer, and calls it for every
 * work-group. It is handed a numbered stub instead, which calls pocl_work_group(). When a kernel is stopped, PoCL sees
 * its work-groups return, so its queues and threads stay usable. One launch runs at a time. */
#include "guard.h"
#include <dlfcn.h>
#include <math.h>
#include <pthread.h>
#include <string.h>

static struct watch watch = {.armed = true};

static pthread_mutex_t slots_lock = PTHREAD_MUTEX_INITIALIZER; /* guards changes to slots and slots_used */
static struct slot {
    entry function;
    struct range text;
    void *library;
    int lookups;
} slots[POCL_SLOTS];
static int slots_used = 1; /* The first is for measuring the guard itself. */

__attribute__((used)) void pocl_work_group(word a, word b, word x, word y, word z, unsigned index) {
    const struct slot *slot = &slots[index];
    if (atomic_load_explicit(&watch.text, memory_order_relaxed) != &slot->text) watch.text = &slot->text;
    guard_run(&watch, slot->function, a, b, x, y, z, true);
}

/* Where a kernel must reach undefined behaviour, LLVM emits no code for it at all, not even a return. */
static bool is_empty(const void *function) {
#ifdef __GLIBC__
    Dl_info place;
    const ElfW(Sym) *symbol = NULL;
    return dladdr1(function, &place, (void **)&symbol, RTLD_DL_SYMENT) && place.dli_saddr == function && symbol &&
           !symbol->st_size;
#else
    return (void)function, false;
#endif
}

static void report_empty(void) {
    misbehaved("was compiled to nothing, since it always has undefined behaviour, such as using a null pointer or an "
               "uninitialised one");
}

static void *look_up(void *library, const char *name) {
    static const char suffix[] = "_workgroup";
    void *function = dlsym(library, name);
    size_t length = strlen(name);
    struct range text;
    if (!function || length < strlen(suffix) || strcmp(name + length - strlen(suffix), suffix) ||
        !find_text(function, &text))
        return function;
    if (is_empty(function)) function = report_empty;

    pthread_mutex_lock(&slots_lock);
    int index = -1;
    for (int i = 1; i < slots_used; i++) {
        if (slots[i].lookups && slots[i].function == (entry)function && slots[i].library == library) {
            index = i;
            break;
        }
        if (!slots[i].lookups && index < 0) index = i;
    }
    if (index < 0 && slots_used < POCL_SLOTS) index = slots_used++;
    if (index >= 0) slots[index] = (struct slot){(entry)function, text, library, slots[index].lookups + 1};
    pthread_mutex_unlock(&slots_lock);
    return index < 0 ? function : (void *)pocl_stubs[index]; /* With no slot left, the kernel runs unguarded. */
}

static int close_library(void *library) {
    pthread_mutex_lock(&slots_lock);
    for (int i = 0; i < slots_used; i++)
        if (slots[i].library == library && slots[i].lookups) slots[i].lookups--;
    pthread_mutex_unlock(&slots_lock);
    return dlclose(library);
}

/* Call it before PoCL has run any kernel. Returns null if PoCL is not loaded, or has no dlsym to redirect. */
EXPORT struct watch *arenad_pocl_attach(void) {
    struct link_map *image;
    int patched = 0;
    if (dlinfo(dlopen(NULL, RTLD_LAZY), RTLD_DI_LINKMAP, &image)) return NULL;
    for (; image; image = image->l_next)
        if (strstr(image->l_name, "libpocl")) {
            patched += redirect_imports(image, &(struct redirect){"dlsym", look_up}, 1);
            redirect_imports(image, &(struct redirect){"dlclose", close_library}, 1);
        }
    return patched ? &watch : NULL;
}

static void empty_group(word a, word b, word x, word y, word z) { __asm__ volatile("" : : "r"(a + b + x + y + z)); }

static double time_calls(entry function) {
    enum { CALLS = 4000 };
    entry volatile opaque = function;
    uint64_t began = nanoseconds();
    for (word i = 0; i < CALLS; i++) opaque(0, 0, i, 0, 0);
    return (double)(nanoseconds() - began) / CALLS;
}

/* The nanoseconds that the guard adds to each work-group, so that they can be taken off a kernel's time. Only while
 * no launch is under way. The best of many tries, since anything else that the machine does only adds. */
EXPORT double arenad_pocl_overhead(void) {
    slots[0].function = empty_group;
    double bare = 1e9, guarded = 1e9;
    for (int try = 0; try < 50; try++) {
        bare = fmin(bare, time_calls(empty_group));
        guarded = fmin(guarded, time_calls((entry)pocl_stubs[0]));
    }
    watch.text = NULL;
    return fmax(guarded - bare, 0);
}

EXPORT void arenad_pocl_stop(void) {
    decide(&watch, STOPPED);
    halt(&watch);
}

/* After a launch has ended. Copies its report out, and makes ready for the next. */
EXPORT void arenad_pocl_finish(struct report *report) {
    memcpy(report, &watch.report, sizeof *report);
    if (watch.report.verdict != FINE) allow_text(&watch);
    memset(&watch.report, 0, sizeof watch.report);
    watch.text = NULL;
}
