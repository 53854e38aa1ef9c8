#include "block.h"

#include <sanitizer/asan_interface.h>
#include <sys/mman.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>
#include <string_view>

thread_local uint3 threadIdx, blockIdx, blockDim, gridDim;

// The `extern __shared__` arrays of our kernels and of candle's.
alignas(16) thread_local uint64_t on_chip[emulator::MOST_SHARED / 8];
extern thread_local int dst_row[] __attribute__((alias("on_chip")));

// Leaves this stack, whose top goes to `from`, for another. x86-64 only. swapcontext would make a
// system call each time.
extern "C" void switch_stacks(void** from, void* to);
asm(R"(
    .text
switch_stacks:
    push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
    mov %rsp, (%rdi)
    mov %rsi, %rsp
    pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
    pop %rax
    jmp *%rax
)");

namespace emulator {
namespace {

constexpr size_t STACK = (32 << 10) + 192, MOST_THREADS = 1024, LANES = 32;

struct Thread {
    uint3 index;
    char* stack;
    void* top;
};

// Where threads wait for each other.
struct Meeting {
    std::vector<uint32_t> waiting;
    int line;
};

struct Warp : Meeting {
    // Two sets, as a lane may bring its next value while others still read the last.
    uint64_t values[2][LANES];
    int turn;
};

class Block {
  public:
    Block() {
        memory = (char*)mmap(nullptr, STACK * MOST_THREADS, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        if (memory == MAP_FAILED) die("no memory for stacks");
        for (size_t slot = MOST_THREADS; slot > 0; --slot) stacks.push_back(memory + slot * STACK);
        const char* seed = getenv("EMULATOR_SEED");
        state = seed ? strtoull(seed, nullptr, 10) : 0;
    }

    ~Block() { munmap(memory, STACK * MOST_THREADS); }

    void run() {
        count = alive = blockDim.x * blockDim.y * blockDim.z;
        for (uint32_t id = 0; id < count; ++id) {
            threads[id] = {{id % blockDim.x, id / blockDim.x % blockDim.y, id / blockDim.x / blockDim.y}, nullptr, nullptr};
            barrier.waiting.push_back(id);
        }
        // Either any thread may be next, or one warp runs as far ahead of the others as it can.
        racing = below(2);
        release(barrier);
        while (!ready.empty()) {
            if (!racing) std::swap(ready[below(ready.size())], ready.back());
            current = ready.back();
            ready.pop_back();
            resume(threads[current]);
        }
        if (alive > 0) fail("some threads wait for others that never come");
    }

    void sync(int line) {
        arrive(barrier, line, alive);
    }

    const uint64_t* exchange(uint64_t value, int line) {
        Warp& warp = warps[current / LANES];
        const size_t lanes = std::min(LANES, count - current / LANES * LANES);
        uint64_t* values = warp.values[warp.turn];
        values[current % LANES] = value;
        if (warp.waiting.size() + 1 == lanes) warp.turn ^= 1;
        arrive(warp, line, lanes);
        return values;
    }

    size_t below(size_t limit) {
        state = state * 6364136223846793005 + 1442695040888963407;
        return (state >> 32) * limit >> 32;
    }

    const Kernel* kernel;
    void* const* parameters;

  private:
    static void start();

    void resume(Thread& thread) {
        if (!thread.stack) {
            thread.stack = stacks.back();
            stacks.pop_back();
            // Six registers, the entry point, and the slot of a return address.
            thread.top = (void**)thread.stack - 8;
            ((void**)thread.top)[6] = (void*)start;
        }
        threadIdx = thread.index;
        switch_stacks(&scheduler, thread.top);
    }

    void arrive(Meeting& meeting, int line, size_t expected) {
        if (!meeting.waiting.empty() && meeting.line != line) {
            fail("threads meet at lines " + std::to_string(meeting.line) + " and " + std::to_string(line));
        }
        meeting.line = line;
        meeting.waiting.push_back(current);
        if (meeting.waiting.size() == expected) release(meeting);
        switch_stacks(&threads[current].top, scheduler);
    }

    void release(Meeting& meeting) {
        auto& waiting = meeting.waiting;
        for (size_t left = waiting.size(); racing && left > 1; --left) std::swap(waiting[below(left)], waiting[left - 1]);
        ready.insert(ready.end(), waiting.begin(), waiting.end());
        waiting.clear();
    }

    [[noreturn]] void fail(const std::string& reason) { die(std::string(kernel->name) + ": " + reason); }

    Thread threads[MOST_THREADS];
    Warp warps[MOST_THREADS / LANES] = {};
    Meeting barrier;
    std::vector<uint32_t> ready;
    std::vector<char*> stacks;
    char* memory;
    void* scheduler;
    size_t count, alive;
    uint32_t current;
    uint64_t state;
    bool racing;
};

thread_local Block* block;

void Block::start() {
    block->kernel->body(block->parameters);
    // A thread that has ended counts as having come to every barrier.
    if (--block->alive == block->barrier.waiting.size()) block->release(block->barrier);
    Thread& thread = block->threads[block->current];
    block->stacks.push_back(thread.stack);
    switch_stacks(&thread.top, block->scheduler);
}

std::map<std::string_view, Kernel>& kernels() {
    static auto& all = *new std::map<std::string_view, Kernel>;
    return all;
}

// EMULATOR_UNUSED lists those of our kernels that the process has never run.
__attribute__((destructor)) void list_unused() {
    if (!getenv("EMULATOR_UNUSED")) return;
    std::string names;
    for (const auto& [name, kernel] : kernels()) {
        if (!kernel.is_candles && !*kernel.has_run) (names += " ") += name;
    }
    fprintf(stderr, "emulator: unused kernels:%s\n", names.empty() ? " none" : names.c_str());
}

}  // namespace

void die(const std::string& reason) {
    fprintf(stderr, "emulator: %s\n", reason.c_str());
    abort();
}

void sync_block(int line) { block->sync(line); }

const uint64_t* exchange(uint64_t value, int line) { return block->exchange(value, line); }

// Users' kernels are added while others are looked up.
static std::mutex kernels_mutex;

void add(Kernel kernel) {
    std::lock_guard lock(kernels_mutex);
    if (!kernels().emplace(kernel.name, kernel).second) die(std::string("two kernels are called ") + kernel.name);
}

const Kernel* find(const char* name) {
    std::lock_guard lock(kernels_mutex);
    const auto found = kernels().find(name);
    return found == kernels().end() ? nullptr : &found->second;
}

void run(const Kernel& kernel, void* const* parameters, uint3 grid, uint3 threads, size_t shared) {
    *kernel.has_run = true;
    // EMULATOR_KERNEL_FAULT names a kernel that writes nothing.
    static const char* const broken = getenv("EMULATOR_KERNEL_FAULT");
    if (broken && !strcmp(broken, kernel.name)) return;
    thread_local Block own;
    block = &own;
    own.kernel = &kernel;
    own.parameters = parameters;
    gridDim = grid;
    blockDim = threads;
    __asan_poison_memory_region((char*)on_chip + shared, MOST_SHARED - shared);
    const size_t blocks = size_t(grid.x) * grid.y * grid.z, first = own.below(blocks), backward = own.below(2);
    for (size_t step = 0; step < blocks; ++step) {
        const size_t id = (first + (backward ? blocks - step : step)) % blocks;
        blockIdx = {uint32_t(id % grid.x), uint32_t(id / grid.x % grid.y), uint32_t(id / grid.x / grid.y)};
        memset(on_chip, 0xff, shared);
        own.run();
    }
    __asan_unpoison_memory_region(on_chip, MOST_SHARED);
}

}  // namespace emulator
