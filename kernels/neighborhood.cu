// Attention of each query of a block of a grid to a window of keys. Scores stay in registers. A team of at
// most a warp has one row, and each member one packet of its result. Wider rows take several teams.
#include "team.cuh"

// Rows along one dim, a dilation apart, counted within a block.
struct DilatedRun {
    i64 first, count;
};

struct WindowAxis {
    i64 len, window, dilation;
    // The rows of the block of queries, and of the block of keys.
    DilatedRun queries, keys;

    // How many rows before `end` are in a group.
    __device__ i64 members(i64 group, i64 end) const { return (end + dilation - 1 - group) / dilation; }

    __device__ DilatedRun keys_of(i64 query) const {
        const i64 row = queries.first + query, group = row % dilation;
        const i64 start = lesser(max(row / dilation - window / 2, i64(0)), members(group, len) - window);
        return {group + start * dilation - keys.first, window};
    }

    __device__ DilatedRun queries_of(i64 key) const {
        const i64 row = keys.first + key, group = row % dilation, at = row / dilation, all = members(group, len);
        const i64 start = max(at < window ? 0 : at + 1 + window / 2 - window, members(group, queries.first));
        const i64 end = lesser(at + window >= all ? all : at + 1 + window / 2, members(group, queries.first + queries.count));
        return {group + start * dilation - queries.first, max(end - start, i64(0))};
    }
};

struct Geometry {
    WindowAxis axes[3];
    i64 slabs;
};

// The rows that a team's own row meets: the keys of a query, or the queries of a key.
struct Partners {
    i64 own, first = 0, count = 1, counts[3], steps[3];
    bool is_active;

    __device__ Partners(const Geometry& geometry, i64 row, bool of_query) : own(row) {
        i64 stride = 1;
#pragma unroll
        for (int dim = 2; dim >= 0; --dim) {
            const WindowAxis& axis = geometry.axes[dim];
            const i64 len = of_query ? axis.queries.count : axis.keys.count;
            const DilatedRun run = of_query ? axis.keys_of(row % len) : axis.queries_of(row % len);
            first += run.first * stride, count *= run.count;
            counts[dim] = run.count, steps[dim] = axis.dilation * stride;
            row /= len, stride *= of_query ? axis.keys.count : axis.queries.count;
        }
        first += row * stride;
        is_active = row < geometry.slabs;
        if (!is_active) own = count = 0;
    }

    // Calls `body` with each. The teams of a warp shuffle together, so one that is done goes on with
    // row 0, and is told so.
    template <class Body> __device__ void each(Body body) const {
        const i64 most = Team{LANES}.across(count, [](i64 a, i64 b) { return max(a, b); });
        for (i64 at = 0, z = 0, y = 0, x = 0; at < most; ++at) {
            body(at < count ? first + z * steps[0] + y * steps[1] + x * steps[2] : 0, at < count);
            if (++x == counts[2]) x = 0, ++y;
            if (y == counts[1]) y = 0, ++z;
        }
    }
};

template <class T> struct Operands {
    using X = Wide<T>;
    Team team;
    // The teams of a row.
    i64 parts;
    Geometry geometry;
    const T *q, *k, *v;
    i64 width, value_width;
    double scale;

    __device__ Partners partners(bool of_query) const { return Partners(geometry, team.index() / parts, of_query); }
    __device__ i64 packet() const { return team.index() % parts * team.size + team.member(); }

    __device__ X dot(const T* a, i64 row_a, const T* b, i64 row_b, i64 len) const {
        return team.sum<X>(len, [&](Columns columns) {
            return zip([](X a, X b) { return a * b; }, columns.read(a + row_a * len), columns.read(b + row_b * len));
        });
    }

    __device__ X score(i64 query, i64 key) const { return dot(q, query, k, key, width) * X(scale); }

    // This member's packet of `total` becomes `keep` times itself, plus `factor` times that of a row.
    __device__ void add(Packet<X>& total, X keep, X factor, const T* rows, i64 row, i64 len) const {
        if (packet() >= packets(len)) return;
        total = zip([&](X sum, X x) { return sum * keep + factor * x; }, total, Columns(packet(), len).read(rows + row * len));
    }

    template <class U> __device__ void write(U* rows, const Partners& of, i64 len, const Packet<X>& total, X factor) const {
        if (!of.is_active || packet() >= packets(len)) return;
        Columns(packet(), len).write(rows + of.own * len, zip([&](X x) { return x * factor; }, total));
    }
};

// A softmax that takes one score after another.
template <class X> struct RunningSoftmax {
    X top = cuda::std::numeric_limits<X>::lowest(), total = 0;
    // What the last score has left of the earlier terms, and its own term.
    X keep, term;

    __device__ void take(X score) {
        const X next = score > top ? score : top;
        keep = exp(top - next), term = exp(score - next);
        top = next, total = total * keep + term;
    }
};

template <class T> struct Attend {
    using X = Wide<T>;
    Operands<T> x;
    T* output;

    __device__ void run() const {
        const Partners keys = x.partners(true);
        RunningSoftmax<X> softmax;
        Packet<X> y{};
        keys.each([&](i64 key, bool) {
            softmax.take(x.score(keys.own, key));
            x.add(y, softmax.keep, softmax.term, x.v, key, x.value_width);
        });
        x.write(output, keys, x.value_width, y, 1 / softmax.total);
    }
};
FLOAT_KERNELS(neighborhood, Attend)

// The gradient of the queries, and for each its top score, the reciprocal of its sum, and the
// weighted mean of the gradients of its weights.
template <class T> struct ToQueries {
    using X = Wide<T>;
    Operands<T> x;
    const T* gradient;
    X *of_queries, *statistics;

    __device__ void run() const {
        const Partners keys = x.partners(true);
        const auto of_weight = [&](i64 key) { return x.dot(gradient, keys.own, x.v, key, x.value_width); };
        RunningSoftmax<X> softmax;
        X mean = 0;
        keys.each([&](i64 key, bool) {
            softmax.take(x.score(keys.own, key));
            mean = mean * softmax.keep + softmax.term * of_weight(key);
        });
        const X share = 1 / softmax.total;
        mean *= share;
        Packet<X> total{};
        keys.each([&](i64 key, bool) {
            const X weight = exp(x.score(keys.own, key) - softmax.top) * share;
            x.add(total, 1, weight * (of_weight(key) - mean), x.k, key, x.width);
        });
        x.write(of_queries, keys, x.width, total, X(x.scale));
        if (!keys.is_active || x.packet() > 0) return;
        X* own = statistics + 3 * keys.own;
        own[0] = softmax.top, own[1] = share, own[2] = mean;
    }
};
FLOAT_KERNELS(neighborhood_queries, ToQueries)

// Each key gathers from the queries that see it, so nothing is atomic.
template <class T> struct ToKeys {
    using X = Wide<T>;
    Operands<T> x;
    const T* gradient;
    const X* statistics;
    X *of_keys, *of_values;

    __device__ void run() const {
        const Partners queries = x.partners(false);
        Packet<X> of_key{}, of_value{};
        queries.each([&](i64 query, bool counts) {
            const X* its = statistics + 3 * query;
            const X weight = exp(x.score(query, queries.own) - its[0]) * its[1];
            const X of_weight = x.dot(gradient, query, x.v, queries.own, x.value_width);
            if (!counts) return;
            x.add(of_key, 1, weight * (of_weight - its[2]), x.q, query, x.width);
            x.add(of_value, 1, weight, gradient, query, x.value_width);
        });
        x.write(of_keys, queries, x.width, of_key, X(x.scale));
        x.write(of_values, queries, x.value_width, of_value, 1);
    }
};
FLOAT_KERNELS(neighborhood_keys, ToKeys)
