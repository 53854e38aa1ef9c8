// `ldmatrix` and `mma.m16n8k16`, by the layouts in NVIDIA's manual of PTX. It numbers a lane's *group*
// `lane / 4`, and its place in that `lane % 4`.
#pragma once

#include <cstring>

#include "block.h"

template <bool TRANSPOSES> void ldmatrix(uint32_t (&to)[4], const void* row, int line = __builtin_LINE()) {
    if (uintptr_t(row) % 16 != 0) emulator::die("a row of ldmatrix is not aligned");
    const uint64_t* rows = emulator::exchange(uintptr_t(row), line);
    const unsigned group = threadIdx.x % 32 / 4, place = threadIdx.x % 4;
    for (unsigned matrix = 0; matrix < 4; ++matrix) {
        const auto element = [&](unsigned column) -> uint32_t {
            return ((const uint16_t*)rows[8 * matrix + (TRANSPOSES ? column : group)])[TRANSPOSES ? group : column];
        };
        to[matrix] = element(2 * place) | element(2 * place + 1) << 16;
    }
}

template <class T> void mma(float (&sums)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1, int line = __builtin_LINE()) {
    const unsigned group = threadIdx.x % 32 / 4, place = threadIdx.x % 4;
    // A line of 16 lies with a group. Each lane has two neighbors in either half of it.
    const auto read = [](float (&values)[16], const uint64_t* lanes, unsigned group) {
        for (unsigned k = 0; k < 16; ++k) {
            T value;
            memcpy((void*)&value, (const char*)&lanes[4 * group + k % 8 / 2] + 2 * (k % 2 + k / 8 * 2), 2);
            values[k] = value;
        }
    };
    float rows[2][16], columns[2][16];
    for (unsigned half = 0; half < 2; ++half) read(rows[half], emulator::exchange(a[half] | uint64_t(a[half + 2]) << 32, line), group);
    const uint64_t* of_b = emulator::exchange(b0 | uint64_t(b1) << 32, line);
    for (unsigned next = 0; next < 2; ++next) read(columns[next], of_b, 2 * place + next);
    for (unsigned at = 0; at < 4; ++at) {
        for (unsigned k = 0; k < 16; ++k) sums[at] += rows[at / 2][k] * columns[at % 2][k];
    }
}
