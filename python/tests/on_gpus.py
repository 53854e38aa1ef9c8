"""For a wheel with the feature cuda. The arrays are those of a small library over CUDA's driver."""

import ctypes
import sys
from ctypes import byref, c_int, c_int64, c_size_t, c_uint8, c_uint16, c_uint64, c_void_p

import numpy as np
import shardtensor as st
from support import all_distances, assert_nearest, assert_within, cloud

driver = ctypes.CDLL("libcuda.so.1")
capsules = ctypes.pythonapi
capsules.PyCapsule_New.restype = ctypes.py_object
capsules.PyCapsule_GetPointer.restype = c_void_p
NAME = b"dltensor"


def cuda(name, *arguments):
    assert getattr(driver, name)(*arguments) == 0, name


class Managed(ctypes.Structure):
    _fields_ = [
        ("data", c_void_p),
        ("device", c_int * 2),
        ("ndim", c_int),
        ("code", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        ("shape", ctypes.POINTER(c_int64)),
        ("rest", c_uint64 * 4),
    ]


# Not the GPU that a rank would get by itself.
GPU = 1 - st.rank()
context, STREAM = c_void_p(), c_void_p()
cuda("cuInit", 0)
cuda("cuDevicePrimaryCtxRetain", byref(context), GPU)
cuda("cuCtxSetCurrent", context)
cuda("cuStreamCreate", byref(STREAM), 1)


def allocate(size):
    address = c_void_p()
    cuda("cuMemAllocAsync", byref(address), c_size_t(size), STREAM)
    return address


class Uploaded:
    """Its upload is only queued, on a stream of its own."""

    def __init__(self, host):
        address = allocate(host.nbytes)
        cuda(
            "cuMemcpyHtoDAsync_v2",
            address,
            c_void_p(host.ctypes.data),
            c_size_t(host.nbytes),
            STREAM,
        )
        self.host, shape = host, (c_int64 * 2)(*host.shape)
        self.managed = Managed(address, (2, GPU), 2, 2, 8 * host.itemsize, 1, shape)

    def __dlpack_device__(self):
        return 2, GPU

    def __dlpack__(self, stream):
        event = c_void_p()
        cuda("cuEventCreate", byref(event), 0)
        cuda("cuEventRecord", event, STREAM)
        cuda("cuStreamWaitEvent", c_void_p(stream), event, 0)
        return capsules.PyCapsule_New(byref(self.managed), NAME, None)

    def __array_namespace__(self):
        return sys.modules[__name__]


def from_dlpack(array):
    """Queues a copy, lets the result go at once, and gives a function that downloads the copy."""
    assert array.__dlpack_device__() == (2, GPU)
    capsule = array.__dlpack__(stream=STREAM.value)
    managed = Managed.from_address(capsules.PyCapsule_GetPointer(ctypes.py_object(capsule), NAME))
    host = np.empty(managed.shape[: managed.ndim], f"{'iuf'[managed.code]}{managed.bits // 8}")
    copy, size = allocate(host.nbytes), c_size_t(host.nbytes)
    cuda("cuMemcpyDtoDAsync_v2", copy, c_void_p(managed.data), size, STREAM)

    def download():
        cuda("cuMemcpyDtoHAsync_v2", c_void_p(host.ctypes.data), copy, size, STREAM)
        cuda("cuStreamSynchronize", STREAM)
        return host

    return download


points, queries = cloud(300, dtype=np.float32), cloud(40, 1 + st.rank(), np.float32)
mine, table = np.array_split(points, st.size())[st.rank()], all_distances(points, queries)
nearest = st.knn(Uploaded(mine), Uploaded(queries), 5)
# This call runs our stream past the frees of those results, before anything waits for their copies.
index = st.SearchIndex(Uploaded(mine))
assert_nearest([download() for download in nearest], table, 5)
assert_within([download() for download in index.radius(Uploaded(queries), 0.2)], table, 0.2)
print("passed")
