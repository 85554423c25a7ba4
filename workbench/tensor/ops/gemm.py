"""Matrix products in the form of a linear layer: cuBLAS on a GPU, and NumPy's BLAS on the CPU."""

import math
from typing import Any

import numpy as np

from workbench import _checks
from workbench._runtime.recording import run_on_host
from workbench.tensor import _blas, _cublas
from workbench.tensor._operation import F32, Operation
from workbench.tensor.storage import as_dtype, fill_zeros


def gemm(a: Any, b: Any, *, dtype: Any = None, tf32: bool = False, out: Any = None, stream: Any = None) -> Any:
    """a @ b.T, for a [..., K] and b [N, K], summed in float32.

    The result has the inputs' type, or is float32 if `dtype` or `out` is. `tf32` lets a GPU round float32 inputs to 11
    bits, which is several times faster.
    """
    with Operation("gemm", a, stream) as op:
        a, b = _checked(op, a, b)
        c = _result(op, "out", out, (*a.shape[:-1], len(b)), a.dtype, dtype)
        _multiply(op, _matrix(a), b, _matrix(c), False, True, tf32)
        return op.result(c)


def gemm_backward(
    dc: Any, a: Any, b: Any, *, tf32: bool = False, out: Any = None, stream: Any = None
) -> tuple[Any, Any]:
    """The gradients (da, db) = (dc @ b, dc.T @ a). `out` is such a pair, and either may be float32."""
    with Operation("gemm_backward", a, stream) as op:
        a, b = _checked(op, a, b)
        dc = op.input("dc", dc, (a.dtype,), (*a.shape[:-1], len(b)))
        da, db = op.outputs(out, "da", "db")
        da, db = _result(op, "da", da, a.shape, a.dtype), _result(op, "db", db, b.shape, a.dtype)
        _multiply(op, _matrix(dc), _matrix(a), db, True, False, tf32)
        # This one is second, so that the next operation finds its result in the cache.
        _multiply(op, _matrix(dc), b, _matrix(da), False, False, tf32)
        return op.result(da), op.result(db)


def _checked(op: Operation, a: Any, b: Any) -> tuple[Any, Any]:
    a = op.input("a", a, min_rank=1)
    b = op.input("b", b, (a.dtype,))
    if b.shape[1:] != a.shape[-1:]:
        raise ValueError(
            f"{op.name}: the product is a @ b.T, so for a of shape {a.shape} b must have shape (N, {a.shape[-1]}), "
            f"got {b.shape}"
        )
    return a, b


def _result(op: Operation, name: str, out: Any, shape: Any, usual: np.dtype, dtype: Any = None) -> Any:
    if dtype is None:
        dtype = usual if out is None else op.inspect(name, out, (usual, F32)).dtype
    elif as_dtype(dtype) not in (usual, F32):
        raise TypeError(f"{op.name}: dtype must be the inputs' ({usual}) or float32, got {dtype!r}")
    return op.output(name, out, shape, as_dtype(dtype))


def _matrix(array: Any) -> Any:
    return array.reshape(math.prod(array.shape[:-1]), array.shape[-1])


def _multiply(op: Operation, a: Any, b: Any, c: Any, flip_a: bool, flip_b: bool, tf32: bool) -> None:
    tf32 = _checks.flag("tf32", tf32)
    if not (a.size and b.size):
        fill_zeros(c)
    elif op.on_gpu:
        _cublas.multiply(a, b, c, flip_a=flip_a, flip_b=flip_b, tf32=tf32)
    else:
        run_on_host(lambda: _blas.multiply(a.T if flip_a else a, b.T if flip_b else b, c))
