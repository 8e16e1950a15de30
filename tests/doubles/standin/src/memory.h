// Memory that a kernel can address.
#pragma once
#include <map>
#include <memory>

#include "shared.h"

// Device memory is stored XORed with this, so that pages nobody has touched read as garbage and cost nothing.
constexpr u64 GARBAGE = 0xCDCDCDCDCDCDCDCD;

struct Memory {
    enum Kind { ALLOCATION, PINNED, INTERNAL };  // INTERNAL is a module's variable, or the heap behind malloc
    const Kind kind;
    const u64 size;
    u8* const data;
    u64 address;  // A device address is never used twice, and means nothing on the host.

    Memory(Kind kind, u64 size)
        : kind(kind),
          size(size),
          data((u8*)mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0)) {
        static std::atomic<u64> next = 0x1000'0000'0000;
        constexpr u64 GAP = 2 << 20;
        if (data == MAP_FAILED) throw Failure{2};
        address = kind == PINNED ? u64(data) : next.fetch_add(round_up(size, GAP) + GAP);
        if (kind == PINNED) memset(data, u8(GARBAGE), size);
    }
    Memory(const Memory&) = delete;
    ~Memory() { munmap(data, size); }

    u64 mask() const { return kind == PINNED ? 0 : GARBAGE; }
    u8* at(u64 where) const { return data + (where - address); }
    bool holds(u64 where, u64 bytes) const { return where - address < size && bytes <= size - (where - address); }
};

inline void copy_masked(u8* to, const u8* from, u64 size, u64 mask) {
    u64 done = 0;
    for (u64 word; done + 8 <= size; done += 8) {
        memcpy(&word, from + done, 8);
        word ^= mask;
        memcpy(to + done, &word, 8);
    }
    for (; done < size; done++) to[done] = from[done] ^ mask;
}

// What kernels take with malloc. It belongs to the context, so a kernel that forgets to free leaks until that goes.
struct Heap {
    static constexpr u64 SIZE = 8 << 20;
    u64 address = 0;
    std::map<u64, u64> taken;  // start to end
};
