// The gradient of the distances in some lists.
#include "lists.cuh"

// For the neighbors, with a thread for each entry.
template <class T> struct PullNeighbors {
    Space<T> space;
    Capacity capacity;
    const T *queries, *neighbors, *weights;
    const i64* ids;
    T* pulls;
    i64 rows, entries;

    __device__ void run() const {
        const i64 entry = thread_index(), dim = space.dim;
        if (entry >= entries) return;
        const i64 row = capacity.offsets ? count_below(capacity.offsets, rows, entry + 1) - 1 : entry / capacity.every;
        const auto gap = [&](i64 axis) {
            const T gap = neighbors[entry * dim + axis] - queries[row * dim + axis];
            const T period = space.periods ? space.periods[axis] : T(INFINITY);
            return isfinite(period) ? gap - round(gap / period) * period : gap;
        };
        T squared = 0;
        for (i64 axis = 0; axis < dim; ++axis) squared += gap(axis) * gap(axis);
        const bool counts = ids[entry] >= 0 && squared > 0;
        const T scale = weights[entry] / sqrt(squared);
        for (i64 axis = 0; axis < dim; ++axis) pulls[entry * dim + axis] = counts ? gap(axis) * scale : 0;
    }
};
REAL_KERNELS(pull_neighbors, PullNeighbors)

// For the queries, with a thread for each coordinate.
template <class T> struct PullQueries {
    Capacity capacity;
    const T* of_neighbors;
    T* pulls;
    i64 elements, dim;

    __device__ void run() const {
        const i64 at = thread_index(), row = at / dim;
        if (at >= elements) return;
        T sum = 0;
        for (i64 entry = capacity.start(row); entry < capacity.start(row + 1); ++entry) sum -= of_neighbors[entry * dim + at % dim];
        pulls[at] = sum;
    }
};
REAL_KERNELS(pull_queries, PullQueries)
