// Convolutions in three dims as matrix products whose operands are gathered on the way, all taps in
// one launch. A *term* is a tap with a channel of the grid that is read.
#include "tile.cuh"

// The channels of a block's product, and the terms or positions that it sums at once.
constexpr int CHANNELS = 64, DEPTH = 32;
constexpr int MOST_PIECES = 27;

struct Point {
    i64 at[3];
};

struct Box {
    i64 start[3], len[3];

    __device__ i64 volume() const { return len[0] * len[1] * len[2]; }
    __device__ Point point(i64 index) const {
        return {{start[0] + index / len[2] / len[1], start[1] + index / len[2] % len[1], start[2] + index % len[2]}};
    }
    // The inverse, or -1 outside.
    __device__ i64 index(const Point& point) const {
        i64 index = 0;
#pragma unroll
        for (int dim = 0; dim < 3; ++dim) {
            if (u64(point.at[dim] - start[dim]) >= u64(len[dim])) return -1;
            index = index * len[dim] + point.at[dim] - start[dim];
        }
        return index;
    }
};

// [samples, channels, box].
template <class T> struct Piece {
    T* data;
    Box box;
};

// The grid that is read. It is zero outside its pieces.
template <class T> struct Source {
    struct {
        i64 kernel, stride, dilation, padding;
    } windows[3];
    // The channels are those of one group.
    i64 transposed, groups, channels, count;
    Piece<const T> pieces[MOST_PIECES];

    __device__ u32 taps() const { return windows[0].kernel * windows[1].kernel * windows[2].kernel; }
    __device__ u32 terms() const { return taps() * channels; }

    // The channels that a tap of a point lands on, in one group of one sample. Null if they are zero.
    __device__ __noinline__ Pitched<T> locate(i64 slab, Point point, u32 tap) const {
#pragma unroll
        for (int dim = 2; dim >= 0; --dim) {
            const auto& window = windows[dim];
            const i64 shift = tap % u32(window.kernel) * window.dilation - window.padding;
            tap /= u32(window.kernel);
            i64& at = point.at[dim];
            at = transposed ? at - shift : at * window.stride + shift;
            if (!transposed || window.stride == 1) continue;
            if (at % window.stride != 0) return {};
            at /= window.stride;
        }
        for (int piece = 0; piece < count; ++piece) {
            const auto& [data, box] = pieces[piece];
            if (const i64 index = box.index(point); index >= 0) return {data + slab * channels * box.volume() + index, box.volume()};
        }
        return {};
    }

    // Calls `take` with 16 terms of a point, from the `first`. They are zero from the `end` on.
    template <class Take> __device__ void gather(i64 slab, const Point& point, u32 first, u32 end, Take take) const {
        u32 tap = first / u32(channels), channel = first % u32(channels);
        Pitched<T> values = {};
        for (u32 at = 0; at < 16; ++at) {
            const bool is_term = first + at < end;
            if (is_term && (at == 0 || channel == 0)) values = locate(slab, point, tap);
            take(at, is_term && values.data ? *values[channel] : T(0.f));
            if (++channel == channels) channel = 0, ++tap;
        }
    }
};

// Writes a part of a piece. A block has ROWS positions of it, and CHANNELS channels of one group.
template <class T> struct Convolve {
    Source<T> source;
    const T *weight, *bias;
    Piece<T> output;
    Box part;
    // Of one group.
    i64 channels;

    __device__ void run() const {
        __shared__ Tile<T, ROWS, DEPTH> inputs;
        __shared__ Tile<T, CHANNELS, DEPTH> weights;
        const u32 chunks = (channels + CHANNELS - 1) / CHANNELS, tiles = (part.volume() + ROWS - 1) / ROWS;
        const i64 slab = blockIdx.x / chunks / tiles, first = i64(blockIdx.x / chunks % tiles) * ROWS;
        const i64 first_channel = i64(blockIdx.x % chunks) * CHANNELS, group = slab % source.groups;
        const i64 rows = part.volume() - first, columns = channels - first_channel;
        const u32 taps = source.taps(), terms = source.terms(), row = threadIdx.x % ROWS, column = threadIdx.x / ROWS * 16;
        const Point point = part.point(first + row);
        // The weight is [groups, coarse channels, fine channels, taps].
        const i64 to = source.transposed ? taps : terms, from = source.transposed ? channels * taps : taps;
        const T* mine = weight + group * channels * terms + first_channel * to;

        Sums<T, CHANNELS> sums;
        for (u32 start = 0; start < terms; start += DEPTH) {
            __syncthreads();
            source.gather(slab, point, start + column, row < rows ? terms : 0, [&](u32 at, T x) { inputs.at[row][column + at] = x; });
            const u32 term = start + lane();
            const i64 offset = term % u32(source.channels) * from + term / u32(source.channels);
            for (u32 channel = warp(); channel < CHANNELS; channel += WARPS) {
                weights.at[channel][lane()] = term < terms && channel < columns ? mine[channel * to + offset] : T(0.f);
            }
            __syncthreads();
            sums.add(inputs, weights, terms - start, columns);
        }

        const auto place = [&](int half) { return sums.row(half) < rows ? output.box.index(part.point(first + sums.row(half))) : -1; };
        const i64 places[2] = {place(0), place(1)};
        sums.each([&](int half, int channel, Wide<T> sum) {
            if (places[half] < 0 || channel >= columns) return;
            if (bias) sum += widen(bias[group * channels + first_channel + channel]);
            output.data[(slab * channels + first_channel + channel) * output.box.volume() + places[half]] = T(sum);
        });
    }
};
FLOAT_KERNELS(convolve, Convolve)

// What a part of a coarse piece adds to a weight's gradient. A block has ROWS terms and CHANNELS coarse
// channels of one group, and one of some turns at the positions of all samples.
template <class T> struct WeightGradient {
    Source<T> fine;
    Piece<const T> coarse;
    Box part;
    i64 samples, channels, turns;
    // [turns, groups, coarse channels, fine channels, taps].
    Wide<T>* output;

    __device__ void run() const {
        __shared__ Tile<T, ROWS, DEPTH> inputs;
        __shared__ Tile<T, CHANNELS, DEPTH> gradients;
        const u32 taps = fine.taps(), terms = fine.terms();
        const u32 chunks = (channels + CHANNELS - 1) / CHANNELS, tiles = (terms + ROWS - 1) / ROWS;
        const u32 first = blockIdx.x / chunks % tiles * ROWS, job = blockIdx.x / chunks / tiles;
        const i64 first_channel = i64(blockIdx.x % chunks) * CHANNELS, columns = channels - first_channel;
        const i64 group = job % fine.groups, turn = job / fine.groups, positions = samples * part.volume();

        Sums<T, CHANNELS> sums;
        for (i64 start = turn * DEPTH; start < positions; start += turns * DEPTH) {
            const i64 position = start + lane(), slab = position / part.volume() * fine.groups + group;
            const Point point = part.point(position % part.volume());
            const T* values = coarse.data + (slab * channels + first_channel) * coarse.box.volume() + coarse.box.index(point);
            __syncthreads();
            fine.gather(slab, point, first + 16 * warp(), position < positions ? terms : 0,
                        [&](u32 at, T x) { inputs.at[16 * warp() + at][lane()] = x; });
            for (u32 channel = warp(); channel < CHANNELS; channel += WARPS) {
                gradients.at[channel][lane()] = position < positions && channel < columns ? values[channel * coarse.box.volume()] : T(0.f);
            }
            __syncthreads();
            sums.add(inputs, gradients, positions - start, columns);
        }

        sums.each([&](int half, int channel, Wide<T> sum) {
            const u32 term = first + sums.row(half);
            if (term >= terms || channel >= columns) return;
            output[(job * channels + first_channel + channel) * terms + term % u32(fine.channels) * taps + term / u32(fine.channels)] = sum;
        });
    }
};
FLOAT_KERNELS(convolve_to_weight, WeightGradient)
