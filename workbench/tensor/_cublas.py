"""Matrix products by cuBLAS. It is called directly, because CuPy refuses its own calls while a graph is recorded."""

import ctypes
import functools
from collections.abc import Sequence
from ctypes import byref, c_float, c_int, c_int64, c_size_t, c_void_p
from typing import Any, NamedTuple

import numpy as np

from workbench._extras import install_command
from workbench._runtime import memory, order, streams
from workbench._runtime.work import MovableWork, Region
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
    accumulate: bool = False  # add to what c holds
    tf32: bool = False


class _Session:
    """A cuBLAS handle and its workspace."""

    def __init__(self, gpu: int) -> None:
        self.handle, self.workspace = c_void_p(), memory.persistent_empty(_WORKSPACE_BYTES, np.uint8, gpu)
        self._stream: int | None = None
        _call("cublasCreate_v2", byref(self.handle))
        _call("cublasSetMathMode", self.handle, _NO_16_BIT_REDUCTION)

    def use(self, stream: int) -> None:
        if stream != self._stream:
            self._stream = None
            _call("cublasSetStream_v2", self.handle, c_void_p(stream))
            # Setting the stream forgets the workspace, and without one cuBLAS would allocate during a capture.
            _call("cublasSetWorkspace_v2", self.handle, c_void_p(self.workspace.data.ptr), c_size_t(_WORKSPACE_BYTES))
            self._stream = stream


# Products that share a workspace take turns. Weights' gradients have their own, as nothing else need wait for them.
_sessions: dict[tuple[int, bool], _Session] = {}


def multiply(a: Array, b: Array, c: Array, how: Product) -> None:
    """c = a @ b, for contiguous matrices that are not empty."""
    gpu = c.data.device_id
    with order.lock:
        if (gpu, False) not in _sessions:
            # Both now, because a handle cannot be made once another library is recording a graph.
            _sessions.update({(gpu, each): _Session(gpu) for each in (False, True)})
    memory.submit(_Gemm(_sessions[gpu, how.flip_a], a, b, c, how), (a, b, c), [each.data.ptr for each in (a, b, c)])


class _Gemm(MovableWork):
    """The product for any matrices of these shapes and types. Its values are the addresses of a, b and c."""

    def __init__(self, session: _Session, a: Array, b: Array, c: Array, how: Product) -> None:
        regions = [Region(0, 0, a.nbytes, False), Region(1, 0, b.nbytes, False), Region(2, 0, c.nbytes, True)]
        super().__init__("gemm", c.data.device_id, regions)
        # Naming the workspace keeps products on different streams from using it at once.
        self.spans = ((session.workspace.data.ptr, session.workspace.data.ptr + _WORKSPACE_BYTES, True),)
        self._session = session
        (rows, columns), depth = c.shape, a.shape[0 if how.flip_a else 1]
        # cuBLAS reads columns where we have rows, so it is asked for c^T = b^T a^T.
        self._head = session.handle, how.flip_b, how.flip_a, columns, rows, depth, byref(_ONE)
        self._layouts = [(_TYPES[each.dtype], each.shape[1]) for each in (a, b, c)]
        self._beta = byref(_ONE if how.accumulate else _ZERO)
        self._tail = _COMPUTE_TF32 if how.tf32 and a.dtype == F32 else _COMPUTE_F32, _DEFAULT_ALGORITHM

    def queue(self, stream: Any, values: Sequence[Any]) -> None:
        (at_a, at_b, at_c), (of_a, of_b, of_c) = values, self._layouts
        self._session.use(stream.ptr)
        _call("cublasGemmEx_64", *self._head, at_b, *of_b, at_a, *of_a, self._beta, at_c, *of_c, *self._tail)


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
