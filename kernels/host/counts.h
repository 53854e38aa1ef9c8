// What a thread has asked of the driver and its libraries. `tests/suite/gpu/counts.rs` reads it.
#pragma once

#include <algorithm>
#include <cstdint>
#include <utility>

namespace emulator {

struct Counts {
    // Kernels, memsets, copies within a GPU, and calls into cuBLAS, cuDNN, cuFFT, cuRAND and NCCL.
    uint64_t launches;
    // Those that were of candle's kernels.
    uint64_t candle_launches;
    // Bytes.
    uint64_t allocated;
    uint64_t uploads, uploaded, downloads, downloaded;
    // Blocking calls and polls. All those with no new work between them are one wait.
    uint64_t waits;
    uint64_t events;
    // Groups of NCCL's calls, and the calls that reduce.
    uint64_t transfers, reductions;
    // The launches between the start of a transfer and the wait of another stream for it.
    uint64_t overlapped;
    // Those that cuDNN and cuFFT have made.
    uint64_t plans;
};

inline thread_local Counts counts;
inline thread_local bool has_new_work;

inline void count_launch() {
    ++counts.launches;
    has_new_work = true;
}

// The number of launches at the start of a transfer that no event follows yet.
inline thread_local uint64_t transfer_start;

inline void count_transfer() {
    count_launch();
    ++counts.transfers;
    transfer_start = counts.launches;
}

inline void count_overlap(uint64_t start) {
    static thread_local uint64_t counted;
    counts.overlapped += counts.launches - std::max(start, std::exchange(counted, counts.launches));
}

inline void count_wait() {
    counts.waits += has_new_work;
    has_new_work = false;
}

}  // namespace emulator
