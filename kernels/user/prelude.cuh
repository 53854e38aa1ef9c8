// What comes before the source of every `CudaKernel`. NVRTC has no standard headers.
using u8 = unsigned char;
using u32 = unsigned int;
using u64 = unsigned long long;
using i16 = short;
using i32 = int;
using i64 = long long;

// The elements of a tensor, in row-major order.
template <class T> struct Span {
    T* data;
    i64 len;

    __device__ T& operator[](i64 at) const {
        assert("KERNEL_NAME indexes a span within its length" && 0 <= at && at < len);
        return data[at];
    }
};

__device__ inline i64 thread_index() { return i64(blockIdx.x) * blockDim.x + threadIdx.x; }
