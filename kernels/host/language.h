// What a `.cu` file expects from nvcc, as far as our kernels and candle's use it.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>
#include <math.h>
#include <vector_functions.h>

#include <algorithm>
#include <cassert>
#include <cstring>
#include <cuda/std/limits>
#include <type_traits>
#include <utility>

#include "block.h"
#include "mma.h"

#undef __global__
#undef __shared__
#undef __grid_constant__
#undef __noinline__
// The build script finds kernels by this attribute.
#define __global__ __attribute__((used))
// A host thread runs one block at a time.
#define __shared__ thread_local
#define __grid_constant__
#define __noinline__
#define __CUDA_ARCH__ 900
#define __CUDACC_VER_MAJOR__ 13
#define __CUDACC_VER_MINOR__ 0

namespace emulator {

template <class To, class From> To bits(From from) {
    To to{};
    memcpy(&to, &from, std::min(sizeof to, sizeof from));
    return to;
}

template <class T> const uint64_t* among(unsigned mask, T value, int line) {
    if (mask != 0xffffffff) die("only whole warps are emulated");
    return exchange(bits<uint64_t>(value), line);
}

template <class... Parameters, size_t... At>
void call(void (*kernel)(Parameters...), void* const* values, std::index_sequence<At...>) {
    kernel(*static_cast<Parameters*>(values[At])...);
}

template <class... Parameters> bool add(const char* name, bool is_candles, void (*kernel)(Parameters...)) {
    add({name, is_candles, {sizeof(Parameters)...}, [kernel](void* const* values) {
             call(kernel, values, std::index_sequence_for<Parameters...>());
         }});
    return true;
}

}  // namespace emulator

inline void __syncthreads(int line = __builtin_LINE()) { emulator::sync_block(line); }
inline void __syncwarp(int line = __builtin_LINE()) { emulator::exchange(0, line); }

inline unsigned __ballot_sync(unsigned mask, bool vote, int line = __builtin_LINE()) {
    const uint64_t* votes = emulator::among(mask, vote, line);
    unsigned ballot = 0;
    for (unsigned lane = 0; lane < 32; ++lane) ballot |= votes[lane] << lane;
    return ballot;
}

inline unsigned __match_any_sync(unsigned mask, unsigned value, int line = __builtin_LINE()) {
    const uint64_t* values = emulator::among(mask, value, line);
    unsigned alike = 0;
    for (unsigned lane = 0; lane < 32; ++lane) alike |= unsigned(values[lane] == value) << lane;
    return alike;
}

template <class T> T __shfl_xor_sync(unsigned mask, T value, int flip, int = 32, int line = __builtin_LINE()) {
    const unsigned lane = (threadIdx.y * blockDim.x + threadIdx.x) % 32;
    return emulator::bits<T>(emulator::among(mask, value, line)[lane ^ flip]);
}

// Threads take turns, so everything is atomic.
template <class T, class U> T atomicAdd(T* at, U value) { return std::exchange(*at, *at + T(value)); }
template <class T, class U> T atomicMax(T* at, U value) { return std::exchange(*at, std::max(*at, T(value))); }
template <class T, class U> T atomicMin(T* at, U value) { return std::exchange(*at, std::min(*at, T(value))); }
template <class T, class U> T atomicCAS(T* at, T old, U value) { return std::exchange(*at, *at == old ? T(value) : *at); }

template <class T> T __ldg(const T* at) { return *at; }
inline int __popc(unsigned value) { return __builtin_popcount(value); }
inline int __ffs(unsigned value) { return __builtin_ffs(value); }
inline unsigned __float_as_uint(float value) { return emulator::bits<unsigned>(value); }
inline int __float_as_int(float value) { return emulator::bits<int>(value); }
inline float __uint_as_float(unsigned value) { return emulator::bits<float>(value); }
inline float __int_as_float(int value) { return emulator::bits<float>(value); }
inline long long __double_as_longlong(double value) { return emulator::bits<long long>(value); }
inline double __longlong_as_double(long long value) { return emulator::bits<double>(value); }

template <class A, class B> std::common_type_t<A, B> min(A a, B b) { return b < a ? b : a; }
template <class A, class B> std::common_type_t<A, B> max(A a, B b) { return b > a ? b : a; }
inline double normcdf(double x) { return erfc(-x * M_SQRT1_2) / 2; }
inline float normcdff(float x) { return normcdf(x); }
inline double rsqrt(double x) { return 1 / sqrt(x); }
inline float rsqrtf(float x) { return 1 / sqrtf(x); }
template <class Half> Half hsqrt(Half x) { return sqrtf(x); }
template <class Half> Half hcos(Half x) { return cosf(x); }
template <class Half> Half hsin(Half x) { return sinf(x); }
template <class Half> Half hlog(Half x) { return logf(x); }
template <class Half> Half hexp(Half x) { return expf(x); }
