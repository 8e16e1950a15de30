/* Lends a process to test_arm.py, which has no Python for Arm. One line in, one line out, with numbers in hex:
 *
 *     call NAME WORD...    calls a function of libc or of a library opened with RTLD_GLOBAL, and prints its result
 *     start NAME WORD...   does so on the long-lived thread that stands for the device's
 *     busy                 whether that call is still under way
 *     put ADDRESS BYTES    writes to memory
 *     get ADDRESS COUNT    reads it
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <pthread.h>
#include <semaphore.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

typedef unsigned long word;

struct call {
    word (*function)(word, word, word, word, word, word);
    word words[6];
};

static struct call started;
static sem_t has_work;
static atomic_int busy;

/* qemu goes on taking 4 KiB pieces whatever page size it reports, so these hold the guard to a real kernel's rule. */
static int on_whole_pages(long number, void *start, size_t size, int flags) {
    word page = getpagesize();
    if ((word)start % page) return errno = EINVAL, -1;
    return syscall(number, start, (size + page - 1) / page * page, flags);
}

int mprotect(void *start, size_t size, int access) { return on_whole_pages(SYS_mprotect, start, size, access); }
int madvise(void *start, size_t size, int advice) { return on_whole_pages(SYS_madvise, start, size, advice); }
int munmap(void *start, size_t size) { return on_whole_pages(SYS_munmap, start, size, 0); }

static char *next_token(void) { return strtok(NULL, " \n"); }

static word next_word(void) {
    const char *token = next_token();
    return token ? strtoul(token, NULL, 16) : 0;
}

static struct call read_call(void) {
    struct call call = {.function = dlsym(RTLD_DEFAULT, next_token())};
    if (!call.function) {
        fprintf(stderr, "%s\n", dlerror());
        exit(2);
    }
    for (int i = 0; i < 6; i++) call.words[i] = next_word();
    return call;
}

static word perform(struct call c) {
    return c.function(c.words[0], c.words[1], c.words[2], c.words[3], c.words[4], c.words[5]);
}

static void *serve_device(void *unused) {
    for (;;) {
        if (sem_wait(&has_work)) continue;
        perform(started);
        busy = 0;
    }
    return unused;
}

int main(void) {
    setrlimit(RLIMIT_CORE, &(struct rlimit){0, 0});
    sem_init(&has_work, 0, 0);
    pthread_t device;
    pthread_create(&device, NULL, serve_device, NULL);

    char *line = NULL;
    size_t room = 0;
    while (getline(&line, &room, stdin) > 0) {
        const char *verb = strtok(line, " \n");
        if (!strcmp(verb, "call")) {
            printf("%lx", perform(read_call()));
        } else if (!strcmp(verb, "start")) {
            started = read_call();
            busy = 1;
            sem_post(&has_work);
        } else if (!strcmp(verb, "busy")) {
            printf("%d", busy);
        } else if (!strcmp(verb, "put")) {
            unsigned char *at = (unsigned char *)next_word();
            for (const char *hex = next_token(); *hex; hex += 2) *at++ = strtoul((char[]){hex[0], hex[1], 0}, NULL, 16);
        } else if (!strcmp(verb, "get")) {
            const unsigned char *at = (unsigned char *)next_word();
            for (word count = next_word(); count--;) printf("%02x", *at++);
        }
        putchar('\n');
        fflush(stdout);
    }
}
