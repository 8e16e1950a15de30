/* Stands in for PoCL, as far as the guard can see it: it finds a kernel with dlsym and calls it for each work-group. */
#include <dlfcn.h>

typedef unsigned long word;
typedef void (*work_group)(word *arguments, word context, word x, word y, word z);

work_group pocl_find(void *library, const char *name) { return (work_group)dlsym(library, name); }

void pocl_run(work_group kernel, word *arguments, word groups, word *returned) {
    for (word x = 0; x < groups; x++) {
        kernel(arguments, 1000, x, 20, 300);
        ++*returned;
    }
}
