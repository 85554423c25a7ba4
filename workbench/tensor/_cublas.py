"""Matrix products by cuBLAS. It is called directly, because CuPy refuses its own calls while a graph is recorded."""

import ctypes
import functools
from ctypes import byref, c_float, c_int, c_int64, c_size_t, c_void_p
from typing import Any, NamedTuple

import numpy as np

from workbench._extras import install_command
from workbench._runtime import memory, order, streams
from workbench.tensor._dtypes import BF16, F16, F32, Array

_TYPES = {F32: 0, F16: 2, BF16: 14}
_COMPUTE_F32, _COMPUTE_TF32 = 68, 77
_DEFAULT_ALGORITHM = -1
_NO_16_BIT_REDUCTION = 16  # otherwise the parts of a long sum may be added up in the output's type
_ALLOCATION_FAILED = 3
_WORKSPACE_BYTES = 32 << 20  # what NVIDIA advises for Hopper
_ONE, _ZERO = c_float(1), c_float(0)


class Product(NamedTuple):
    flip_a: bool = False  # take its transpose
    flip_b: bool = False
    add: bool = False  # to what c holds
    tf32: bool = False


def multiply(a: Array, b: Array, c: Array, how: Product) -> None:
    """c = a @ b, for contiguous matrices that are not empty."""
    flip_a, flip_b, add, tf32 = how
    handle, workspace = _session(c.data.device_id)
    (rows, columns), depth = c.shape, a.shape[0 if flip_a else 1]
    # cuBLAS reads columns where we have rows, so it is asked for c^T = b^T a^T.
    shape = flip_b, flip_a, columns, rows, depth
    left, right, result = ((each.data.ptr, _TYPES[each.dtype], each.shape[1]) for each in (b, a, c))
    compute = _COMPUTE_TF32 if tf32 and a.dtype == F32 else _COMPUTE_F32

    def queue(stream: Any) -> None:
        _call("cublasSetStream_v2", handle, c_void_p(stream.ptr))
        # Setting the stream forgets the workspace, and without one cuBLAS would allocate during a capture.
        _call("cublasSetWorkspace_v2", handle, c_void_p(workspace.data.ptr), c_size_t(workspace.nbytes))
        product = byref(_ONE), *left, *right, byref(_ONE if add else _ZERO), *result
        _call("cublasGemmEx_64", handle, *shape, *product, compute, _DEFAULT_ALGORITHM)

    # Naming the workspace keeps products on different streams from using it at once.
    memory.ordered("gemm", queue, reads=[a, b], writes=[c, workspace])


def _session(gpu: int) -> tuple[c_void_p, Array]:
    with order.lock:
        return _new_session(gpu)


@functools.cache
def _new_session(gpu: int) -> tuple[c_void_p, Array]:
    handle, workspace = c_void_p(), memory.lasting_empty(_WORKSPACE_BYTES, np.uint8, gpu)
    _call("cublasCreate_v2", byref(handle))
    _call("cublasSetMathMode", handle, _NO_16_BIT_REDUCTION)
    return handle, workspace


def _call(name: str, *arguments: Any) -> None:
    library = _library()
    if status := getattr(library, name)(*arguments):
        error = MemoryError if status == _ALLOCATION_FAILED else RuntimeError
        raise error(f"{name} failed: {library.cublasGetStatusString(status).decode()}")


@functools.cache
def _library() -> Any:
    from cuda import pathfinder

    try:
        found = pathfinder.load_nvidia_dynamic_lib("cublas")
    except pathfinder.DynamicLibNotFoundError:
        extra = f"cu{streams.cupy().cuda.runtime.runtimeGetVersion() // 1000}"
        raise ModuleNotFoundError(f"cuBLAS is not installed. Install it with: {install_command(extra)}") from None
    library = ctypes.CDLL(found.abs_path)
    matrix = c_void_p, c_int, c_int64
    product = c_void_p, *matrix, *matrix, c_void_p, *matrix
    library.cublasGemmEx_64.argtypes = c_void_p, c_int, c_int, c_int64, c_int64, c_int64, *product, c_int, c_int
    library.cublasGetStatusString.restype = ctypes.c_char_p
    return library
