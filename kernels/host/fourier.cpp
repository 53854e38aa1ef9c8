// Stands in for what we use of cuFFT, by the definition of the transform.
#include <cufft.h>

#include <complex>
#include <cstring>
#include <map>
#include <vector>

#include "counts.h"
#include "stream.h"

namespace {

struct Plan {
    int len, lines;
    cufftType type;
    CUstream_st* stream = nullptr;
    uint64_t last_work = 0;
    bool allocates = true;
    void* work_area = nullptr;
};

constexpr size_t WORK_AREA = 256;

std::mutex mutex;
std::map<cufftHandle, Plan> plans;
cufftHandle newest = 0;

template <class Pair> cufftResult execute(cufftHandle handle, cufftType type, Pair* input, Pair* output, int sign) {
    std::lock_guard lock(mutex);
    Plan& plan = plans.at(handle);
    if (plan.type != type || !plan.stream || plan.allocates || !plan.work_area) return CUFFT_INVALID_PLAN;
    if (sign != CUFFT_FORWARD && sign != CUFFT_INVERSE) return CUFFT_INVALID_VALUE;
    const double turn = (sign == CUFFT_FORWARD ? -2 : 2) * M_PI / plan.len;
    emulator::count_launch();
    plan.last_work = plan.stream->push([=, len = size_t(plan.len), lines = plan.lines, area = plan.work_area] {
        memset(area, 0, WORK_AREA);
        for (size_t start = 0; start < lines * len; start += len) {
            const std::vector<Pair> line(input + start, input + start + len);
            for (size_t mode = 0; mode < len; ++mode) {
                std::complex<double> sum = 0;
                for (size_t at = 0; at < len; ++at) {
                    sum += std::complex<double>(line[at].x, line[at].y) * std::polar(1., turn * (mode * at % len));
                }
                output[start + mode].x = sum.real(), output[start + mode].y = sum.imag();
            }
        }
    });
    return CUFFT_SUCCESS;
}

}  // namespace

cufftResult cufftCreate(cufftHandle* handle) {
    std::lock_guard lock(mutex);
    plans[*handle = ++newest] = {};
    return CUFFT_SUCCESS;
}

cufftResult cufftSetAutoAllocation(cufftHandle handle, int allocates) {
    std::lock_guard lock(mutex);
    plans.at(handle).allocates = allocates;
    return CUFFT_SUCCESS;
}

cufftResult cufftMakePlan1d(cufftHandle handle, int len, cufftType type, int lines, size_t* work_area) {
    if (len < 1 || lines < 1) return CUFFT_INVALID_SIZE;
    if (!emulator::context) return CUFFT_SETUP_FAILED;
    std::lock_guard lock(mutex);
    Plan& plan = plans.at(handle);
    plan.len = len, plan.lines = lines, plan.type = type;
    ++emulator::counts.plans;
    *work_area = WORK_AREA;
    return CUFFT_SUCCESS;
}

cufftResult cufftSetWorkArea(cufftHandle handle, void* area) {
    std::lock_guard lock(mutex);
    plans.at(handle).work_area = area;
    return CUFFT_SUCCESS;
}

cufftResult cufftSetStream(cufftHandle handle, cudaStream_t stream) {
    std::lock_guard lock(mutex);
    plans.at(handle).stream = stream;
    return CUFFT_SUCCESS;
}

cufftResult cufftExecC2C(cufftHandle handle, cufftComplex* input, cufftComplex* output, int sign) {
    return execute(handle, CUFFT_C2C, input, output, sign);
}

cufftResult cufftExecZ2Z(cufftHandle handle, cufftDoubleComplex* input, cufftDoubleComplex* output, int sign) {
    return execute(handle, CUFFT_Z2Z, input, output, sign);
}

// A plan owns the tables of its transforms, so they must be over.
cufftResult cufftDestroy(cufftHandle handle) {
    std::lock_guard lock(mutex);
    const Plan plan = plans.extract(handle).mapped();
    return !plan.stream || plan.stream->demand(plan.last_work) ? CUFFT_SUCCESS : CUFFT_EXEC_FAILED;
}
