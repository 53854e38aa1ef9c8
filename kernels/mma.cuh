// The warp's matrix instructions, for 16-bit floats. `host/mma.h` has them for the emulator.
#pragma once

#include "number.cuh"

#if __CUDA_ARCH__ >= 800
template <class T> constexpr bool ON_TENSOR_CORES = sizeof(T) == 2;
#else
template <class T> constexpr bool ON_TENSOR_CORES = false;
#endif

#ifdef __CUDACC__
// Four 8 × 8 matrices from shared memory. Each lane names one of their rows.
template <bool TRANSPOSES> __device__ void ldmatrix(u32 (&to)[4], const void* row) {
    const u32 from = __cvta_generic_to_shared(row);
#define LDMATRIX(order)                                                                   \
    asm volatile("ldmatrix.sync.aligned.m8n8.x4" order ".shared.b16 {%0, %1, %2, %3}, [%4];" \
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])                     \
                 : "r"(from)                                                              \
                 : "memory")
    if constexpr (TRANSPOSES) LDMATRIX(".trans");
    else LDMATRIX("");
}

// Adds the product of 16 × 16 and 16 × 8.
template <class T> __device__ void mma(float (&sums)[4], const u32 (&a)[4], u32 b0, u32 b1) {
#define MMA(type)                                                                         \
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 "           \
                 "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"        \
                 : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])             \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
    if constexpr (std::is_same_v<T, bf16>) MMA("bf16");
    else MMA("f16");
}
#endif

// Two numbers, rounded, as one register of an operand.
template <class T> __device__ u32 pair_of(float low, float high) {
    u32 word;
    if constexpr (std::is_same_v<T, bf16>) {
        const __nv_bfloat162_raw pair = __floats2bfloat162_rn(low, high);
        word = pair.x | u32(pair.y) << 16;
    } else {
        const __half2_raw pair = __floats2half2_rn(low, high);
        word = pair.x | u32(pair.y) << 16;
    }
    return word;
}
