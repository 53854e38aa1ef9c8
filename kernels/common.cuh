// A kernel is a struct: its fields are the arguments, and `run` is the body. Every field is one or
// more 8-byte words, which the Rust side passes in the same order.
#pragma once

#include <math.h>
#include <stdint.h>

using u8 = uint8_t;
using u16 = uint16_t;
using u32 = uint32_t;
using u64 = uint64_t;
using i64 = int64_t;

#define KERNEL(name, ...) \
    extern "C" __global__ void name(const __grid_constant__ __VA_ARGS__ kernel) { kernel.run(); }

#define REAL_KERNELS(name, Kernel) KERNEL(name##_f32, Kernel<float>) KERNEL(name##_f64, Kernel<double>)

constexpr u32 LANES = 32;
constexpr u32 ALL_LANES = 0xffffffff;
// The warps of every block.
constexpr u32 WARPS = 4;

__device__ inline i64 thread_index() { return i64(blockIdx.x) * blockDim.x + threadIdx.x; }
__device__ inline i64 warp_index() { return thread_index() / LANES; }
__device__ inline u32 lane() { return threadIdx.x % LANES; }
__device__ inline u32 warp() { return threadIdx.x / LANES; }

template <class T> __device__ T lesser(T a, T b) { return b < a ? b : a; }

// Gives every lane the fold of all lanes' values.
template <class T, class Fold> __device__ T across_warp(T value, Fold fold) {
    for (u32 step = LANES / 2; step > 0; step /= 2) {
        value = fold(value, __shfl_xor_sync(ALL_LANES, value, step));
    }
    return value;
}

// These two ignore NaN.
template <class T> __device__ T warp_low(T value) {
    return across_warp(value, [](T a, T b) { return fmin(a, b); });
}

template <class T> __device__ T warp_high(T value) {
    return across_warp(value, [](T a, T b) { return fmax(a, b); });
}

__device__ inline u32 warp_least(u32 value) {
#if __CUDA_ARCH__ >= 800
    return __reduce_min_sync(ALL_LANES, value);
#else
    return across_warp(value, [](u32 a, u32 b) { return lesser(a, b); });
#endif
}
