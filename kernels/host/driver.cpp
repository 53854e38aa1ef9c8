// Stands in for the CUDA driver. A GPU's memory is the heap, where ASan guards every tensor.
#include <cuda.h>

#include <cstdlib>
#include <cstring>
#include <sstream>

#include "block.h"
#include "counts.h"
#include "stream.h"

using namespace emulator;

thread_local CUctx_st* emulator::context;

struct CUevent_st {
    // Several threads may record and wait at once.
    std::mutex mutex;
    std::pair<std::shared_ptr<CUstream_st>, uint64_t> mark;
    // The thread that recorded it, and its `transfer_start`.
    std::pair<Counts*, uint64_t> transfer;

    auto get() {
        std::lock_guard lock(mutex);
        return mark;
    }
};

namespace {

thread_local std::string missing_kernel;
constexpr size_t MEMORY = size_t(4) << 30;

// EMULATOR_GPUS is how many the machine has.
std::vector<CUctx_st>& visible() {
    static auto& gpus = *[] {
        const char *count = getenv("EMULATOR_GPUS"), *chosen = getenv("CUDA_VISIBLE_DEVICES");
        const int all = count ? atoi(count) : 1;
        const auto gpus = new std::vector<CUctx_st>;
        for (int gpu = 0; !chosen && gpu < all; ++gpu) gpus->push_back({gpu});
        std::istringstream list(chosen ? chosen : "");
        for (int gpu; list >> gpu && 0 <= gpu && gpu < all; list.ignore()) gpus->push_back({gpu});
        return gpus;
    }();
    return gpus;
}

template <class T, class U> CUresult give(T* output, U value) {
    *output = T(value);
    return CUDA_SUCCESS;
}

CUresult enqueue(CUstream stream, std::function<void()> work) {
    if (uintptr_t(stream) <= uintptr_t(CU_STREAM_PER_THREAD)) die("the default streams are not emulated");
    if (stream->context != context) return CUDA_ERROR_INVALID_CONTEXT;
    has_new_work = true;
    stream->push(std::move(work));
    return CUDA_SUCCESS;
}

CUresult copy(void* to, const void* from, size_t bytes, CUstream stream) {
    return enqueue(stream, [=] { if (bytes) memcpy(to, from, bytes); });
}

// The parameters of a launch, copied from a list of pointers or from one buffer.
std::vector<std::vector<char>> parameters_of(const Kernel& kernel, void** list, void** extra) {
    const auto& sizes = kernel.parameter_sizes;
    if (extra) {
        if (list || extra[0] != CU_LAUNCH_PARAM_BUFFER_POINTER || extra[2] != CU_LAUNCH_PARAM_BUFFER_SIZE ||
            extra[4] != CU_LAUNCH_PARAM_END || sizes != std::vector{*(size_t*)extra[3]}) {
            die(std::string(kernel.name) + ": the arguments are not the size of the kernel's struct");
        }
        list = &extra[1];
    }
    std::vector<std::vector<char>> values;
    for (size_t at = 0; at < sizes.size(); ++at) values.emplace_back((char*)list[at], (char*)list[at] + sizes[at]);
    return values;
}

}  // namespace

extern "C" Counts emulator_counts() { return counts; }

CUresult cuInit(unsigned) { return visible().empty() ? CUDA_ERROR_NO_DEVICE : CUDA_SUCCESS; }
CUresult cuDeviceGetCount(int* count) { return give(count, visible().size()); }
CUresult cuDeviceTotalMem(size_t* bytes, CUdevice) { return give(bytes, MEMORY); }
CUresult cuMemGetInfo(size_t* free, size_t* total) { return give(free, *total = MEMORY); }

CUresult cuDriverGetVersion(int* version) {
    const char* older = getenv("EMULATOR_DRIVER");
    return give(version, older ? atoi(older) : CUDA_VERSION);
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
    return size_t(ordinal) < visible().size() ? give(device, ordinal) : CUDA_ERROR_INVALID_DEVICE;
}

CUresult cuDeviceGetName(char* name, int size, CUdevice device) {
    snprintf(name, size, "emulated GPU %d", visible()[device].gpu);
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetUuid(CUuuid* uuid, CUdevice device) { return give(uuid, CUuuid{{char(visible()[device].gpu)}}); }

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice) {
    switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED: return give(value, 1);
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: return give(value, 9);
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: return give(value, 0);
    default: return CUDA_ERROR_NOT_SUPPORTED;
    }
}

CUresult cuGetErrorName(CUresult error, const char** name) {
    return give(name, error == CUDA_ERROR_NOT_FOUND ? missing_kernel.c_str() : "emulated");
}

CUresult cuGetErrorString(CUresult error, const char** text) { return cuGetErrorName(error, text); }

CUresult cuDevicePrimaryCtxRetain(CUcontext* primary, CUdevice device) { return give(primary, &visible()[device]); }
CUresult cuDevicePrimaryCtxRelease(CUdevice) { return CUDA_SUCCESS; }
CUresult cuCtxGetCurrent(CUcontext* current) { return give(current, context); }
CUresult cuCtxSetCurrent(CUcontext current) { return give(&context, current); }
CUresult cuCtxGetStreamPriorityRange(int* least, int* greatest) { return give(greatest, (*least = 0) - 5); }
// cudarc calls it only before a device's first stream, when there is nothing to wait for.
CUresult cuCtxSynchronize() { return CUDA_SUCCESS; }

CUresult cuStreamCreate(CUstream* stream, unsigned) {
    if (!context) return CUDA_ERROR_INVALID_CONTEXT;
    const auto created = std::make_shared<CUstream_st>(context);
    created->open();
    return give(stream, created.get());
}

CUresult cuStreamCreateWithPriority(CUstream* stream, unsigned flags, int) { return cuStreamCreate(stream, flags); }
CUresult cuStreamIsCapturing(CUstream, CUstreamCaptureStatus* status) { return give(status, 0); }

CUresult cuStreamDestroy(CUstream stream) {
    stream->shared_from_this()->close();
    return CUDA_SUCCESS;
}

CUresult cuStreamSynchronize(CUstream stream) {
    count_wait();
    stream->wait(stream->last());
    return CUDA_SUCCESS;
}

CUresult cuEventCreate(CUevent* event, unsigned) { return give(event, new CUevent_st); }

CUresult cuEventDestroy(CUevent event) {
    delete event;
    return CUDA_SUCCESS;
}

CUresult cuEventRecord(CUevent event, CUstream stream) {
    ++counts.events;
    has_new_work = true;
    std::lock_guard lock(event->mutex);
    event->mark = {stream->shared_from_this(), stream->last()};
    event->transfer = {&counts, std::exchange(transfer_start, 0)};
    return CUDA_SUCCESS;
}

CUresult cuEventQuery(CUevent event) {
    count_wait();
    const auto [stream, number] = event->get();
    return !stream || stream->demand(number) ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
}

CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned) {
    const auto mark = event->get();
    if (const auto [thread, start] = event->transfer; thread == &counts && start > 0) count_overlap(start);
    if (mark.first && mark.first.get() != stream) stream->push([=] { mark.first->wait(mark.second); });
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetMemPool(CUmemoryPool* pool, CUdevice device) { return give(pool, &visible()[device]); }
CUresult cuMemPoolSetAttribute(CUmemoryPool, CUmemPool_attribute, void*) { return CUDA_SUCCESS; }
CUresult cuMemPoolTrimTo(CUmemoryPool, size_t) { return CUDA_SUCCESS; }

CUresult cuMemAllocAsync(CUdeviceptr* address, size_t bytes, CUstream stream) {
    void* memory = nullptr;
    if (bytes > MEMORY || (bytes > 0 && posix_memalign(&memory, 256, bytes) != 0)) return CUDA_ERROR_OUT_OF_MEMORY;
    *address = CUdeviceptr(memory);
    counts.allocated += bytes;
    // NaN or -1 in every dtype. It also wipes what another stream wrote too early.
    return enqueue(stream, [=] { if (bytes) memset(memory, 0xff, bytes); });
}

CUresult cuMemFreeAsync(CUdeviceptr address, CUstream stream) {
    stream->push([=] { free((void*)address); });
    return CUDA_SUCCESS;
}

CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char value, size_t bytes, CUstream stream) {
    count_launch();
    return enqueue(stream, [=] { if (bytes) memset((void*)to, value, bytes); });
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void* from, size_t bytes, CUstream stream) {
    ++counts.uploads;
    counts.uploaded += bytes;
    return enqueue(stream, [=, staged = std::string((const char*)from, bytes)] { staged.copy((char*)to, bytes); });
}

// Into pageable memory it returns only when it is done.
CUresult cuMemcpyDtoHAsync(void* to, CUdeviceptr from, size_t bytes, CUstream stream) {
    ++counts.downloads;
    counts.downloaded += bytes;
    const CUresult result = copy(to, (void*)from, bytes, stream);
    return result == CUDA_SUCCESS ? cuStreamSynchronize(stream) : result;
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream stream) {
    count_launch();
    return copy((void*)to, (void*)from, bytes, stream);
}

CUresult cuMemcpyPeerAsync(CUdeviceptr to, CUcontext, CUdeviceptr from, CUcontext, size_t bytes, CUstream stream) {
    count_launch();
    return copy((void*)to, (void*)from, bytes, stream);
}

// The kernels of all modules are compiled into this library.
CUresult cuModuleLoadData(CUmodule* module, const void*) { return give(module, context); }
CUresult cuModuleUnload(CUmodule) { return CUDA_SUCCESS; }

CUresult cuModuleGetFunction(CUfunction* function, CUmodule, const char* name) {
    if (find(name)) return give(function, find(name));
    missing_kernel = name;
    return CUDA_ERROR_NOT_FOUND;
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int bytes) {
    if (attribute != CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES || size_t(bytes) > MOST_SHARED) return CUDA_ERROR_INVALID_VALUE;
    *((const Kernel*)function)->most_shared = bytes;
    return CUDA_SUCCESS;
}

CUresult cuLaunchKernel(CUfunction function, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by,
                        unsigned bz, unsigned shared, CUstream stream, void** list, void** extra) {
    const size_t threads = size_t(bx) * by * bz;
    const bool grid_fits = gx - 1 < 0x7fffffff && gy - 1 < 0xffff && gz - 1 < 0xffff;
    const Kernel& kernel = *(const Kernel*)function;
    if (!grid_fits || threads - 1 >= 1024 || bz > 64 || shared > *kernel.most_shared) return CUDA_ERROR_INVALID_VALUE;
    count_launch();
    counts.candle_launches += kernel.is_candles;
    return enqueue(stream, [=, &kernel, values = parameters_of(kernel, list, extra)]() mutable {
        std::vector<void*> parameters;
        for (auto& value : values) parameters.push_back(value.data());
        run(kernel, parameters.data(), {gx, gy, gz}, {bx, by, bz}, shared);
    });
}

// NVRTC asks for the driver's cache.
CUresult cuGetExportTable(const void**, const CUuuid*) { return CUDA_ERROR_NOT_SUPPORTED; }

// cudarc links these for cases that do not arise.
CUresult cuMemAlloc(CUdeviceptr*, size_t) { return CUDA_ERROR_NOT_SUPPORTED; }
CUresult cuMemFree(CUdeviceptr) { return CUDA_ERROR_NOT_SUPPORTED; }
CUresult cuCtxDestroy(CUcontext) { return CUDA_ERROR_NOT_SUPPORTED; }
CUresult cuModuleLoad(CUmodule*, const char*) { return CUDA_ERROR_NOT_SUPPORTED; }
