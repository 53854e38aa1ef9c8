// A bitonic sort of 64-bit keys within aligned runs whose length is a power of two. Every exchange
// puts the lesser key first, so the keys that a short last run lacks would never move.
#include "common.cuh"

struct Pair {
    i64 low, high;

    // The `index`th pair of the step that has this stride, in a merge into runs of `size`.
    __device__ Pair(i64 index, i64 size, i64 stride) {
        low = 2 * index - (index & (stride - 1));
        high = 2 * stride == size ? low ^ (size - 1) : low + stride;
    }

    __device__ void order(u64* keys) const {
        const u64 a = keys[low], b = keys[high];
        if (b < a) {
            keys[low] = b;
            keys[high] = a;
        }
    }
};

// One step, with a thread for each pair.
struct SortStep {
    u64* keys;
    i64 len, size, stride;

    __device__ void run() const {
        const Pair pair(thread_index(), size, stride);
        if (pair.high < len) pair.order(keys);
    }
};
KERNEL(sort_step, SortStep)

// The steps of some merges that stay within a tile, with a block for each tile.
struct SortTiles {
    u64* keys;
    i64 len, tile, first_size, last_size;

    __device__ void run() const {
        extern __shared__ u64 on_chip[];
        const i64 start = blockIdx.x * tile, count = lesser(tile, len - start);
        for (i64 at = threadIdx.x; at < count; at += blockDim.x) on_chip[at] = keys[start + at];
        __syncthreads();
        for (i64 size = first_size; size <= last_size; size *= 2) {
            for (i64 stride = lesser(size, tile) / 2; stride > 0; stride /= 2) {
                for (i64 index = threadIdx.x; index < lesser(count, tile / 2); index += blockDim.x) {
                    const Pair pair(index, size, stride);
                    if (pair.high < count) pair.order(on_chip);
                }
                __syncthreads();
            }
        }
        for (i64 at = threadIdx.x; at < count; at += blockDim.x) keys[start + at] = on_chip[at];
    }
};
KERNEL(sort_tiles, SortTiles)
