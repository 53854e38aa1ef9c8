// Weighted sums of a few columns of [channels, sources], or their transpose, with a thread for each
// element of [channels, results]. Nothing is atomic.
#include "number.cuh"

template <class T> struct Blend {
    using X = Wide<T>;
    const T* input;
    // A weight for each tap. A point has `taps` of them.
    const X* weights;
    // Without `starts`, each tap's column. With it, the taps grouped by their column.
    const i64 *list, *starts;
    i64 taps, channels, sources, results;
    X* output;

    __device__ void run() const {
        const i64 channel = thread_index() / results, result = thread_index() - channel * results;
        if (channel >= channels) return;
        const T* row = input + channel * sources;
        const i64 start = starts ? starts[result] : result * taps, end = starts ? starts[result + 1] : start + taps;
        const auto add = [&](auto sum) {
            for (i64 at = start; at < end; ++at) {
                const i64 tap = starts ? list[at] : at, source = starts ? tap / taps : list[at];
                sum += weights[tap] * (source < sources ? widen(row[source]) : X(0));
            }
            return X(sum);
        };
        output[thread_index()] = end - start > LONG_SUM ? add(0.) : add(X(0));
    }
};
FLOAT_KERNELS(blend, Blend)
