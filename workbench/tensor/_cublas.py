"""Matrix products by cuBLAS. It is called directly, because CuPy refuses its own calls while a graph is recorded."""

import ctypes
import functools
from collections.abc import Hashable, Sequence
from ctypes import byref, c_float, c_int, c_int64, c_size_t, c_void_p
from typing import Any, NamedTuple

import numpy as np

from workbench._extras import install_command
from workbench._runtime import memory, order, streams
from workbench.tensor._dtypes import BF16, F16, F32, Array
from workbench.tensor._repeating.recipes import noted

_TYPES = {F32: 0, F16: 2, BF16: 14}
_COMPUTE_F32, _COMPUTE_TF32 = 68, 77
_DEFAULT_ALGORITHM = -1
_NO_16_BIT_REDUCTION = 16  # otherwise the parts of a long sum may be added up in the output's type
_ALLOCATION_FAILED = 3
_WORKSPACE_BYTES = 32 << 20  # what NVIDIA advises for Hopper
_MAX_CALLS = 1024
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
_calls: dict[Hashable, tuple[memory.LibraryCall, Array]] = {}


def multiply(a: Array, b: Array, c: Array, how: Product) -> None:
    """c = a @ b, for contiguous matrices that are not empty."""
    gpu = c.data.device_id
    key = gpu, a.shape, b.shape, a.dtype, c.dtype, how
    known = _calls.get(key)
    if known is None:
        with order.lock:
            if (gpu, False) not in _sessions:
                # Both now, because a handle cannot be made once another library is recording a graph.
                _sessions.update({(gpu, each): _Session(gpu) for each in (False, True)})
            if len(_calls) >= _MAX_CALLS:
                _calls.clear()
            session = _sessions[gpu, how.flip_a]
            known = _calls[key] = _prepare(session, a, b, c, how), session.workspace
    call, workspace = known
    if noted.constants is not None:
        noted.constants.append(workspace)
    call.submit(a, b, c, workspace)


def _prepare(session: _Session, a: Array, b: Array, c: Array, how: Product) -> memory.LibraryCall:
    """The product for any matrices of these shapes and types."""
    (rows, columns), depth = c.shape, a.shape[0 if how.flip_a else 1]
    # cuBLAS reads columns where we have rows, so it is asked for c^T = b^T a^T.
    head = session.handle, how.flip_b, how.flip_a, columns, rows, depth, byref(_ONE)
    of_a, of_b, of_c = ((_TYPES[each.dtype], each.shape[1]) for each in (a, b, c))
    kept = byref(_ONE if how.accumulate else _ZERO)
    tail = _COMPUTE_TF32 if how.tf32 and a.dtype == F32 else _COMPUTE_F32, _DEFAULT_ALGORITHM

    def queue(stream: Any, addresses: Sequence[int]) -> None:
        at_a, at_b, at_c, _ = addresses
        session.use(stream.ptr)
        _call("cublasGemmEx_64", *head, at_b, *of_b, at_a, *of_a, kept, at_c, *of_c, *tail)

    # Naming the workspace keeps products on different streams from using it at once.
    call = memory.LibraryCall("gemm", queue, reads=[a, b], writes=[c, session.workspace])
    # It is held for good in any case, so it must not hurry the order into recording events.
    call.weight -= _WORKSPACE_BYTES
    return call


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
