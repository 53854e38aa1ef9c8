// Makes each row along a dim from a few others, for pools, upsampling and padding. A thread has one
// element of [slabs, results, width].
#include "number.cuh"

struct Taps {
    struct Run {
        i64 start, end;
        double weight;
    };
    // Where each result's runs start, and then their end. The runs follow.
    const i64* starts;
    i64 slabs, results, sources, width;

    // Calls `body` with each tap's row, its place in [slabs, sources, width], and its weight. Gives this
    // thread's result, or -1 if it has none.
    template <class Body> __device__ i64 each(Body body) const {
        const i64 row = thread_index() / width, slab = row / results, result = row - slab * results;
        if (slab >= slabs) return -1;
        const Run* runs = reinterpret_cast<const Run*>(starts + results + 1);
        for (i64 at = starts[result]; at < starts[result + 1]; ++at) {
            const Run run = runs[at];
            for (i64 tap = run.start; tap < run.end; ++tap) {
                body(tap, (slab * sources + tap) * width + thread_index() - row * width, run.weight);
            }
        }
        return result;
    }
};

template <class T> struct Fold {
    Taps taps;
    const T* input;
    T* output;
    ReduceOp op;
    i64 is_long;
    double divisor;

    template <class X> __device__ void run() const {
        X total = 0;
        bool is_first = true;
        const i64 result = taps.each([&](i64, i64 at, double weight) {
            const X term = times(X(widen(input[at])), X(weight));
            total = is_first ? term : fold(op, total, term);
            is_first = false;
        });
        if constexpr (!std::is_integral_v<T>) total /= X(divisor);
        if (result >= 0) output[thread_index()] = convert<T>(total);
    }

    __device__ void run() const {
        if constexpr (!std::is_integral_v<T>) {
            if (is_long) return run<double>();
        }
        run<Wide<T>>();
    }
};
NUMBER_KERNELS(taps, Fold)

// The row of each result's greatest tap. The first of equals wins, and NaN over all.
template <class T> struct Winners {
    Taps taps;
    const T* input;
    i64* output;

    __device__ void run() const {
        Wide<T> top = 0;
        i64 winner = -1;
        const i64 result = taps.each([&](i64 row, i64 at, double) {
            const Wide<T> x = widen(input[at]);
            if (winner < 0 || x > top || (x != x && top == top)) top = x, winner = row;
        });
        if (result >= 0) output[thread_index()] = winner;
    }
};
FLOAT_KERNELS(winners, Winners)

// By the transposed taps, the sum of the gradients of the results that a row has won.
template <class T> struct ToWinners {
    Taps taps;
    const T* gradient;
    const i64* winners;
    Wide<T>* output;

    __device__ void run() const {
        const i64 row = thread_index() / taps.width % taps.results;
        Wide<T> total = 0;
        if (taps.each([&](i64, i64 at, double) { total += winners[at] == row ? widen(gradient[at]) : 0; }) >= 0) {
            output[thread_index()] = total;
        }
    }
};
FLOAT_KERNELS(to_winners, ToWinners)
