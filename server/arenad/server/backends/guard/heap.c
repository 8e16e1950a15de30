/* A heap for each library, on pages of its own. It goes when the library does, it is held to the session's quota, and
 * an overrun in it cannot reach the daemon's heap.
 *
 * Small blocks are cut from chunks, in four sizes for each power of two, and are reused through a list for each size.
 * A large block is a region by itself. A block holds: padding for alignment, a header, the data, a canary. */
#include "library.h"
#include <errno.h>
#include <string.h>
#include <unistd.h>

enum {
    LARGE = 4 << 20,
    FIRST_CHUNK = 256 << 10,
    LARGEST_CHUNK = 64 << 20,
    FENCE = 64 << 10,       /* no access, on both sides of a region */
    KEPT_FREE = 64 << 20,   /* so much freed memory is kept for reuse without being charged */
    LARGE_CLASS = 255,
    IN_USE = 0xA110C8,
    FREED = 0xF4EED0,
};
static const uint64_t CANARY = UINT64_C(0xC3A5C85C97CB3127);

struct header {
    uint64_t size;   /* as asked for */
    uint32_t offset; /* from the block's start */
    uint32_t class : 8, state : 24;
};

static unsigned class_of(size_t bytes) {
    if (bytes <= 128) return (bytes - 1) / 16;
    unsigned power = 63 - __builtin_clzll(bytes - 1);
    return 8 + 4 * (power - 7) + ((bytes - 1) >> (power - 2) & 3);
}

static size_t class_bytes(unsigned class) {
    return class < 8 ? 16 * (class + 1) : (size_t)(5 + (class - 8) % 4) << (5 + (class - 8) / 4);
}

/* A free block's link lies behind where a header would be, so that a second free() is still recognised. */
static char **link_of(char *block) { return (char **)(block + sizeof(struct header)); }

static struct library *lock(void) {
    struct library *library = current_library();
    if (!library) misbehaved("used the heap outside any launch");
    while (atomic_exchange_explicit(&library->heap.locked, true, memory_order_acquire)) {
        /* The holder may be gone. */
        if (library->watch.report.termination != FINE && guard_frame) misbehaved("was stopped");
        yield_processor();
    }
    return library;
}

static size_t charge(size_t live, size_t footprint) {
    return footprint > live + KEPT_FREE ? footprint - KEPT_FREE : live;
}

static void unlock(struct library *library) {
    library->usage.charged = charge(library->heap.live, library->heap.footprint);
    atomic_store_explicit(&library->heap.locked, false, memory_order_release);
}

static struct region *region_of(struct heap *heap, const void *address) {
    for (struct region *region = heap->regions; region < heap->regions + heap->region_count; region++)
        if ((word)address - (word)region->start < region->size) return region;
    return NULL;
}

static char *add_region(struct heap *heap, size_t size) {
    if (heap->region_count == MAX_REGIONS) return NULL;
    char *start = map_fenced(size, FENCE);
    if (start) heap->regions[heap->region_count++] = (struct region){start, size, false};
    return start;
}

static void drop_region(struct heap *heap, struct region *region) {
    unmap_fenced(region->start, region->size, FENCE);
    heap->footprint -= region->size;
    *region = heap->regions[--heap->region_count];
}

void release_heap(struct heap *heap) {
    while (heap->region_count) drop_region(heap, heap->regions);
}

static bool fits(struct library *library, size_t bytes, bool fresh) {
    const struct heap *heap = &library->heap;
    return charge(heap->live + bytes, heap->footprint + (fresh ? bytes : 0)) <= library->usage.limit;
}

struct block {
    char *start;
    size_t bytes;
    bool fresh; /* still all zeros */
};

static struct block take_large(struct library *library, size_t bytes) {
    struct heap *heap = &library->heap;
    bytes = (bytes + FENCE - 1) / FENCE * FENCE;
    for (int i = heap->region_count - 1; i >= 0; i--) {
        struct region *region = &heap->regions[i];
        if (region->spare && region->size >= bytes && region->size / 2 <= bytes && fits(library, region->size, false)) {
            region->spare = false;
            return (struct block){region->start, region->size, false};
        }
    }
    for (int i = heap->region_count - 1; i >= 0 && heap->footprint > heap->live + KEPT_FREE / 2; i--)
        if (heap->regions[i].spare) drop_region(heap, &heap->regions[i]);
    return (struct block){fits(library, bytes, true) ? add_region(heap, bytes) : NULL, bytes, true};
}

static struct block take_small(struct library *library, unsigned class) {
    struct heap *heap = &library->heap;
    struct block block = {heap->free_blocks[class], class_bytes(class), !heap->free_blocks[class]};
    if (!fits(library, block.bytes, block.fresh)) return (struct block){0};
    if (!block.fresh) {
        char *next = *link_of(block.start);
        if (next && !region_of(heap, next)) misbehaved("wrote to memory that it had freed, or past a block from malloc");
        heap->free_blocks[class] = next;
        return block;
    }
    if ((size_t)(heap->end - heap->next) < block.bytes) {
        size_t size = !heap->chunk_bytes ? FIRST_CHUNK : heap->chunk_bytes < LARGEST_CHUNK ? 2 * heap->chunk_bytes : LARGEST_CHUNK;
        while (size < block.bytes) size *= 2;
        char *chunk = add_region(heap, size);
        if (!chunk) return (struct block){0};
        heap->next = chunk, heap->end = chunk + size, heap->chunk_bytes = size;
    }
    block.start = heap->next;
    heap->next += block.bytes;
    return block;
}

static void *allocate(size_t size, size_t alignment, bool zeroed) {
    if (alignment & (alignment - 1) || alignment > 1 << 30) return errno = EINVAL, NULL;
    if (alignment < sizeof(struct header)) alignment = sizeof(struct header);
    size_t bytes = size + alignment + sizeof CANARY;
    unsigned class = size > LARGE || bytes > LARGE ? LARGE_CLASS : class_of(bytes);

    struct library *library = lock();
    struct block block = size > SIZE_MAX / 4    ? (struct block){0}
                         : class == LARGE_CLASS ? take_large(library, bytes)
                                                : take_small(library, class);
    if (block.start) {
        library->heap.live += block.bytes;
        library->heap.footprint += block.fresh ? block.bytes : 0;
    } else if (!library->usage.refused) {
        library->usage.refused = size ? size : 1;
    }
    unlock(library);
    if (!block.start) return errno = ENOMEM, NULL;

    char *data = (char *)(((word)block.start + sizeof(struct header) + alignment - 1) & -alignment);
    struct header *header = (struct header *)data - 1;
    *header = (struct header){size, (char *)header - block.start, class, IN_USE};
    if (zeroed && !block.fresh) memset(data, 0, size);
    memcpy(data + size, &CANARY, sizeof CANARY);
    return data;
}

/* With the lock held. A library that has misbehaved never runs again, so nothing needs to unlock it. */
static struct header *header_of(struct heap *heap, void *data, struct region **found) {
    struct header *header = (struct header *)data - 1;
    struct region *region = *found = region_of(heap, header);
    if (!region || (word)data % sizeof *header) misbehaved("freed a pointer that malloc did not return");
    if (header->state == FREED) misbehaved("freed a block twice");
    size_t before = (char *)header - region->start, after = region->start + region->size - (char *)data;
    if (header->state != IN_USE || header->offset > before || after < sizeof CANARY || header->size > after - sizeof CANARY ||
        (header->class >= SIZE_CLASSES && header->class != LARGE_CLASS))
        misbehaved("freed a pointer that malloc did not return, or wrote just before a block from malloc");
    if (memcmp((char *)data + header->size, &CANARY, sizeof CANARY))
        misbehaved("wrote past the end of a block of %llu bytes from malloc", (unsigned long long)header->size);
    return header;
}

static void on_free(void *data) {
    if (!data) return;
    struct library *library = lock();
    struct heap *heap = &library->heap;
    struct region *region;
    struct header *header = header_of(heap, data, &region);
    header->state = FREED;
    if (header->class == LARGE_CLASS) {
        heap->live -= region->size;
        region->spare = true;
        if (heap->footprint > heap->live + KEPT_FREE) drop_region(heap, region);
    } else {
        unsigned class = header->class;
        char *block = (char *)header - header->offset;
        heap->live -= class_bytes(class);
        *link_of(block) = heap->free_blocks[class];
        heap->free_blocks[class] = block;
    }
    unlock(library);
}

void *heap_allocate(size_t size, size_t alignment) { return allocate(size, alignment, false); }
void heap_free(void *data) { on_free(data); }

static size_t on_usable_size(void *data) {
    if (!data) return 0;
    struct library *library = lock();
    struct region *region;
    size_t size = header_of(&library->heap, data, &region)->size;
    unlock(library);
    return size;
}

static size_t product(size_t count, size_t size) { return size && count > SIZE_MAX / size ? SIZE_MAX : count * size; }

static void *on_malloc(size_t size) { return allocate(size, 0, false); }
static void *on_calloc(size_t count, size_t size) { return allocate(product(count, size), 0, true); }

/* Grows or shrinks a block where it lies, if it has the room. Else growing by small steps would be quadratic. */
static bool resize(void *data, size_t size) {
    struct library *library = lock();
    struct region *region;
    struct header *header = header_of(&library->heap, data, &region);
    size_t bytes = header->class == LARGE_CLASS ? region->size : class_bytes(header->class);
    size_t room = bytes - header->offset - sizeof *header - sizeof CANARY;
    bool in_place = size <= room && size >= room / 2;
    if (in_place) memcpy((char *)data + (header->size = size), &CANARY, sizeof CANARY);
    unlock(library);
    return in_place;
}

static void *on_aligned_realloc(void *data, size_t size, size_t alignment) {
    if (!data) return allocate(size, alignment, false);
    if (!size) return on_free(data), NULL;
    if (resize(data, size)) return data;
    size_t kept = on_usable_size(data);
    void *moved = allocate(size, alignment, false);
    if (moved) {
        memcpy(moved, data, kept < size ? kept : size);
        on_free(data);
    }
    return moved;
}

static void *on_realloc(void *data, size_t size) { return on_aligned_realloc(data, size, 0); }

static char *on_strndup(const char *text, size_t most) {
    size_t length = strnlen(text, most);
    char *copy = on_calloc(length + 1, 1);
    return copy ? memcpy(copy, text, length) : NULL;
}

static char *on_strdup(const char *text) { return on_strndup(text, strlen(text)); }

#ifdef _WIN32
static void *on_aligned_malloc(size_t size, size_t alignment) { return allocate(size, alignment, false); }

/* Here `new` is always linked in, and calls malloc. */
void redirect_heap(struct library *library, bool with_new) {
    static const struct redirect c[] = {
        {"malloc", on_malloc}, {"calloc", on_calloc}, {"realloc", on_realloc}, {"free", on_free},
        {"_msize", on_usable_size}, {"_strdup", on_strdup}, {"strdup", on_strdup},
        {"_aligned_malloc", on_aligned_malloc}, {"_aligned_realloc", on_aligned_realloc}, {"_aligned_free", on_free},
    };
    (void)with_new;
    redirect_imports(library->image, c, COUNT(c));
}
#else
static void *on_memalign(size_t alignment, size_t size) { return allocate(size, alignment, false); }
static void *on_valloc(size_t size) { return allocate(size, getpagesize(), false); }
static void *on_reallocarray(void *data, size_t count, size_t size) { return on_realloc(data, product(count, size)); }

static int on_posix_memalign(void **result, size_t alignment, size_t size) {
    void *data = allocate(size, alignment, false);
    if (!data) return errno;
    *result = data;
    return 0;
}

static void *on_aligned_new(size_t size, size_t alignment) {
    void *data = allocate(size, alignment, false);
    if (!data) misbehaved("could not get memory for `new`");
    return data;
}

static void *on_new(size_t size) { return on_aligned_new(size, 0); }
static void *on_aligned_new_nothrow(size_t size, size_t alignment) { return allocate(size, alignment, false); }

void redirect_heap(struct library *library, bool with_new) {
#define NEW(suffix, to) {"_Znwm" suffix, to}, {"_Znam" suffix, to}
#define DELETE(suffix) {"_ZdlPv" suffix, on_free}, {"_ZdaPv" suffix, on_free}
    static const struct redirect c[] = {
        {"malloc", on_malloc}, {"calloc", on_calloc}, {"realloc", on_realloc}, {"reallocarray", on_reallocarray},
        {"free", on_free}, {"malloc_usable_size", on_usable_size}, {"strdup", on_strdup}, {"strndup", on_strndup},
        {"memalign", on_memalign}, {"aligned_alloc", on_memalign}, {"posix_memalign", on_posix_memalign},
        {"valloc", on_valloc},
    };
    static const struct redirect cxx[] = {
        NEW("", on_new), NEW("RKSt9nothrow_t", on_malloc),
        NEW("St11align_val_t", on_aligned_new), NEW("St11align_val_tRKSt9nothrow_t", on_aligned_new_nothrow),
        DELETE(""), DELETE("m"), DELETE("RKSt9nothrow_t"),
        DELETE("St11align_val_t"), DELETE("mSt11align_val_t"), DELETE("St11align_val_tRKSt9nothrow_t"),
    };
    redirect_imports(library->image, c, COUNT(c));
    if (with_new) redirect_imports(library->image, cxx, COUNT(cxx));
}
#endif
