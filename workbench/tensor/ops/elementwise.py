"""Addition, multiplication and scaling, and the launch that they share with the activations."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from workbench import _checks
from workbench._runtime.arrays import ArrayInfo
from workbench.launch import Kernel, kernel
from workbench.tensor import _flat
from workbench.tensor._operation import ALIGNMENT, Operation, as_rows
from workbench_kernels.tensor import elementwise as kernels

_PACKS_OF_ONE_INPUT = 2
_add = kernel(kernels.add, max_threads=_flat.THREADS)
_multiply = kernel(kernels.multiply, max_threads=_flat.THREADS)


def add(a: Any, b: Any, *, out: Any = None, stream: Any = None) -> Any:
    """a + b, for arrays of one shape and type. Its gradient goes to both unchanged. `out` may be a or b."""
    return _of_pair("add", _add, np.add, a, b, out, stream)


def multiply(a: Any, b: Any, *, out: Any = None, stream: Any = None) -> Any:
    """a * b, for arrays of one shape and type. The gradients are dy * b and dy * a. `out` may be a or b."""
    return _of_pair("multiply", _multiply, np.multiply, a, b, out, stream)


def scale(x: Any, factor: float, *, out: Any = None, stream: Any = None) -> Any:
    """x * factor, with the factor in float32. The gradient is dy * factor. `out` may be x."""
    factor = _checks.real("factor", factor)
    with Operation("scale", x, stream) as op:
        x = op.input("x", x)
        y = op.output("out", out, x.shape, x.dtype, may_be=[x])
        if op.on_gpu:
            queue_elementwise(_multiply, [x], [y], factor)
        else:
            op.in_pieces(lambda x, y: np.multiply(x, np.float32(factor), y), _flat.flattened(x, y))
        return op.result(y)


def cast(x: Any, dtype: np.dtype) -> Any:
    """A float array on a GPU as another float type."""
    with Operation("array", x) as op:
        x = op.input("data", x)
        y = op.empty(x.shape, dtype)
        queue_elementwise(_multiply, [x], [y])
        return y


def _of_pair(name: str, on_gpu: Kernel, on_cpu: Any, a: Any, b: Any, out: Any, stream: Any) -> Any:
    with Operation(name, a, stream) as op:
        a = op.input("a", a)
        b = op.input("b", b, (a.dtype,), a.shape)
        y = op.output("out", out, a.shape, a.dtype, may_be=[a, b])
        if op.on_gpu:
            queue_elementwise(on_gpu, [a, b], [y])
        else:
            op.in_pieces(on_cpu, _flat.flattened(a, b, y))
        return op.result(y)


def rows_of_packs(info: ArrayInfo) -> bool:
    """Whether this is a slice of the last axis, such as half of a packed projection, that a GPU can read uncopied."""
    shape, strides, itemsize = info.shape, info.strides, info.dtype.itemsize
    if info.device is None or len(shape) < 2 or strides[-1] != itemsize:
        return False
    evenly_spaced = all(strides[i] == strides[i + 1] * shape[i + 1] for i in range(len(shape) - 2))
    return evenly_spaced and all(each % ALIGNMENT == 0 for each in (info.pointer, strides[-2], shape[-1] * itemsize))


def queue_elementwise(formula: Kernel, inputs: Sequence[Any], outputs: Sequence[Any], scalar: float = 1.0) -> None:
    """For arrays of one shape that are contiguous or have `rows_of_packs`."""
    if not all(each.flags.c_contiguous for each in inputs):
        queue_packs(formula, [*map(as_rows, inputs)], [*map(as_rows, outputs)], _flat.vector_length(*inputs), scalar)
        return
    for arrays, vector, _ in _flat.whole_and_rest(*inputs, *outputs):
        queue_packs(formula, arrays[: len(inputs)], arrays[len(inputs) :], vector, scalar)


def queue_packs(
    formula: Kernel, inputs: Sequence[Any], outputs: Sequence[Any], vector: int, scalar: float = 1.0
) -> None:
    """For flat arrays, or [rows, D] views, whose rows are whole and aligned packs."""
    packs = _PACKS_OF_ONE_INPUT if len(inputs) == 1 else 1
    arrays = [*inputs, None, None][:3] + [*outputs, None][:2]
    formula.launch_async(*arrays, scalar, vector, packs, **_flat.thread_a_pack(inputs[0].size, vector * packs))
