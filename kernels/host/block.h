// Runs the threads of a block on the CPU, one at a time and in a seeded order.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include <vector_types.h>

extern thread_local uint3 threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {

[[noreturn]] void die(const std::string& reason);

// `line` names the call, which all threads that take part must make.
void sync_block(int line);
// Gives the value of each lane, once all have brought theirs.
const uint64_t* exchange(uint64_t value, int line);

// What a kernel gets unasked, and what every GPU allows.
constexpr size_t DEFAULT_SHARED = 48 << 10, MOST_SHARED = 64 << 10;

struct Kernel {
    const char* name;
    bool is_candles;
    std::vector<size_t> parameter_sizes;
    std::function<void(void* const* parameters)> body;
    std::shared_ptr<std::atomic<bool>> has_run = std::make_shared<std::atomic<bool>>();
    std::shared_ptr<std::atomic<size_t>> most_shared = std::make_shared<std::atomic<size_t>>(DEFAULT_SHARED);
};

void add(Kernel kernel);
const Kernel* find(const char* name);
void run(const Kernel& kernel, void* const* parameters, uint3 grid, uint3 block, size_t shared);

}  // namespace emulator
