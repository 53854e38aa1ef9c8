// Products of tiles in shared memory. 16-bit floats go through tensor cores, and the others through
// plain arithmetic that leaves its sums in the same places.
#pragma once

#include "mma.cuh"
#include "packet.cuh"

// The rows of a block's product. Each warp has 16.
constexpr int ROWS = 16 * WARPS;

template <class T, int HEIGHT, int WIDTH> struct Tile {
    static constexpr int RUN = 16 / sizeof(T);
    struct alignas(16) Run {
        T at[RUN];
    };
    // The margin starts each row in another bank.
    alignas(16) T at[HEIGHT][WIDTH + RUN];

    // Takes the corner of a matrix that starts at a column, and zeros past its ends. The whole block calls it.
    __device__ void load(Pitched<T> matrix, i64 rows, i64 first, i64 columns) {
        for (int run = threadIdx.x; run < HEIGHT * WIDTH / RUN; run += WARPS * LANES) {
            const int row = run / (WIDTH / RUN), column = run % (WIDTH / RUN) * RUN;
            const T* from = matrix[row] + first + column;
            const i64 count = row < rows ? columns - first - column : 0;
            if (count >= RUN && uintptr_t(from) % 16 == 0) {
                *reinterpret_cast<Run*>(&at[row][column]) = *reinterpret_cast<const Run*>(from);
                continue;
            }
#pragma unroll
            for (int i = 0; i < RUN; ++i) at[row][column + i] = i < count ? from[i] : T(0.f);
        }
    }
};

// A thread's part of a product of ROWS × WIDTH: of two rows, two columns in every eight. The other
// columns are with the other three lanes of its quad.
template <class T, int WIDTH> struct Sums {
    using X = Wide<T>;
    X at[WIDTH / 8][4] = {};

    __device__ static int row(int half) { return 16 * warp() + lane() / 4 + 8 * half; }
    __device__ static int column(int eight, int place) { return 8 * eight + 2 * (lane() % 4) + place % 2; }

    // Calls `body` with each sum's half, its column, and the matching sums of this and the others.
    template <class Body, class... Others> __device__ void each(Body body, Others&... others) {
#pragma unroll
        for (int eight = 0; eight < WIDTH / 8; ++eight) {
#pragma unroll
            for (int place = 0; place < 4; ++place) {
                body(place / 2, column(eight, place), at[eight][place], others.at[eight][place]...);
            }
        }
    }

    // Adds `a` times the transpose of `b`. Past `depth` both are zero, and past `columns` nothing is needed.
    template <int DEPTH>
    __device__ void add(const Tile<T, ROWS, DEPTH>& a, const Tile<T, WIDTH, DEPTH>& b, i64 depth, i64 columns) {
        if constexpr (ON_TENSOR_CORES<T>) {
#pragma unroll
            for (int k = 0; k < DEPTH; k += 16) {
                if (k >= depth) break;
                u32 left[4], right[4];
                ldmatrix<false>(left, &a.at[16 * warp() + lane() % 16][k + lane() / 16 * 8]);
#pragma unroll
                for (int n = 0; n < WIDTH; n += 16) {
                    if (n >= columns) break;
                    ldmatrix<false>(right, &b.at[n + lane() % 8 + lane() / 16 * 8][k + lane() / 8 % 2 * 8]);
                    mma<T>(at[n / 8], left, right[0], right[1]);
                    mma<T>(at[n / 8 + 1], left, right[2], right[3]);
                }
            }
        } else {
            const auto packet = [](const T& first) { return zip(widen<T>, reinterpret_cast<const Packet<T>&>(first)); };
#pragma unroll 1
            for (int k = 0; k < DEPTH && k < depth; k += PACKET) {
                const Packet<X> left[2] = {packet(a.at[row(0)][k]), packet(a.at[row(1)][k])};
#pragma unroll
                for (int n = 0; n < WIDTH / 4; ++n) {
                    if (n / 2 * 8 >= columns) break;
                    const Packet<X> right = packet(b.at[column(n / 2, n)][k]);
#pragma unroll
                    for (int i = 0; i < 2 * PACKET; ++i) at[n / 2][i % 2 * 2 + n % 2] += left[i % 2].at[i / 2] * right.at[i / 2];
                }
            }
        }
    }

    // Adds `a`, which stays in registers, times `b`. For tensor cores it is rounded to 16 bits.
    template <int DEPTH> __device__ void add(const Sums<T, DEPTH>& a, const Tile<T, DEPTH, WIDTH>& b, i64 columns) {
        if constexpr (ON_TENSOR_CORES<T>) {
#pragma unroll
            for (int k = 0; k < DEPTH; k += 16) {
                const auto &low = a.at[k / 8], &high = a.at[k / 8 + 1];
                const u32 left[4] = {pair_of<T>(low[0], low[1]), pair_of<T>(low[2], low[3]),
                                     pair_of<T>(high[0], high[1]), pair_of<T>(high[2], high[3])};
#pragma unroll
                for (int n = 0; n < WIDTH; n += 16) {
                    if (n >= columns) break;
                    u32 right[4];
                    ldmatrix<true>(right, &b.at[k + lane() % 16][n + lane() / 16 * 8]);
                    mma<T>(at[n / 8], left, right[0], right[1]);
                    mma<T>(at[n / 8 + 1], left, right[2], right[3]);
                }
            }
        } else {
            // Each lane of the quad in turn lends its columns of `a`.
#pragma unroll 1
            for (int flip = 0; flip < 4; ++flip) {
#pragma unroll
                for (int k = 0; k < DEPTH / 4; ++k) {
                    const X left[2] = {__shfl_xor_sync(ALL_LANES, a.at[k / 2][k % 2], flip),
                                       __shfl_xor_sync(ALL_LANES, a.at[k / 2][2 + k % 2], flip)};
                    const T* right = b.at[column(k / 2, k) ^ 2 * flip];
#pragma unroll
                    for (int n = 0; n < WIDTH / 4; ++n) {
                        if (n / 2 * 8 >= columns) break;
                        const X value = widen(right[column(n / 2, n)]);
                        at[n / 2][n % 2] += left[0] * value;
                        at[n / 2][2 + n % 2] += left[1] * value;
                    }
                }
            }
        }
    }
};

// The fold of a value over the lanes that have one row of some sums.
template <class X, class Fold> __device__ X across_quad(X value, Fold fold) {
    value = fold(value, __shfl_xor_sync(ALL_LANES, value, 1));
    return fold(value, __shfl_xor_sync(ALL_LANES, value, 2));
}
