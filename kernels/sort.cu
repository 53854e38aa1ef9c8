// A stable radix sort of 64-bit keys, from the lowest digit. One launch counts the digits of all
// passes, and each pass is one more: a tile learns where its keys go from the tiles before it,
// while they run. That is "decoupled look-back".
#include "ids.cuh"

namespace radix {

constexpr u32 BLOCK = WARPS * LANES, BITS = 8, DIGITS = 1 << BITS, MOST_PASSES = 64 / BITS;
// A tile has so many keys for each thread, and a thread looks after so many digits.
constexpr u32 ROUNDS = 16, TILE = ROUNDS * BLOCK, OWN = DIGITS / BLOCK;

__device__ inline u32 digit(u64 key, i64 pass) { return key >> pass * BITS & (DIGITS - 1); }

struct Count {
    const u64* keys;
    // [passes, DIGITS], from zero.
    u64* totals;
    i64 len, passes;

    __device__ void run() const {
        __shared__ u32 counts[MOST_PASSES * DIGITS];
        for (u32 at = threadIdx.x; at < passes * DIGITS; at += BLOCK) counts[at] = 0;
        __syncthreads();
        for (i64 at = thread_index(); at < len; at += grid_threads()) {
            const u64 key = keys[at];
            for (u32 pass = 0; pass < passes; ++pass) atomicAdd(&counts[pass * DIGITS + digit(key, pass)], 1u);
        }
        __syncthreads();
        for (u32 at = threadIdx.x; at < passes * DIGITS; at += BLOCK) {
            if (counts[at]) atomic_add(totals + at, counts[at]);
        }
    }
};

// The sum of the values of the block's threads before this one.
__device__ inline u64 sum_before(u64 value) {
    __shared__ u64 of_warps[WARPS];
    u64 before = 0;
    for (u32 step = 1; step < LANES; step *= 2) {
        const u64 other = __shfl_xor_sync(ALL_LANES, value, step);
        before += lane() & step ? other : 0;
        value += other;
    }
    if (lane() == 0) of_warps[warp()] = value;
    __syncthreads();
    for (u32 other = 0; other < warp(); ++other) before += of_warps[other];
    __syncthreads();
    return before;
}

// A block for each tile.
struct Pass {
    const u64* keys;
    // If null, they count from 0.
    const i64* positions;
    u64* sorted_keys;
    i64* sorted_positions;
    const u64* totals;
    // [passes], from zero. Tiles are claimed as blocks start, so a block only waits for running ones.
    u64* claimed;
    // [tiles, DIGITS]: a count with its stamp, in one word so that no fence is needed.
    volatile u64* notices;
    i64 len, pass;

    // A notice counts its own tile, or all up to it. Stamps grow, so the passes can share notices.
    enum Reach : u32 { ONE_TILE = 1, ALL_TILES = 2 };
    static constexpr u32 STAMPS = 32;

    __device__ void post(i64 tile, u32 digit, u64 count, Reach reach) const {
        notices[tile * DIGITS + digit] = count * STAMPS + 2 * pass + reach;
    }

    // The keys with this digit in the tiles before.
    __device__ u64 look_back(i64 tile, u32 digit) const {
        u64 count = 0;
        while (tile > 0) {
            const u64 notice = notices[(tile - 1) * DIGITS + digit];
            const i64 reach = i64(notice % STAMPS) - 2 * pass;
            if (reach < ONE_TILE) continue;
            count += notice / STAMPS;
            tile = reach == ALL_TILES ? 0 : tile - 1;
        }
        return count;
    }

    struct Tile {
        u64 keys[TILE];
        // Each key's rank among its warp's of the same digit, and the key that is n-th in the tile.
        u16 ranks[TILE], nth[TILE];
        // How many keys of each digit a warp has, and later where in the tile they start.
        u32 of_warps[WARPS][DIGITS];
        // From a place in the sorted tile to one in the output.
        i64 shifts[DIGITS];
        i64 index;
    };

    __device__ void run() const {
        __shared__ Tile tile;
        if (threadIdx.x == 0) tile.index = atomic_add(claimed + pass, 1);
        for (u32 at = lane(); at < DIGITS; at += LANES) tile.of_warps[warp()][at] = 0;
        __syncthreads();
        const i64 start = tile.index * TILE;
        const u32 count = lesser<i64>(TILE, len - start);
        // A warp has consecutive keys, and takes them in order, which keeps the sort stable.
        const u32 first = warp() * ROUNDS * LANES, end = lesser(first + ROUNDS * LANES, count);
#pragma unroll 8
        for (u32 at = first + lane(); at < end; at += LANES) tile.keys[at] = keys[start + at];
        for (u32 round = first; round < end; round += LANES) rank(tile, round + lane(), end);
        __syncthreads();
        place_digits(tile);
        __syncthreads();
        for (u32 at = first + lane(); at < end; at += LANES) {
            tile.nth[tile.of_warps[warp()][digit(tile.keys[at], pass)] + tile.ranks[at]] = at;
        }
        __syncthreads();
        // In sorted order, so that neighboring threads write neighboring memory.
#pragma unroll 4
        for (u32 place = threadIdx.x; place < count; place += BLOCK) {
            const u32 at = tile.nth[place];
            const i64 to = place + tile.shifts[digit(tile.keys[at], pass)];
            sorted_positions[to] = positions ? __ldg(positions + start + at) : start + at;
            sorted_keys[to] = tile.keys[at];
        }
    }

    __device__ void rank(Tile& tile, u32 at, u32 end) const {
        const u32 own = at < end ? digit(tile.keys[at], pass) : DIGITS;
        const u32 seen = at < end ? tile.of_warps[warp()][own] : 0;
        const u32 alike = __match_any_sync(ALL_LANES, own), before = __popc(alike & ((1u << lane()) - 1));
        __syncwarp();
        if (at < end) {
            tile.ranks[at] = seen + before;
            if (before == 0) tile.of_warps[warp()][own] = seen + __popc(alike);
        }
        __syncwarp();
    }

    __device__ void place_digits(Tile& tile) const {
        const u32 first = threadIdx.x * OWN;
        u64 counts[OWN] = {}, in_tile = 0, in_all = 0;
#pragma unroll
        for (u32 at = 0; at < OWN; ++at) {
            for (u32 other = 0; other < WARPS; ++other) counts[at] += tile.of_warps[other][first + at];
            post(tile.index, first + at, counts[at], ONE_TILE);
            in_tile += counts[at];
            in_all += totals[pass * DIGITS + first + at];
        }
        in_tile = sum_before(in_tile);
        in_all = sum_before(in_all);
#pragma unroll
        for (u32 at = 0; at < OWN; ++at) {
            const u64 earlier = look_back(tile.index, first + at);
            post(tile.index, first + at, earlier + counts[at], ALL_TILES);
            tile.shifts[first + at] = in_all + earlier - in_tile;
            in_all += totals[pass * DIGITS + first + at];
            for (u32 other = 0; other < WARPS; ++other) {
                const u32 count = tile.of_warps[other][first + at];
                tile.of_warps[other][first + at] = in_tile;
                in_tile += count;
            }
        }
    }
};

}  // namespace radix

KERNEL(count_digits, radix::Count)
KERNEL(sort_by_digit, radix::Pass)
