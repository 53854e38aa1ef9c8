// Sums and linear maps over the planes of [outer, entries, inner], for group and batch norms. A
// *table* has a number for each entry.
#include "team.cuh"

template <class T> struct Planes {
    using X = Wide<T>;
    const T* values;
    i64 outer, entries, inner;
    // Null, or tables of sums over `count` values: of those, and then of the deviations from their
    // mean and of the squares of those.
    const X *sums, *moments;
    double count, eps;

    struct Statistics {
        X center = 0, offset = 0, scale = 1;

        __device__ X normal(X x) const { return (x - center - offset) * scale; }
    };

    __device__ Statistics statistics(i64 entry) const {
        Statistics of;
        if (sums) of.center = sums[entry] / X(count);
        if (!moments) return of;
        of.offset = moments[entry] / X(count);
        of.scale = 1 / sqrt(relu(moments[entries + entry] / X(count) - of.offset * of.offset) + X(eps));
        return of;
    }
};

// With n for the normalized values, and a for the factors or else n: Σ a, and perhaps Σ a n. A team has one
// of some turns at the packets of an entry.
template <class T> struct Moments {
    using X = Wide<T>;
    Team team;
    Planes<T> planes;
    const T* factors;
    i64 turns, tables;
    // [turns, tables, entries].
    X* output;

    __device__ void run() const {
        const i64 entry = team.index() % planes.entries, turn = team.index() / planes.entries, width = packets(planes.inner);
        const auto statistics = planes.statistics(entry);
        const auto add = [](X a, X b) { return a + b; };
        X first = 0, second = 0;
        for (i64 at = turn * team.size + team.member(); turn < turns && at < planes.outer * width; at += turns * team.size) {
            const i64 row = planes.outer == 1 ? 0 : at / width, start = (row * planes.entries + entry) * planes.inner;
            const Columns columns(at - row * width, planes.inner);
            const auto n = zip([&](X x) { return statistics.normal(x); }, columns.read(planes.values + start));
            const auto a = factors ? columns.read(factors + start) : n;
            first = columns.fold_into(first, a, add);
            second = columns.fold_into(second, zip([](X a, X n) { return a * n; }, a, n), add);
        }
        first = team.across(first, add), second = team.across(second, add);
        if (turn >= turns || team.member() > 0) return;
        output[turn * tables * planes.entries + entry] = first;
        if (tables > 1) output[(turn * tables + 1) * planes.entries + entry] = second;
    }
};
FLOAT_KERNELS(plane_moments, Moments)

// A norm's result, or with a gradient that of its input.
template <class T> struct Normalize {
    using X = Wide<T>;
    Planes<T> planes;
    const T* gradient;
    // For each channel, which is the last dim of a table.
    const X* weight;
    i64 channels;
    // Without a gradient, each channel's bias. With one, tables of Σ g weight and Σ g weight n.
    const X* shifts;
    T* output;

    __device__ void run() const {
        const Cell cell(thread_index(), planes.inner);
        if (cell.row >= planes.outer * planes.entries) return;
        const i64 entry = cell.row % planes.entries, start = cell.row * planes.inner;
        const auto statistics = planes.statistics(entry);
        const X factor = weight[entry % channels];
        auto y = zip([&](X x) { return statistics.normal(x); }, cell.columns.read(planes.values + start));
        if (gradient) {
            const X shift = shifts[entry] / X(planes.count), tilt = shifts[planes.entries + entry] / X(planes.count);
            y = zip([&](X g, X n) { return (g * factor - shift - n * tilt) * statistics.scale; }, cell.columns.read(gradient + start), y);
        } else {
            y = zip([&, bias = shifts[entry % channels]](X n) { return n * factor + bias; }, y);
        }
        cell.columns.write(output + start, y);
    }
};
FLOAT_KERNELS(plane_normalize, Normalize)
