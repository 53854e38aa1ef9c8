// Turns numbers into unsigned keys of the same order. NaN is the greatest, and the two zeros are equal.
#include "map.cuh"

struct Key {
    // What is taken from an integer, and the bits that are flipped at the end.
    u64 least, flip;

    template <class Bits> __device__ i64 of_float(Bits bits, bool is_nan, bool is_zero) const {
        const Bits all = ~Bits(0), sign = all ^ all >> 1;
        return Bits(is_nan ? all : is_zero ? sign : bits & sign ? ~bits : bits | sign) ^ flip;
    }

    __device__ i64 operator()(f32 x) const { return of_float<u32>(__float_as_uint(x), x != x, x == 0); }
    __device__ i64 operator()(f64 x) const { return of_float<u64>(__double_as_longlong(x), x != x, x == 0); }
    __device__ i64 operator()(i64 x) const { return (u64(x) - least) ^ flip; }
};

KERNEL(sort_keys_f32, Map<Key, i64, f32>)
KERNEL(sort_keys_f64, Map<Key, i64, f64>)
KERNEL(sort_keys_i64, Map<Key, i64, i64>)
