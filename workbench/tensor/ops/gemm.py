"""Matrix products in the form of a linear layer: cuBLAS on a GPU, and our own loops on the CPU."""

import math

import numpy as np

from workbench import _checks
from workbench.tensor import _cpu_gemm, _cublas
from workbench.tensor._calls import repeatable
from workbench.tensor._copying import copy, fill_rows, fill_zeros
from workbench.tensor._cublas import Product
from workbench.tensor._dtypes import BF16, F32, FLOATS, Array, DTypeLike, Stream
from workbench.tensor.operation import Operation
from workbench.tensor.ops.arithmetic import cast, ones
from workbench.tensor.storage import as_dtype

_FIRST_BFLOAT16_CAPABILITY = 80


@repeatable
def gemm(
    a: Array,
    b: Array,
    *,
    bias: Array = None,
    dtype: DTypeLike = None,
    tf32: bool = False,
    widen: bool = False,
    out: Array = None,
    stream: Stream = None,
) -> Array:
    """a @ b.T + bias, summed in float32 and rounded once.

    Args:
        a: [..., K].
        b: [N, K], of a's type.
        bias: [N], of a's type, or None.
        dtype: The type of the result [..., N]: the inputs' or float32. By default it is `out`'s, or else the inputs'.
        tf32: Lets a GPU round float32 inputs to 11 bits, which is several times faster.
        widen: Lets b be a 16-bit array beside a float32 a. The CPU reads it where it lies, and a GPU makes a copy.
        out: The array for the result.
        stream: The stream to queue the work on.

    >>> tensor.to_numpy(tensor.gemm(tensor.array([[1.0, 2.0]]), tensor.array([[3.0, 4.0], [0.0, 1.0]])))
    array([[11.,  2.]], dtype=float32)
    """
    with Operation("gemm", a, stream) as op:
        a, b = _checked(op, a, b, _checks.flag("widen", widen))
        bias = None if bias is None else op.input("bias", bias, (a.dtype,), b.shape[:1])
        c = _result(op, "out", out, (*a.shape[:-1], len(b)), a.dtype, dtype)
        if bias is not None and c.size:
            fill_rows(_matrix(c), bias if bias.dtype == c.dtype else cast(bias, c.dtype))
        _multiply(op, _matrix(a), b, _matrix(c), Product(flip_b=True, accumulate=bias is not None, tf32=tf32))
        return op.result(c)


@repeatable
def gemm_backward(
    dc: Array,
    a: Array,
    b: Array,
    *,
    d_bias: Array = None,
    accumulate: bool = False,
    tf32: bool = False,
    out: tuple[Array, Array] | None = None,
    stream: Stream = None,
) -> tuple[Array, Array]:
    """The gradients (da, db) = (dc @ b, dc.T @ a) of `gemm`.

    Args:
        dc: The gradient of the result, [..., N].
        a, b, tf32: As in the forward call.
        d_bias: An array [N] to fill with the bias's gradient, or None.
        accumulate: Whether to add to db and `d_bias`, in place of overwriting them. db must then be given in `out`.
        out: A pair of arrays, or None for one to allocate. They and `d_bias` have the inputs' type or are float32.
        stream: The stream to queue the work on.
    """
    with Operation("gemm_backward", a, stream) as op:
        a, b = _checked(op, a, b)
        dc = _matrix(op.input("dc", dc, (a.dtype,), (*a.shape[:-1], len(b))))
        da, db = op.outputs(out, "da", "db")
        da = _result(op, "da", da, a.shape, a.dtype)
        db = backward_to_weights(op, dc, _matrix(a), db, d_bias, accumulate, tf32=tf32)
        # This one is last, so that the next operation finds its result in the cache.
        _multiply(op, dc, b, _matrix(da), Product(tf32=tf32))
        return op.result(da), op.result(db)


def backward_to_weights(
    op: Operation, dc: Array, a: Array, db: Array, d_bias: Array, accumulate: bool, *, tf32: bool
) -> Array:
    """Declare the outputs db and d_bias, and fill them from the matrices dc and a. Returns db."""
    if _checks.flag("accumulate", accumulate) and db is None:
        raise ValueError(f"{op.name}: accumulate=True needs the array to add to, as out=(da, db)")
    outputs = dc.shape[1]
    db = _result(op, "db", db, (outputs, a.shape[1]), a.dtype, keep=accumulate)
    over_rows = Product(flip_a=True, accumulate=accumulate, tf32=tf32)
    if d_bias is not None:
        d_bias = _result(op, "d_bias", d_bias, (outputs,), a.dtype, keep=accumulate)
        _multiply(op, ones(op, (len(dc), 1), a.dtype), dc, d_bias.reshape(1, outputs), over_rows)
    _multiply(op, dc, a, db, over_rows)
    return db


def _checked(op: Operation, a: Array, b: Array, widen: bool = False) -> tuple[Array, Array]:
    a = op.input("a", a, min_rank=1)
    b = op.input("b", b, FLOATS if widen and a.dtype == F32 else (a.dtype,))
    if b.shape[1:] != a.shape[-1:]:
        raise ValueError(
            f"{op.name}: the product is a @ b.T, so for a of shape {a.shape} b must have shape (N, {a.shape[-1]}), "
            f"got {b.shape}"
        )
    return a, b


def _result(
    op: Operation,
    name: str,
    out: Array,
    shape: tuple[int, ...],
    usual: np.dtype,
    dtype: DTypeLike = None,
    keep: bool = False,
) -> Array:
    if dtype is None:
        chosen = usual if out is None else op.dtype_of(name, out, (usual, F32))
    elif (chosen := as_dtype(dtype)) not in (usual, F32):
        raise TypeError(f"{op.name}: dtype must be the inputs' ({usual}) or float32, got {dtype!r}")
    return op.output(name, out, shape, chosen, keep=keep)


def _matrix(array: Array) -> Array:
    return array if array.ndim == 2 else array.reshape(math.prod(array.shape[:-1]), array.shape[-1])


def _multiply(op: Operation, a: Array, b: Array, c: Array, how: Product) -> None:
    _checks.flag("tf32", how.tf32)
    if not (a.size and b.size):
        if not how.accumulate:
            fill_zeros(c)
    elif op.gpu is None:
        _cpu_gemm.multiply(a.T if how.flip_a else a, b.T if how.flip_b else b, c, how.accumulate)
    elif a.dtype != b.dtype:
        _cublas.multiply(a, cast(b, F32), c, how)
    elif a.dtype == BF16 and op.device.capability < _FIRST_BFLOAT16_CAPABILITY:
        wide = c if c.dtype == F32 else cast(c, F32)
        _cublas.multiply(cast(a, F32), cast(b, F32), wide, how)
        if wide is not c:
            copy(cast(wide, BF16), c)
    else:
        _cublas.multiply(a, b, c, how)
