// Merges the nearest points of a tree into the lists of the queries, or counts them.
#include "lists.cuh"
#include "tree.cuh"

// What every search looks for.
template <class T> struct Probe {
    // A tree has fewer than 2^27 leaves.
    static constexpr int MOST_DEPTH = 27;

    Space<T> space;
    Tree<T> tree;
    const T* queries;
    RowIds ids;
    // The rows to search for, with near ones together, so that a warp's threads go the same ways.
    const u32* order;
    i64 count;
    // `limit_step` is 0 if all queries share one limit.
    const T* limits;
    i64 limit_step, exclude_self;

    __device__ T limit(i64 row) const { return limits[row * limit_step]; }
    __device__ i64 excluded(i64 row) const { return exclude_self ? ids[row] : NO_ID; }

    // Shows `visit` each leaf that the query at this place in the order `wants`, nearer boxes first.
    template <class Wants, class Visit>
    __device__ void walk(const Query<T>& query, i64 place, Wants wants, Visit visit) const {
        struct Reach {
            Subtree node;
            T gap;
        };
        const auto reach = [&](Subtree node) { return Reach{node, query.to_box(tree.box(node))}; };
        // Boxes overlap. In a cloud that is searched against itself, this leaf has the query.
        const u32 home = place / ((count - 1) / tree.leaves + 1);
        Reach pending[MOST_DEPTH], next = reach(tree.root());
        int depth = 0;
        // A loop of its own, so that the threads of a warp come to their leaves together.
        const auto find_leaf = [&] {
            for (;;) {
                if (!wants(next.gap, next.node)) {
                    if (depth == 0) return false;
                    next = pending[--depth];
                    continue;
                }
                if (next.node.leaves == 1) return true;
                const Reach left = reach(next.node.left()), right = reach(next.node.right());
                bool right_first = right.gap < left.gap;
                if (right.gap == left.gap) {
                    // Among equal points, low labels first let the rest be pruned.
                    right_first = next.node.has(home) ? right.node.has(home)
                                                      : tree.lowest[right.node.index] < tree.lowest[left.node.index];
                }
                const Reach later = right_first ? left : right;
                if (wants(later.gap, later.node)) pending[depth++] = later;
                next = right_first ? right : left;
            }
        };
        while (find_leaf()) {
            visit(next.node.first);
            next.gap = NAN;
        }
    }

    // The points of a leaf that are within a bound, as bits.
    __device__ u32 within(const Query<T>& query, u32 leaf, T bound) const {
        constexpr int AT_ONCE = 64 / sizeof(T);
        u32 points = 0;
#pragma unroll 1
        for (u32 first = 0; first < LANES; first += AT_ONCE) {
            T sums[AT_ONCE];
            query.to_points(tree.leaf(leaf) + first, LANES, sums);
            u32 near = 0;
#pragma unroll
            for (int at = 0; at < AT_ONCE; ++at) near |= u32(sums[at] <= bound) << at;
            points |= near << first;
        }
        return points;
    }
};

// A thread for each query.
template <class T> struct CountInTree {
    Probe<T> probe;
    i64* counts;
    i64 most;

    __device__ void run() const {
        if (thread_index() >= probe.count) return;
        const i64 row = probe.order[thread_index()];
        const Query<T> query(probe.space, probe.queries, row);
        const T limit = probe.limit(row);
        i64 count = 0;
        probe.walk(
            query, thread_index(), [&](T gap, Subtree) { return gap <= limit && count < most; },
            [&](u32 leaf) { count += __popc(probe.within(query, leaf, limit)); });
        counts[row] = lesser(count, most);
    }
};
REAL_KERNELS(count_in_tree, CountInTree)

// One thread's nearest points in one tree, sorted. They lie in shared memory, in the thread's bank.
template <class T> struct Shortlist {
    struct alignas(8) Entry {
        T squared;
        u32 label;

        __device__ bool operator<(const Entry& other) const {
            return precedes(squared, label, other.squared, other.label);
        }
    };

    Entry* entries;
    u32 len, capacity;
    // Only what precedes this can enter.
    Entry bound;

    __device__ Entry& operator[](u32 at) const { return entries[at * WARPS * LANES]; }

    __device__ void offer(Entry entry) {
        if (!(entry < bound)) return;
        len = lesser(len + 1, capacity);
        u32 at = len - 1;
        for (; at > 0; --at) {
            const Entry before = (*this)[at - 1];
            if (before < entry) break;
            (*this)[at] = before;
        }
        (*this)[at] = entry;
        if (len == capacity) bound = (*this)[len - 1];
    }

    // From the back, so that nothing is overwritten before it has moved.
    __device__ void merge_into(const Lists<T>& lists, i64 row, const Tree<T>& tree) const {
        T* squared = lists.squared + lists.start(row);
        i64* ids = lists.ids + lists.start(row);
        u32 old = lists.lens[row];
        lists.lens[row] = lesser(old + len, capacity);
        for (u32 fresh = len; fresh > 0;) {
            T distance = (*this)[fresh - 1].squared;
            i64 id = tree.id((*this)[fresh - 1].label);
            if (old > 0 && precedes(distance, id, squared[old - 1], ids[old - 1])) {
                --old;
                distance = squared[old];
                id = ids[old];
            } else {
                --fresh;
            }
            if (old + fresh >= capacity) continue;
            squared[old + fresh] = distance;
            ids[old + fresh] = id;
        }
    }
};

// A thread for each query whose list has no more capacity than `short_capacity`.
template <class T> struct FillShortLists {
    using Entry = typename Shortlist<T>::Entry;
    Probe<T> probe;
    Lists<T> lists;
    i64 short_capacity;

    __device__ void run() const {
        extern __shared__ u64 on_chip[];
        if (thread_index() >= probe.count) return;
        const i64 row = probe.order[thread_index()], capacity = lists.capacity(row);
        if (capacity == 0 || capacity > short_capacity) return;
        const Tree<T>& tree = probe.tree;
        const Query<T> query(probe.space, probe.queries, row);
        const u32 excluded = tree.label(probe.excluded(row));
        const Entry bound = {fmin(lists.bound(row), probe.limit(row)), NO_LABEL};
        Shortlist<T> best = {reinterpret_cast<Entry*>(on_chip) + threadIdx.x, 0, u32(capacity), bound};
        const auto wants = [&](T gap, Subtree node) {
            return gap < best.bound.squared || (gap == best.bound.squared && tree.lowest[node.index] < best.bound.label);
        };
        probe.walk(query, thread_index(), wants, [&](u32 leaf) {
            // Each thread takes its own few candidates, whichever points of the leaf they are.
            for (u32 near = probe.within(query, leaf, best.bound.squared); near; near &= near - 1) {
                const u32 point = __ffs(near) - 1, label = tree.labels[i64(leaf) * LANES + point];
                if (label != excluded) best.offer({query.to_point(tree.leaf(leaf) + point, LANES), label});
            }
        });
        best.merge_into(lists, row, tree);
    }
};
REAL_KERNELS(fill_short_lists, FillShortLists)

// Lists that whole warps merge into.
template <class T> struct LongLists {
    Lists<T> lists;
    // A list with no more capacity than this is kept in shared memory.
    i64 capacity_on_chip;

    // Readies the seeker that is number `slot` of `slots` in its block.
    __device__ void open(Seeker<T>& seeker, const Probe<T>& probe, i64 row, u32 slot, u32 slots) const {
        extern __shared__ u64 on_chip[];
        const i64 capacity = lists.capacity(row), len = lists.lens[row];
        T* squared = lists.squared + lists.start(row);
        i64* ids = lists.ids + lists.start(row);
        if (capacity <= capacity_on_chip) {
            T* near_squared = reinterpret_cast<T*>(on_chip + slots * capacity_on_chip) + slot * capacity_on_chip;
            i64* near_ids = reinterpret_cast<i64*>(on_chip) + slot * capacity_on_chip;
            copy_entries(near_squared, near_ids, squared, ids, len);
            squared = near_squared;
            ids = near_ids;
        }
        seeker.open(squared, ids, len, capacity, probe.limit(row), probe.excluded(row));
    }

    __device__ void close(const Seeker<T>& seeker, i64 row) const {
        if (lane() == 0) lists.lens[row] = seeker.len;
        if (seeker.capacity > capacity_on_chip) return;
        const i64 start = lists.start(row);
        copy_entries(lists.squared + start, lists.ids + start, seeker.squared, seeker.ids, seeker.len);
    }
};

// A warp for each query whose list has more capacity than `short_capacity`. Its lanes walk as one, and
// each takes one point of a leaf.
template <class T> struct FillLongLists {
    Probe<T> probe;
    LongLists<T> results;
    i64 short_capacity;

    __device__ void run() const {
        __shared__ Seeker<T> seekers[WARPS];
        __shared__ Newcomers<T> fresh[WARPS];
        if (warp_index() >= probe.count) return;
        const i64 row = probe.order[warp_index()];
        if (results.lists.capacity(row) <= short_capacity) return;
        const Tree<T>& tree = probe.tree;
        const Query<T> query(probe.space, probe.queries, row);
        Seeker<T>& seeker = seekers[warp()];
        results.open(seeker, probe, row, warp(), WARPS);
        const auto wants = [&](T gap, Subtree node) {
            return gap < seeker.bound || (gap == seeker.bound && tree.id(tree.lowest[node.index]) < seeker.bound_id);
        };
        probe.walk(query, warp_index(), wants, [&](u32 leaf) {
            const i64 id = tree.id(tree.labels[i64(leaf) * LANES + lane()]);
            seeker.offer(query.to_point(tree.leaf(leaf) + lane(), LANES), id, fresh[warp()]);
        });
        results.close(seeker, row);
    }
};
REAL_KERNELS(fill_long_lists, FillLongLists)

// Brute force for an open space without batches. A block takes 32 queries past a slice of the
// points, a tile of leaves and axes at a time, and the distances never leave the registers.
template <class T> struct ScanTiles {
    static constexpr u32 PER_WARP = 8, QUERIES = PER_WARP * WARPS, LEAVES = 4, AXES = 64 / sizeof(T);
    Probe<T> probe;
    // Few queries fill a GPU only if the points are cut into slices, of so many leaves.
    i64 slices, slice_len;
    // Each slice has its own copy of the `rows` lists.
    LongLists<T> results;
    i64 rows;
    // Unless null, the slices add to these up to `most`, and there are no lists.
    u64* counts;
    i64 most;

    struct alignas(16) Tile {
        T points[LEAVES][AXES][LANES];
        T queries[QUERIES][AXES];
    };

    __device__ void run() const {
        __shared__ Tile tile;
        __shared__ Seeker<T> seekers[QUERIES];
        __shared__ Newcomers<T> fresh[WARPS];
        const i64 first = blockIdx.x / slices * QUERIES, slice = blockIdx.x % slices;
        const i64 end = lesser((slice + 1) * slice_len, probe.tree.leaves);
        const u32 mine = warp() * PER_WARP, live = lesser<i64>(QUERIES, probe.count - first);
        const LongLists<T> own = {results.lists.copy(slice, rows), results.capacity_on_chip};
        for (u32 slot = mine; slot < lesser(mine + PER_WARP, live); ++slot) {
            const i64 row = probe.order[first + slot];
            if (counts) seekers[slot].open(nullptr, nullptr, 0, most, probe.limit(row), NO_ID);
            else own.open(seekers[slot], probe, row, slot, QUERIES);
        }
        for (i64 leaf = slice * slice_len; leaf < end; leaf += LEAVES) {
            T sums[PER_WARP][LEAVES] = {};
            for (i64 axis = 0; axis < probe.space.dim; axis += AXES) {
                load(tile, first, leaf, axis);
                __syncthreads();  // The tile is whole.
                accumulate(tile, mine, sums);
                __syncthreads();  // The tile is free.
            }
#pragma unroll
            for (u32 query = 0; query < PER_WARP; ++query) {
                if (mine + query >= live) continue;
                Seeker<T>& seeker = seekers[mine + query];
                bool near = false;
#pragma unroll
                for (u32 at = 0; at < LEAVES; ++at) near |= sums[query][at] <= seeker.bound;
                if (!__ballot_sync(ALL_LANES, near)) continue;
#pragma unroll
                for (u32 at = 0; at < LEAVES; ++at) {
                    if (leaf + at >= end) continue;
                    const u32 label = probe.tree.labels[(leaf + at) * LANES + lane()];
                    seeker.offer(sums[query][at], probe.tree.id(label), fresh[warp()]);
                }
            }
        }
        for (u32 slot = mine; slot < lesser(mine + PER_WARP, live); ++slot) {
            const i64 row = probe.order[first + slot];
            if (!counts) {
                own.close(seekers[slot], row);
            } else if (lane() == 0) {
                atomic_add(counts + row, seekers[slot].len);
                atomicMin(reinterpret_cast<unsigned long long*>(counts + row), (unsigned long long)most);
            }
        }
    }

    // Axes beyond the last are zero on both sides, which adds nothing.
    __device__ void load(Tile& tile, i64 first, i64 leaf, i64 axis) const {
        const i64 dim = probe.space.dim;
        for (u32 at = warp(); at < LEAVES * AXES; at += WARPS) {
            const i64 from = leaf + at / AXES, along = axis + at % AXES;
            const bool exists = from < probe.tree.leaves && along < dim;
            tile.points[at / AXES][at % AXES][lane()] =
                exists ? probe.tree.points[(from * dim + along) * LANES + lane()] : 0;
        }
        for (u32 at = threadIdx.x; at < QUERIES * AXES; at += WARPS * LANES) {
            const i64 query = first + at / AXES, along = axis + at % AXES;
            const bool exists = query < probe.count && along < dim;
            tile.queries[at / AXES][at % AXES] = exists ? probe.queries[probe.order[query] * dim + along] : 0;
        }
    }

    __device__ static void accumulate(const Tile& tile, u32 mine, T (&sums)[PER_WARP][LEAVES]) {
#pragma unroll 4
        for (u32 axis = 0; axis < AXES; ++axis) {
#pragma unroll
            for (u32 at = 0; at < LEAVES; ++at) {
                const T point = tile.points[at][axis][lane()];
#pragma unroll
                for (u32 query = 0; query < PER_WARP; ++query) {
                    const T gap = tile.queries[mine + query][axis] - point;
                    sums[query][at] += gap * gap;
                }
            }
        }
    }
};
REAL_KERNELS(scan_tiles, ScanTiles)

// Takes off each count the point in the query's own row, if it was counted.
template <class T> struct DeductSelf {
    Space<T> space;
    const T *points, *queries;
    const i64* counts;
    i64* others;
    i64 len;
    double limit;

    __device__ void run() const {
        const i64 row = thread_index();
        if (row >= len) return;
        const Query<T> query(space, queries, row);
        others[row] = counts[row] - (query.to_point(points + row * space.columns(), 1) <= T(limit));
    }
};
REAL_KERNELS(deduct_self, DeductSelf)
