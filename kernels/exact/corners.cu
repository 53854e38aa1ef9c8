// The cells around points in a grid, and their weights, with a thread for each corner of each point.
#include "../common.cuh"

enum Padding : i64 { ZEROS, BORDER, REFLECTION, PERIODIC };

// One dim of the grid. Its blocks start at `cuts[first]` and the `blocks - 1` entries after it.
struct GridAxis {
    i64 len, first, blocks;
};

// A point along one dim: the cell before it, its way to the next, and that way's slope in the coordinate.
struct Place {
    i64 cell;
    double way, slope;
};

struct Corners {
    // [count, dims], with the last dim's coordinate first.
    const double* points;
    i64 count, dims;
    // The batch, and then the spatial dims.
    GridAxis axes[4];
    Padding padding;
    i64 aligned;

    __device__ i64 point() const { return thread_index() >> dims; }
    __device__ bool is_upper(i64 coordinate) const { return thread_index() >> coordinate & 1; }

    __device__ bool is_finite() const {
        for (i64 at = 0; at < dims; ++at) {
            if (!(fabs(points[point() * dims + at]) < INFINITY)) return false;
        }
        return true;
    }

    __device__ Place place(i64 coordinate) const {
        const double len = axes[dims - coordinate].len, span = aligned ? len - 1 : len, low = aligned ? 0 : -0.5;
        double slope = span / 2, at = (fmin(fmax(points[point() * dims + coordinate], -1e200), 1e200) + 1) * slope;
        if (padding == REFLECTION && span > 0) {
            if (at < 0) slope = -slope;
            at = fmod(fabs(at), 2 * span);
            if (at >= span) at = 2 * span - at, slope = -slope;
        }
        at += low;
        if (padding == PERIODIC) {
            at = fmod(at, len);
        } else if (padding == ZEROS) {
            at = fmin(fmax(at, -2.), len);
        } else {
            if (at <= 0 || at >= len - 1) slope = 0;
            at = fmin(fmax(at, 0.), len - 1);
        }
        return {i64(floor(at)), at - floor(at), slope};
    }
};

// Cells are numbered block after block. A corner that has no cell gets the number of cells.
struct CornerCells {
    Corners corners;
    const i64 *cuts, *samples;
    i64 per_sample, cells;
    i64* output;

    __device__ i64 cell() const {
        if (!corners.is_finite()) return cells;
        i64 before = 0, size = 1, within = 0;
        for (i64 dim = 0; dim <= corners.dims; ++dim) {
            const GridAxis axis = corners.axes[dim];
            const i64 coordinate = corners.dims - dim;
            i64 row = dim == 0 ? samples[corners.point() / per_sample] : corners.place(coordinate).cell + corners.is_upper(coordinate);
            if (corners.padding == PERIODIC) row = (row + axis.len) % axis.len;
            if (row < 0 || row >= axis.len) return cells;
            i64 start = 0, end = axis.len;
            for (i64 low = 0, high = axis.blocks; high - low > 1;) {
                const i64 middle = (low + high) / 2, cut = cuts[axis.first + middle];
                if (cut <= row) {
                    low = middle, start = cut;
                } else {
                    high = middle, end = cut;
                }
            }
            before = before * axis.len + size * start;
            size *= end - start;
            within = within * (end - start) + row - start;
        }
        return before + within;
    }

    __device__ void run() const {
        if (corners.point() < corners.count) output[thread_index()] = cell();
    }
};
KERNEL(corner_cells, CornerCells)

template <class T> struct CornerWeights {
    Corners corners;
    // A bit for each coordinate in which the weights are differentiated.
    i64 slopes;
    T* output;

    __device__ double weight() const {
        if (!corners.is_finite()) return NAN;
        double weight = 1;
        for (i64 coordinate = 0; coordinate < corners.dims; ++coordinate) {
            const Place place = corners.place(coordinate);
            const bool is_slope = slopes >> coordinate & 1;
            if (corners.is_upper(coordinate)) {
                weight *= is_slope ? place.slope : place.way;
            } else {
                weight *= is_slope ? -place.slope : 1 - place.way;
            }
        }
        return weight;
    }

    __device__ void run() const {
        if (corners.point() < corners.count) output[thread_index()] = T(weight());
    }
};
REAL_KERNELS(corner_weights, CornerWeights)
