"""Arrays of other libraries, to and from DLPack."""

import sys
from typing import Any

import numpy

CUDA = 2
# Ordinary and pinned.
HOST = (1, 3)


def is_tensor(array: Any) -> bool:
    """Whether it is PyTorch's, which is never imported for this."""
    return "torch" in sys.modules and isinstance(array, sys.modules["torch"].Tensor)


def gpu_of(array: Any) -> int | None:
    """The CUDA ordinal, or None in host memory."""
    kind, ordinal = array.__dlpack_device__() if hasattr(array, "__dlpack__") else (HOST[0], 0)
    if kind not in (*HOST, CUDA):
        raise TypeError(f"an array must be on the CPU or on CUDA, not on DLPack's device {kind}")
    return ordinal if kind == CUDA else None


def to_capsule(array: Any, stream: int | None) -> object:
    """The array in row-major order, once `stream` may read it. It is copied only to be so."""
    if is_tensor(array):
        array = array.detach().resolve_neg().contiguous()
    elif isinstance(array, numpy.ndarray) or not hasattr(array, "__dlpack__"):
        if numpy.ma.is_masked(array):
            raise TypeError("an array has masked values: fill them with NaN, or drop their rows")
        array = numpy.asarray(array)
        array = numpy.require(array, array.dtype.newbyteorder("="), ["C", "A"])
    try:
        return array.__dlpack__(stream=stream, max_version=(1, 0))
    except TypeError:
        # The protocol's way to find a producer from before version 1.
        return array.__dlpack__(stream=stream)


def from_dlpack(arrays: list[Any], like: Any) -> list[Any]:
    """Results in the library of `like`, or else NumPy's."""
    if is_tensor(like):
        library = sys.modules["torch"]
    else:
        library = like.__array_namespace__() if hasattr(like, "__array_namespace__") else numpy
    return [library.from_dlpack(array) for array in arrays]
