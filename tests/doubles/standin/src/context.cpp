#include "context.h"

#include <csignal>

namespace {
constexpr int OUT_OF_MEMORY = 2, CONTEXT_IS_DESTROYED = 709;

i64 cost(const Memory& block) { return block.kind == Memory::PINNED ? 0 : round_up(block.size, 512); }

void count(const Memory& block, int sign) {
    Ledger& ledger = *driver.ledger;
    if (block.kind == Memory::ALLOCATION) ledger.allocations += sign, ledger.bytes += sign * block.size;
    if (block.kind == Memory::PINNED) ledger.pinned_buffers += sign, ledger.pinned_bytes += sign * block.size;
    ledger.peak_pinned_bytes = std::max<i64>(ledger.peak_pinned_bytes, ledger.pinned_bytes);
}

void poison(Context& context, int code) {
    int healthy = 0;
    driver.ledger->faults++;
    if (context.error.compare_exchange_strong(healthy, code) && settings().sticky == STICKY_IN_PROCESS)
        driver.lasting_error[context.gpu] = code;
}
}  // namespace

Context::Context(int ordinal, int gpu) : ordinal(ordinal), gpu(gpu) {
    if (int code = driver.lasting_error[gpu]) throw Failure{code};
    if (settings().context_bytes > free_bytes(gpu)) throw Failure{OUT_OF_MEMORY};
    charge(settings().context_bytes);
    for (auto kind : {Work::KERNEL, Work::COPY}) engines[kind] = std::thread([this, kind] { run_engine(kind); });
    driver.ledger->contexts++;
    driver.ledger->contexts_created++;
}

void Context::close(Lock& lock) {
    drain(lock, EVERY_STREAM, ~0ull);
    closing = true;
    driver.changed.notify_all();
    lock.unlock();
    for (std::thread& engine : engines) engine.join();
    lock.lock();
    while (!memory.empty()) release(memory.begin()->first);
    charge(-charged);
    Ledger& ledger = *driver.ledger;
    for (auto& [handle, stream] : streams) ledger.streams -= handle && !stream.destroyed;
    ledger.events -= events.size();
    ledger.modules -= modules.size();
    ledger.contexts--;
}

void Context::charge(i64 bytes) {
    charged += bytes;
    driver.ledger->charged[gpu] += bytes;
}

// There is a stack for each thread that could be resident. Those of the default size are part of the context's cost.
void Context::resize_stacks(u32 bytes) {
    i64 each = i64(std::max(bytes, DEFAULT_STACK_BYTES)) - std::max(stack_bytes, DEFAULT_STACK_BYTES);
    i64 more = each * MULTIPROCESSORS * THREADS_A_MULTIPROCESSOR;
    if (more > free_bytes(gpu)) throw Failure{OUT_OF_MEMORY};
    charge(more);
    stack_bytes = bytes;
}

void Context::adopt(const std::shared_ptr<Memory>& block) {
    memory[block->address] = block;
    charge(cost(*block));
    count(*block, 1);
}

void Context::release(u64 address) {
    Memory& block = *memory.at(address);
    i64 leak = block.kind == Memory::ALLOCATION ? i64(settings().leak) : i64(NO_LEAK);
    if (leak == NO_LEAK) charge(-cost(block));
    if (leak == LEAK_IN_PROCESS) charged -= cost(block);
    count(block, -1);
    memory.erase(address);
}

std::shared_ptr<Memory> Context::memory_at(u64 address) {
    auto after = memory.upper_bound(address);
    return after != memory.begin() && (--after)->second->holds(address, 1) ? after->second : nullptr;
}

void Context::check() {
    if (!error && settings().inject_error)
        if (int code = settings().inject_error.exchange(0)) poison(*this, code);
    if (int code = driver.lasting_error[gpu]) poison(*this, code);
    if (error) throw Failure{error};
}

u64 Context::enqueue(u64 stream, Work work) {
    u64 number = work.number = ++driver.last_number;
    streams.at(stream).queue.push_back(std::move(work));
    advance();
    return number;
}

void Context::enqueue(u64 stream, std::shared_ptr<Launch> launch) {
    launch->heap = &heap;
    launch->ledger = driver.ledger;
    launch->check = [this] { check(); };
    driver.ledger->launches++;
    auto perform = [this, launch] {
        Lock lock(driver.mutex);
        for (auto& [address, block] : memory) launch->memory.push_back(block);
        lock.unlock();
        try {
            run(*launch);
        } catch (Failure failure) {
            poison(*this, failure.code);
        }
        lock.lock();
        if (printed.size() < 1 << 20) printed += launch->printed;
    };
    enqueue(stream, {Work::KERNEL, perform});
}

bool Context::finished(u64 handle, u64 number) {
    for (auto& [other, stream] : streams) {
        bool counts = handle == EVERY_STREAM || handle == other || (!handle && stream.blocking);
        if (counts && !stream.queue.empty() && stream.queue.front().number <= number) return false;
    }
    return true;
}

void Context::drain(Lock& lock, u64 stream, u64 number) {
    driver.changed.wait(lock, [&] { return finished(stream, number); });
    fwrite(printed.data(), 1, printed.size(), stdout);
    std::string().swap(printed);
}

void Context::wait(Lock& lock, u64 stream, u64 number) {
    drain(lock, stream, number ?: driver.last_number);
    if (closing) throw Failure{CONTEXT_IS_DESTROYED};
    check();
}

// The default stream and the streams made without NON_BLOCKING wait for each other's earlier work.
bool Context::may_start(u64 handle, Work::Kind kind) {
    Stream& stream = streams.at(handle);
    if (stream.queue.empty() || stream.queue.front().kind != kind || stream.queue.front().started) return false;
    u64 earlier = stream.queue.front().number - 1;
    if (!handle) return finished(0, earlier);
    auto& default_queue = streams.at(0).queue;
    return !stream.blocking || default_queue.empty() || default_queue.front().number > earlier;
}

// Does all that needs no engine: stamps events, drops a failed context's work and forgets destroyed streams.
void Context::advance() {
    for (bool moved = true; moved;) {
        moved = false;
        for (auto& [handle, stream] : streams)
            while (!stream.queue.empty() && (error ? !stream.queue.front().started : may_start(handle, Work::MARK))) {
                if (stream.queue.front().kind == Work::MARK) stream.queue.front().perform();
                stream.queue.pop_front();
                moved = true;
            }
    }
    std::erase_if(streams, [](auto& entry) { return entry.second.destroyed && entry.second.queue.empty(); });
    driver.changed.notify_all();
}

void Context::run_engine(Work::Kind kind) {
    sigset_t signals;
    sigfillset(&signals);
    pthread_sigmask(SIG_BLOCK, &signals, nullptr);
    for (Lock lock(driver.mutex); !closing;) {
        Stream* next = nullptr;
        for (auto& [handle, stream] : streams)
            if (may_start(handle, kind) && (!next || stream.queue.front().number < next->queue.front().number))
                next = &stream;
        if (!next || (kind == Work::KERNEL && driver.busy[gpu])) {
            driver.changed.wait(lock);
            continue;
        }
        Work& work = next->queue.front();
        work.started = true;
        if (kind == Work::KERNEL) driver.busy[gpu] = true, driver.ledger->running_kernels++;
        lock.unlock();
        work.perform();
        lock.lock();
        if (kind == Work::KERNEL) driver.busy[gpu] = false, driver.ledger->running_kernels--;
        next->queue.pop_front();
        advance();
    }
}
