// What happens to lists between searches. Packed lists lie end to end, without unused capacity.
#include "lists.cuh"

// A thread for each list.
template <class T> struct ListBounds {
    Lists<T> lists;
    i64 count;
    double limit;
    T* bounds;

    __device__ void run() const {
        const i64 row = thread_index();
        if (row < count) bounds[row] = fmin(lists.bound(row), T(limit));
    }
};
REAL_KERNELS(list_bounds, ListBounds)

// This and the following have a warp for each list.
template <class T> struct PackLists {
    Lists<T> lists, packed;
    i64 count;

    __device__ void run() const {
        const i64 row = warp_index();
        if (row >= count) return;
        const i64 from = lists.start(row), to = packed.start(row);
        copy_entries(packed.squared + to, packed.ids + to, lists.squared + from, lists.ids + from, packed.capacity(row));
    }
};
REAL_KERNELS(pack_lists, PackLists)

// Merges some copies of `count` other lists into those of `rows`, or of the same rows if that is null.
template <class T> struct MergeLists {
    Lists<T> lists, others;
    const i64* rows;
    i64 count, copies;

    __device__ void run() const {
        __shared__ Seeker<T> seekers[WARPS];
        __shared__ Newcomers<T> fresh[WARPS];
        const i64 index = warp_index();
        if (index >= count) return;
        const i64 row = rows ? rows[index] : index, start = lists.start(row);
        Seeker<T>& seeker = seekers[warp()];
        seeker.open(lists.squared + start, lists.ids + start, lists.lens[row], lists.capacity(row), INFINITY, NO_ID);
        for (i64 copy = 0; copy < copies; ++copy) {
            const Lists<T> other = others.copy(copy, count);
            const i64 end = other.start(index) + other.lens[index];
            for (i64 first = other.start(index); first < end; first += LANES) {
                const i64 at = first + lane();
                seeker.offer(at < end ? other.squared[at] : 0, at < end ? other.ids[at] : NO_ID, fresh[warp()]);
            }
        }
        if (lane() == 0) lists.lens[row] = seeker.len;
    }
};
REAL_KERNELS(merge_lists, MergeLists)

// Takes the roots, and marks the unused capacity.
template <class T> struct FinishLists {
    Lists<T> lists;
    i64 count;

    __device__ void run() const {
        const i64 row = warp_index();
        if (row >= count) return;
        const i64 start = lists.start(row), used = start + lists.lens[row];
        for (i64 at = start + lane(); at < lists.start(row + 1); at += LANES) {
            lists.squared[at] = at < used ? sqrt(lists.squared[at]) : T(INFINITY);
            if (at >= used) lists.ids[at] = -1;
        }
    }
};
REAL_KERNELS(finish_lists, FinishLists)
