// Attention of some queries to one block of keys. Scores live only in registers.
//
// A block of threads owns ROWS tokens of one head and WIDTH columns of their result, and passes the
// other side's tokens through shared memory, STEP at a time. Wider heads take more blocks, which each
// work out the scores.
#include "exact/random.cuh"
#include "team.cuh"
#include "tile.cuh"

// [samples, heads, tokens, width], whose rows are contiguous.
template <class T> struct Heads {
    const T* data;
    i64 strides[3];

    __device__ Pitched<T> from(i64 sample, i64 head, i64 token) const {
        return {data + sample * strides[0] + head * strides[1] + token * strides[2], strides[2]};
    }
};

// Two ascending runs of the whole sequence.
struct Tokens {
    i64 len, first_len, starts[2];

    __device__ i64 id(i64 at) const { return at < first_len ? starts[0] + at : starts[1] + at - first_len; }
    __device__ i64 below(i64 id) const {
        const auto of_run = [&](int run, i64 count) { return id < starts[run] ? 0 : lesser(count, id - starts[run]); };
        return of_run(0, first_len) + of_run(1, len - first_len);
    }
};

// [samples, heads, queries, all keys].
struct Mask {
    enum : i64 { NONE, ADD, KEEP, HIDE } kind;
    const void* data;
    i64 strides[4];
};

// A contiguous result, in T or left wide.
template <class T> struct Output {
    void* data;
    i64 is_wide;

    __device__ void store(i64 at, Wide<T> value) const {
        if (is_wide) static_cast<Wide<T>*>(data)[at] = value;
        else static_cast<T*>(data)[at] = T(value);
    }
};

template <class T> struct Attention {
    using X = Wide<T>;
    Heads<T> q, k, v;
    // So many heads of queries share one of keys.
    i64 heads, group, width, depth;
    Tokens queries, keys;
    i64 causal;
    double scale;
    Mask masks[2];
    struct {
        Stream stream;
        // A weight is dropped if its 53 random bits are below this.
        u64 threshold;
        double scale;
        // Of its position among all weights: the start, and the steps of a sample, a head and a query.
        u64 start, strides[3];
    } dropout;

    // Whether all of so many queries see all of so many keys, with nothing added.
    __device__ bool is_plain(i64 query, i64 queries_len, i64 key, i64 keys_len) const {
        return !masks[0].kind && query + queries_len <= queries.len && key + keys_len <= keys.len &&
               !(causal && keys.id(key + keys_len - 1) > queries.id(query));
    }

    __device__ __noinline__ X masked(X score, i64 sample, i64 head, i64 query, i64 id) const {
        for (const Mask& mask : masks) {
            const i64 at = sample * mask.strides[0] + head * mask.strides[1] + query * mask.strides[2] + id * mask.strides[3];
            if (mask.kind == Mask::ADD) score += widen(static_cast<const T*>(mask.data)[at]);
            else if (mask.kind && (static_cast<const u8*>(mask.data)[at] != 0) == (mask.kind == Mask::HIDE)) return -INFINITY;
        }
        return score;
    }

    __device__ X score(X product, i64 sample, i64 head, i64 query, i64 key) const {
        if (query >= queries.len || key >= keys.len || (causal && keys.id(key) > queries.id(query))) return -INFINITY;
        return masks[0].kind ? masked(product * X(scale), sample, head, query, keys.id(key)) : product * X(scale);
    }

    // What dropout multiplies a weight by.
    __device__ X kept(i64 sample, i64 head, i64 query, i64 key) const {
        const u64 position = dropout.start + sample * dropout.strides[0] + head * dropout.strides[1] +
                             queries.id(query) * dropout.strides[2] + keys.id(key);
        return dropout.stream.bits(position) >> 11 < dropout.threshold ? 0 : X(dropout.scale);
    }

    // The keys that the queries before `end` see.
    __device__ i64 seen_by(i64 end) const {
        return causal ? keys.below(queries.id(lesser(end, queries.len) - 1) + 1) : keys.len;
    }

    // Two instructions, whose error is far below that of 16 bits.
    __device__ static X decay(X x) { return sizeof(T) == 2 ? exp2f(x * X(M_LOG2E)) : exp(x); }
};

// What a block of threads owns. Late tokens see more, and so start first.
struct Job {
    i64 sample, head, first, column;

    __device__ Job(i64 heads, i64 tokens, i64 columns, int width, bool reverses) {
        const u32 chunks = (columns + width - 1) / width, tiles = (tokens + ROWS - 1) / ROWS;
        const u32 tile = blockIdx.x / chunks % tiles, slab = blockIdx.x / chunks / tiles;
        sample = slab / u32(heads), head = slab % u32(heads);
        first = i64(reverses ? tiles - 1 - tile : tile) * ROWS, column = i64(blockIdx.x % chunks) * width;
    }
};

// The block's own rows of one tensor, and the passing rows of another.
template <class T, int WIDTH, int STEP> struct Pair {
    Tile<T, ROWS, WIDTH> own;
    Tile<T, STEP, WIDTH> other;

    // Each own row times each other row. No thread may still be reading the tiles. Own rows that fit are
    // loaded only the first time.
    __device__ Sums<T, STEP> products(Pitched<T> mine, i64 rows, Pitched<T> theirs, i64 count, i64 width, bool is_first) {
        Sums<T, STEP> sums;
        for (i64 column = 0; column < width; column += WIDTH) {
            if (column > 0) __syncthreads();
            if (is_first || width > WIDTH) own.load(mine, rows, column, width);
            other.load(theirs, count, column, width);
            __syncthreads();
            sums.add(own, other, width - column, count);
        }
        return sums;
    }
};

// `src/local/attention/cuda.rs` works out its size.
template <class Shared> __device__ Shared& shared_as() {
    extern __shared__ u64 on_chip[];
    return *reinterpret_cast<Shared*>(on_chip + uintptr_t(on_chip) / 8 % 2);
}

template <class T, int WIDTH, int STEP> struct Forward : Attention<T> {
    using X = Wide<T>;
    // Null, or the result over earlier blocks. Statistics are each query's top score, and its total
    // of `exp(score - top)`.
    const X *earlier, *earlier_statistics;
    Output<T> result;
    X* statistics;

    struct Shared {
        Pair<T, WIDTH, STEP> pair;
        Tile<T, STEP, WIDTH> values;
    };

    __device__ void run() const {
        const Attention<T>& a = *this;
        auto& [pair, values] = shared_as<Shared>();
        const Job job(a.heads, a.queries.len, a.depth, WIDTH, true);
        const i64 rows = a.queries.len - job.first, columns = a.depth - job.column, end = a.seen_by(job.first + ROWS);
        const i64 first_row = (job.sample * a.heads + job.head) * a.queries.len + job.first, shared_head = job.head / a.group;
        Sums<T, WIDTH> sums;
        const int row[2] = {sums.row(0), sums.row(1)};
        // A lane's total is of its own columns.
        X top[2], total[2];
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            const X* before = earlier && row[half] < rows ? earlier_statistics + 2 * (first_row + row[half]) : nullptr;
            top[half] = before ? before[0] : cuda::std::numeric_limits<X>::lowest();
            total[half] = before ? before[1] : 0;
        }
        sums.each([&](int half, int column, X& sum) {
            if (total[half] != 0 && column < columns) sum = total[half] * earlier[(first_row + row[half]) * a.depth + job.column + column];
        });
        if (lane() % 4 > 0) total[0] = total[1] = 0;

        for (i64 key = 0; key < end; key += STEP) {
            __syncthreads();
            values.load(a.v.from(job.sample, shared_head, key), end - key, job.column, a.depth);
            auto scores = pair.products(a.q.from(job.sample, job.head, job.first), rows,
                                        a.k.from(job.sample, shared_head, key), end - key, a.width, key == 0);
            if (a.is_plain(job.first, ROWS, key, STEP)) {
                scores.each([&](int, int, X& x) { x *= X(a.scale); });
            } else {
                scores.each([&](int half, int column, X& x) { x = a.score(x, job.sample, job.head, job.first + row[half], key + column); });
            }
            // A NaN that this skips still reaches the total.
            X higher[2] = {top[0], top[1]}, factor[2];
            scores.each([&](int half, int, X x) { higher[half] = fmax(higher[half], x); });
#pragma unroll
            for (int half = 0; half < 2; ++half) {
                higher[half] = across_quad(higher[half], [](X x, X y) { return fmax(x, y); });
                factor[half] = a.decay(top[half] - higher[half]);
                top[half] = higher[half], total[half] *= factor[half];
            }
            scores.each([&](int half, int, X& x) { total[half] += x = a.decay(x - top[half]); });
            if (a.dropout.threshold) {
                scores.each([&](int half, int column, X& x) { x *= a.kept(job.sample, job.head, job.first + row[half], key + column); });
            }
            sums.each([&](int half, int, X& sum) { sum *= factor[half]; });
            sums.add(scores, values, columns);
        }

#pragma unroll
        for (int half = 0; half < 2; ++half) {
            total[half] = across_quad(total[half], [](X x, X y) { return x + y; });
            if (row[half] >= rows || job.column > 0 || lane() % 4 > 0) continue;
            statistics[2 * (first_row + row[half])] = top[half];
            statistics[2 * (first_row + row[half]) + 1] = total[half];
        }
        const X share[2] = {total[0] == 0 ? 0 : 1 / total[0], total[1] == 0 ? 0 : 1 / total[1]};
        sums.each([&](int half, int column, X sum) {
            if (row[half] < rows && column < columns) result.store((first_row + row[half]) * a.depth + job.column + column, sum * share[half]);
        });
    }
};

// One launch owns queries, and another keys and values, so that no sum is added to atomically.
template <class T, int WIDTH, int STEP, bool OWNS_KEYS> struct Backward : Attention<T> {
    using X = Wide<T>;
    Heads<T> g;
    const X *statistics, *overlaps;
    // The gradients of the queries or the keys, and of the values.
    Output<T> of_own, of_values;

    struct Query {
        X top, share, overlap;
    };
    struct Shared {
        // Queries with keys, and gradients with values.
        Pair<T, WIDTH, STEP> pairs[2];
        Query queries[ROWS];
    };

    __device__ void run() const {
        const Attention<T>& a = *this;
        auto& [pairs, of_queries] = shared_as<Shared>();
        const i64 heads = OWNS_KEYS ? a.heads / a.group : a.heads, len = OWNS_KEYS ? a.keys.len : a.queries.len;
        const Job job(heads, len, OWNS_KEYS && a.depth > a.width ? a.depth : a.width, WIDTH, !OWNS_KEYS);
        const i64 start = OWNS_KEYS && a.causal ? a.queries.below(a.keys.id(job.first)) : 0;
        const i64 end = OWNS_KEYS ? a.queries.len : a.seen_by(job.first + ROWS), rows = len - job.first;
        const i64 first_head = OWNS_KEYS ? job.head * a.group : job.head, shared_head = first_head / a.group;
        Sums<T, WIDTH> own, values;
        const int row[2] = {own.row(0), own.row(1)};

        for (i64 head = first_head; head < first_head + (OWNS_KEYS ? a.group : 1); ++head) {
            for (i64 at = start; at < end; at += STEP) {
                const bool is_first = head == first_head && at == start;
                const i64 query = OWNS_KEYS ? at : job.first, key = OWNS_KEYS ? job.first : at;
                const Pitched<T> rows_of[2][2] = {{a.q.from(job.sample, head, query), g.from(job.sample, head, query)},
                                                  {a.k.from(job.sample, shared_head, key), a.v.from(job.sample, shared_head, key)}};
                const auto &mine = rows_of[OWNS_KEYS], &theirs = rows_of[!OWNS_KEYS];
                __syncthreads();
                if ((OWNS_KEYS || is_first) && threadIdx.x < ROWS) {
                    const i64 index = (job.sample * a.heads + head) * a.queries.len + query + threadIdx.x;
                    const X total = query + threadIdx.x < a.queries.len ? statistics[2 * index + 1] : 0;
                    of_queries[threadIdx.x] = total == 0 ? Query{} : Query{statistics[2 * index], 1 / total, overlaps[index]};
                }
                auto weights = pairs[0].products(mine[0], rows, theirs[0], end - at, a.width, is_first);
                auto slopes = pairs[1].products(mine[1], rows, theirs[1], end - at, a.depth, is_first);
                if (a.width > WIDTH || a.depth > WIDTH) {
                    __syncthreads();
                    pairs[0].other.load(theirs[0], end - at, job.column, a.width);
                    pairs[1].other.load(theirs[1], end - at, job.column, a.depth);
                    __syncthreads();
                }

                const auto query_of = [&](int half, int column) { return OWNS_KEYS ? column : row[half]; };
                const auto key_of = [&](int half, int column) { return key + (OWNS_KEYS ? row[half] : column); };
                if (a.is_plain(query, OWNS_KEYS ? STEP : ROWS, key, OWNS_KEYS ? ROWS : STEP)) {
                    weights.each([&](int, int, X& x) { x *= X(a.scale); });
                } else {
                    weights.each([&](int half, int column, X& x) {
                        x = a.score(x, job.sample, head, query + query_of(half, column), key_of(half, column));
                    });
                }
                weights.each([&](int half, int column, X& weight, X& slope) {
                    const int place = query_of(half, column);
                    const Query& of = shared_as<Shared>().queries[place];
                    const X kept = a.dropout.threshold ? a.kept(job.sample, head, query + place, key_of(half, column)) : 1;
                    const X soft = a.decay(weight - of.top) * of.share;
                    slope = weight == X(-INFINITY) ? 0 : soft * (slope * kept - of.overlap);
                    weight = soft * kept;
                }, slopes);
                own.add(slopes, pairs[0].other, a.width - job.column);
                if constexpr (OWNS_KEYS) values.add(weights, pairs[1].other, a.depth - job.column);
            }
        }

        const i64 first_row = (job.sample * heads + job.head) * len + job.first;
        const auto store = [&](Sums<T, WIDTH>& sums, const Output<T>& output, i64 width, X scale) {
            sums.each([&](int half, int column, X sum) {
                if (row[half] < rows && job.column + column < width) output.store((first_row + row[half]) * width + job.column + column, sum * scale);
            });
        };
        store(own, of_own, a.width, a.scale);
        if constexpr (OWNS_KEYS) store(values, of_values, a.depth, 1);
    }
};

// As `Call` in `src/local/attention/cuda.rs` picks them.
#define ATTENTION(T, WIDTH, STEP)                                                    \
    KERNEL(attention_##WIDTH##_##T, Forward<T, WIDTH, STEP>)                         \
    KERNEL(attention_to_queries_##WIDTH##_##T, Backward<T, WIDTH, STEP, false>)      \
    KERNEL(attention_to_keys_##WIDTH##_##T, Backward<T, WIDTH, STEP, true>)
ATTENTION(bf16, 64, 64)
ATTENTION(bf16, 128, 32)
ATTENTION(f16, 64, 64)
ATTENTION(f16, 128, 32)
ATTENTION(f32, 64, 32)
ATTENTION(f64, 32, 16)

// Each row of one tensor times that of another.
template <class T> struct Overlap {
    using X = Wide<T>;
    Team team;
    Heads<T> a, b;
    X* output;
    i64 rows, heads, tokens, width;

    __device__ void run() const {
        const i64 row = lesser(team.index(), rows - 1), slab = row / tokens;
        const T *x = a.from(slab / heads, slab % heads, row % tokens).data, *y = b.from(slab / heads, slab % heads, row % tokens).data;
        const X sum = team.sum<X>(width, [&](Columns columns) {
            return zip([](X x, X y) { return x * y; }, columns.read(x), columns.read(y));
        });
        if (team.index() < rows && team.member() == 0) output[row] = sum;
    }
};
FLOAT_KERNELS(attention_overlap, Overlap)
