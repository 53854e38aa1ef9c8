// Stands in for what we use of cuDNN 9, by the definition of a convolution. The toolkit lacks its
// headers, so the numbers here are from its manual.
//
// It has no algorithm for a kernel of one element in several groups, so that checks also go the other way.
#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <algorithm>
#include <array>
#include <vector>

#include "counts.h"
#include "stream.h"
#include "tf32.h"

namespace {
enum Status { SUCCESS = 0, NOT_INITIALIZED = 1001, BAD_PARAM = 2000, NOT_SUPPORTED = 3000 };
enum Type { FLOAT = 0, DOUBLE = 1, HALF = 2, BFLOAT16 = 9 };
enum Math { DEFAULT_MATH = 0, TENSOR_OP_MATH = 1, FMA_MATH = 3 };
constexpr int CROSS_CORRELATION = 1, NCHW = 0;
constexpr size_t WORKSPACE = 512;

struct Handle {
    CUctx_st* context;
    CUstream_st* stream;
};

// A packed tensor or filter, with a depth of 1 if it has none.
struct Array {
    Type type;
    int rank;
    std::array<long, 5> dims;

    size_t plane() const { return dims[2] * dims[3] * dims[4]; }
    size_t len() const { return dims[0] * dims[1] * plane(); }
};

struct Convolution {
    int rank, groups = 1, math = DEFAULT_MATH, compute;
    std::array<long, 3> padding, stride, dilation;
};

// The place of the result among the input, the filter and the output.
enum Pass { TO_INPUT, TO_FILTER, TO_OUTPUT };

struct Problem {
    std::array<Array, 3> arrays;
    Convolution conv;

    Status check(int algorithm) const {
        const auto& [x, w, y] = arrays;
        if (x.type != w.type || x.type != y.type || x.rank != w.rank || x.rank != y.rank || x.rank != conv.rank + 2) return BAD_PARAM;
        if (x.dims[0] != y.dims[0] || x.dims[1] != w.dims[1] * conv.groups || y.dims[1] != w.dims[0] || w.dims[0] % conv.groups) return BAD_PARAM;
        for (int dim = 0; dim < 3; ++dim) {
            const long room = x.dims[2 + dim] + 2 * conv.padding[dim] - (w.dims[2 + dim] - 1) * conv.dilation[dim] - 1;
            if (room < 0 || y.dims[2 + dim] != room / conv.stride[dim] + 1) return BAD_PARAM;
        }
        const bool is_known = algorithm == 1 && conv.compute == (x.type == DOUBLE ? DOUBLE : FLOAT);
        return is_known && (conv.groups == 1 || w.plane() > 1) ? SUCCESS : NOT_SUPPORTED;
    }

    // Unchecked, and so many times as fast. It sees only copies.
    template <class Sum>
    __attribute__((no_sanitize("address", "undefined", "bounds-strict"), optimize("O3"))) void add(Pass pass, Sum* xs, Sum* ws, Sum* ys) const {
        const auto& [x, w, y] = arrays;
        const long inputs = w.dims[1], outputs = w.dims[0] / conv.groups, taps = w.plane(), fine = x.plane(), coarse = y.plane();
        std::vector<long> landings(coarse);
        for (long tap = 0; tap < taps; ++tap) {
            for (long place = 0; place < coarse; ++place) {
                long landing = 0, pitch = 1;
                for (long dim = 2, rest = place, rest_of_tap = tap; dim >= 0 && landing >= 0; --dim) {
                    const long row = rest % y.dims[2 + dim] * conv.stride[dim] + rest_of_tap % w.dims[2 + dim] * conv.dilation[dim] - conv.padding[dim];
                    landing = 0 <= row && row < x.dims[2 + dim] ? landing + row * pitch : -1;
                    pitch *= x.dims[2 + dim], rest /= y.dims[2 + dim], rest_of_tap /= w.dims[2 + dim];
                }
                landings[place] = landing;
            }
            const long* landing = landings.data();
            for (long pair = 0; pair < y.dims[0] * y.dims[1] * inputs; ++pair) {
                const long plane = pair / inputs, input = pair % inputs;
                Sum *from = xs + (plane / outputs * inputs + input) * fine, *to = ys + plane * coarse;
                Sum& weight = ws[(plane % y.dims[1] * inputs + input) * taps + tap];
                double total = 0;
                for (long place = 0; place < coarse; ++place) {
                    if (landing[place] < 0) continue;
                    if (pass == TO_OUTPUT) to[place] += weight * from[landing[place]];
                    else if (pass == TO_INPUT) from[landing[place]] += weight * to[place];
                    else total += from[landing[place]] * to[place];
                }
                if (pass == TO_FILTER) weight += total;
            }
        }
    }

    template <class T, class Sum> void run(Pass pass, std::array<const void*, 3> data, Sum alpha, Sum beta) const {
        std::vector<Sum> values[3];
        for (int at = 0; at < 3; ++at) {
            values[at].resize(arrays[at].len());
            if (at == pass) continue;
            std::copy_n((const T*)data[at], values[at].size(), values[at].begin());
            if (arrays[at].type != FLOAT || conv.math == FMA_MATH) continue;
            std::transform(values[at].begin(), values[at].end(), values[at].begin(), emulator::to_tf32);
        }
        add(pass, values[0].data(), values[1].data(), values[2].data());
        T* result = (T*)data[pass];
        for (const Sum sum : values[pass]) *result = beta == 0 ? alpha * sum : alpha * sum + beta * Sum(*result), ++result;
    }
};

Status enqueue(Handle* handle, Pass pass, Problem problem, int algorithm, std::array<const void*, 3> data, const void* alpha,
               const void* beta, void* workspace, size_t size) {
    if (const Status status = problem.check(algorithm)) return status;
    if (handle->context != emulator::context || !handle->stream || size < WORKSPACE) return BAD_PARAM;
    if (std::any_of(data.begin(), data.end(), [](const void* at) { return uintptr_t(at) % 16; })) return BAD_PARAM;
    const Type type = problem.arrays[0].type;
    const auto factor = [&](const void* at) { return type == DOUBLE ? *(const double*)at : *(const float*)at; };
    emulator::count_launch();
    handle->stream->push([=, alpha = factor(alpha), beta = factor(beta)] {
        memset(workspace, 0, WORKSPACE);
        if (type == DOUBLE) problem.run<double, double>(pass, data, alpha, beta);
        if (type == FLOAT) problem.run<float, float>(pass, data, alpha, beta);
        if (type == HALF) problem.run<__half, float>(pass, data, alpha, beta);
        if (type == BFLOAT16) problem.run<__nv_bfloat16, float>(pass, data, alpha, beta);
    });
    return SUCCESS;
}

Status plan(const Problem& problem, int algorithm, size_t* size) {
    ++emulator::counts.plans;
    return *size = WORKSPACE, problem.check(algorithm);
}

Status describe(Array* array, Type type, int rank, const int* dims) {
    if (rank < 4 || rank > 5 || *std::min_element(dims, dims + rank) < 1) return BAD_PARAM;
    *array = {type, rank, {dims[0], dims[1], 1, 1, 1}};
    std::copy(dims + 2, dims + rank, array->dims.end() - (rank - 2));
    return SUCCESS;
}
}  // namespace

#define ENTRY extern "C"
ENTRY size_t cudnnGetVersion() { return 91300; }
ENTRY size_t cudnnGetCudartVersion() { return 13000; }
ENTRY int cudnnCreate(void** handle) { return emulator::context ? (*handle = new Handle{emulator::context}, SUCCESS) : NOT_INITIALIZED; }
ENTRY int cudnnSetStream(void* handle, CUstream_st* stream) { return ((Handle*)handle)->stream = stream, SUCCESS; }

#define DESCRIPTOR(Name, Kind)                                                                    \
    ENTRY int cudnnCreate##Name##Descriptor(void** made) { return *made = new Kind{}, SUCCESS; }  \
    ENTRY int cudnnDestroy##Name##Descriptor(void* made) { return delete (Kind*)made, SUCCESS; }
DESCRIPTOR(Tensor, Array)
DESCRIPTOR(Filter, Array)
DESCRIPTOR(Convolution, Convolution)

ENTRY int cudnnSetTensorNdDescriptor(void* tensor, int type, int rank, const int* dims, const int* strides) {
    for (int dim = 0; dim < rank; ++dim) {
        if (strides[dim] != (dim + 1 < rank ? strides[dim + 1] * dims[dim + 1] : 1)) return NOT_SUPPORTED;
    }
    return describe((Array*)tensor, Type(type), rank, dims);
}

ENTRY int cudnnSetFilterNdDescriptor(void* filter, int type, int format, int rank, const int* dims) {
    return format == NCHW ? describe((Array*)filter, Type(type), rank, dims) : NOT_SUPPORTED;
}

ENTRY int cudnnSetConvolutionNdDescriptor(void* made, int rank, const int* padding, const int* stride, const int* dilation, int mode, int compute) {
    if (rank < 2 || rank > 3 || mode != CROSS_CORRELATION) return NOT_SUPPORTED;
    Convolution& conv = *(Convolution*)made;
    conv.rank = rank, conv.compute = compute, conv.padding = {}, conv.stride = conv.dilation = {1, 1, 1};
    for (int dim = 0; dim < rank; ++dim) {
        if (padding[dim] < 0 || stride[dim] < 1 || dilation[dim] < 1) return BAD_PARAM;
        const int at = 3 - rank + dim;
        conv.padding[at] = padding[dim], conv.stride[at] = stride[dim], conv.dilation[at] = dilation[dim];
    }
    return SUCCESS;
}

ENTRY int cudnnSetConvolutionGroupCount(void* conv, int groups) { return ((Convolution*)conv)->groups = groups, SUCCESS; }
ENTRY int cudnnSetConvolutionMathType(void* conv, int math) { return ((Convolution*)conv)->math = math, SUCCESS; }

// Each pass names its two operands, and then its result.
#define PASS(Name, pass, first, second, result)                                                                          \
    ENTRY int cudnnGetConvolution##Name##WorkspaceSize(void*, void* of_##first, void* of_##second, void* conv,           \
                                                       void* of_##result, int algorithm, size_t* size) {                 \
        return plan({{*(Array*)of_x, *(Array*)of_w, *(Array*)of_y}, *(Convolution*)conv}, algorithm, size);              \
    }                                                                                                                    \
    ENTRY int cudnnConvolution##Name(void* handle, const void* alpha, void* of_##first, const void* first,               \
                                     void* of_##second, const void* second, void* conv, int algorithm, void* workspace,  \
                                     size_t size, const void* beta, void* of_##result, void* result) {                   \
        const Problem problem = {{*(Array*)of_x, *(Array*)of_w, *(Array*)of_y}, *(Convolution*)conv};                    \
        return enqueue((Handle*)handle, pass, problem, algorithm, {x, w, y}, alpha, beta, workspace, size);              \
    }
PASS(Forward, TO_OUTPUT, x, w, y)
PASS(BackwardData, TO_INPUT, w, y, x)
PASS(BackwardFilter, TO_FILTER, x, y, w)
