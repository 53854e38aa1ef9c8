// The nearest points of each query so far, sorted by (squared distance, id), and their merge.
#pragma once

#include "space.cuh"

// Every list holds `every` entries, unless `offsets` says where each starts.
struct Capacity {
    i64 every;
    const i64* offsets;

    __device__ i64 start(i64 row) const { return offsets ? offsets[row] : row * every; }
    __device__ i64 capacity(i64 row) const { return start(row + 1) - start(row); }
};

template <class T> struct Lists : Capacity {
    u32* lens;
    T* squared;
    i64* ids;

    // The squared distance beyond which nothing can enter.
    __device__ T bound(i64 row) const {
        if (capacity(row) == 0) return -INFINITY;
        return lens[row] < capacity(row) ? T(INFINITY) : squared[start(row + 1) - 1];
    }

    // One of several copies of `rows` lists, which lie end to end.
    __device__ Lists copy(i64 index, i64 rows) const {
        return {*this, lens + index * rows, squared + index * start(rows), ids + index * start(rows)};
    }
};

template <class T, class Id> __device__ bool precedes(T squared, Id id, T other_squared, Id other_id) {
    return squared < other_squared || (squared == other_squared && id < other_id);
}

// Shared memory in which a warp lines up the entries that it merges.
template <class T> struct Newcomers {
    T squared[LANES];
    i64 ids[LANES];
    // How many old entries come before each.
    u32 places[LANES];
};

// One query's list, as the warp that searches for it sees it. It lies in shared memory, and all
// lanes call its methods together.
template <class T> struct Seeker {
    // Null if the points are only counted.
    T* squared;
    i64* ids;
    u32 len, capacity;
    // Only what precedes this can enter.
    T bound;
    i64 bound_id;
    i64 excluded;

    __device__ void open(T* squared, i64* ids, u32 len, i64 capacity, T limit, i64 excluded) {
        __syncwarp();
        if (lane() == 0) {
            *this = {squared, ids, len, u32(lesser<i64>(capacity, NO_LABEL - LANES)), limit, NO_ID, excluded};
            tighten();
        }
        __syncwarp();
    }

    __device__ bool admits(T distance, i64 id) const {
        return id != NO_ID && precedes(distance, id, bound, bound_id);
    }

    // Takes a point from each lane. Not inlined, as the tiled search calls it from 32 places.
    __device__ __noinline__ void offer(T distance, i64 id, Newcomers<T>& fresh) {
        const bool enters = admits(distance, id) && id != excluded;
        const u32 lanes = __ballot_sync(ALL_LANES, enters);
        if (!lanes) return;
        if (squared) insert(distance, id, lanes, fresh);
        __syncwarp();
        if (lane() == 0) {
            len = lesser(len + __popc(lanes), capacity);
            tighten();
        }
        __syncwarp();
    }

    __device__ void tighten() {
        if (len < capacity) return;
        if (!squared || capacity == 0) {
            bound = -INFINITY;
        } else if (squared[len - 1] <= bound) {
            bound = squared[len - 1];
            bound_id = ids[len - 1];
        }
    }

    // Every entry, old or new, moves up by the number of entries of the other kind before it.
    __device__ void insert(T distance, i64 id, u32 lanes, Newcomers<T>& fresh) const {
        const bool enters = lanes >> lane() & 1;
        const u32 count = __popc(lanes);
        u32 place = 0;
        if (enters) {
            for (u32 end = len; place < end;) {
                const u32 middle = place + (end - place) / 2;
                if (precedes(squared[middle], ids[middle], distance, id)) place = middle + 1;
                else end = middle;
            }
            const u32 slot = __popc(lanes & ((1u << lane()) - 1));
            fresh.squared[slot] = distance;
            fresh.ids[slot] = id;
            fresh.places[slot] = place;
        }
        __syncwarp();
        u32 first = len;
        for (u32 other = 0; other < count; ++other) {
            place += precedes(fresh.squared[other], fresh.ids[other], distance, id);
            first = lesser(first, fresh.places[other]);
        }
        // From the back, so that nothing is overwritten before it has moved.
        for (i64 end = len; end > first; end -= LANES) {
            const i64 from = end - 1 - lane();
            const bool moves = from >= first;
            const T old_distance = moves ? squared[from] : 0;
            const i64 old_id = moves ? ids[from] : 0;
            u32 to = from;
            for (u32 other = 0; moves && other < count; ++other) to += fresh.places[other] <= u32(from);
            __syncwarp();
            if (moves) put(to, old_distance, old_id);
        }
        if (enters) put(place, distance, id);
    }

    __device__ void put(u32 at, T distance, i64 id) const {
        if (at >= capacity) return;
        squared[at] = distance;
        ids[at] = id;
    }
};

// Copies entries, a lane for each.
template <class T>
__device__ void copy_entries(T* squared, i64* ids, const T* from_squared, const i64* from_ids, i64 len) {
    for (i64 at = lane(); at < len; at += LANES) {
        squared[at] = from_squared[at];
        ids[at] = from_ids[at];
    }
}
