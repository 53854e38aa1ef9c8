// Arithmetic that means what it means on the CPU.
#pragma once

#include "common.cuh"

// Integers wrap.
template <class T> __device__ T plus(T a, T b) { return T(u64(a) + u64(b)); }
template <class T> __device__ T times(T a, T b) { return T(u64(a) * u64(b)); }
__device__ inline float plus(float a, float b) { return a + b; }
__device__ inline float times(float a, float b) { return a * b; }
__device__ inline double plus(double a, double b) { return a + b; }
__device__ inline double times(double a, double b) { return a * b; }

#define NUMBER_KERNELS(name, Kernel)    \
    REAL_KERNELS(name, Kernel)          \
    KERNEL(name##_u8, Kernel<u8>)       \
    KERNEL(name##_u32, Kernel<u32>)     \
    KERNEL(name##_i16, Kernel<int16_t>) \
    KERNEL(name##_i32, Kernel<int32_t>) \
    KERNEL(name##_i64, Kernel<i64>)

enum ReduceOp : i64 { SUM, PRODUCT, MIN, MAX };

// NaN wins a minimum and a maximum.
template <class T> __device__ T fold(ReduceOp op, T total, T term) {
    if (op == SUM) return plus(total, term);
    if (op == PRODUCT) return times(total, term);
    return (op == MIN ? term < total : term > total) || term != term ? term : total;
}
