"""Kernels that apply a formula to each element: here addition and multiplication, and in swiglu.py the activations.

A thread takes `packs` packs of `vector` elements, and asks for them all before it uses the first. The arrays are flat,
or are [rows, D] views whose rows are contiguous; either way they hold whole, aligned packs.
"""

from collections.abc import Callable
from typing import Annotated, Any, TypeVar

import numpy as np
from numba import cuda

from workbench_kernels import ptx
from workbench_kernels.params import Const, In, Out, Strided

T = TypeVar("T")
U = TypeVar("U")


def _offset(array: Any, shape: Any, position: Any) -> Any:
    if len(shape) == 1:
        return position
    row = np.int64(np.uint64(position) // np.uint64(shape[-1]))
    return position + row * (array.strides[0] // ptx.item_bytes(array) - shape[-1])


def _load(array: Any, shape: Any, position: Any, scalar: Any, vector: Any, registers: Any) -> None:
    if array is None:
        for i in ptx.unrolled(vector):
            registers[i] = scalar
    else:
        values = ptx.load_floats(array, _offset(array, shape, position), vector)
        for i in ptx.unrolled(vector):
            registers[i] = values[i]


def _store(array: Any, shape: Any, position: Any, vector: Any, registers: Any) -> None:
    if array is not None:
        ptx.store_floats(array, _offset(array, shape, position), ptx.take(registers, 0, vector))


def each_element(formula: Callable[[Any, Any, Any], tuple[Any, Any]]) -> Callable[..., None]:
    """The kernel for `first, second = formula(a, b, c)` in float32. A missing input is `scalar` everywhere."""

    def apply(
        a: Annotated[In[T], Strided],
        b: Annotated[In[T], Strided] | None,
        c: Annotated[In[T], Strided] | None,
        first: Annotated[Out[U], Strided],
        second: Annotated[Out[U], Strided] | None,
        scalar: np.float32,
        vector: Const[int],
        packs: Const[int],
    ) -> None:
        # Blocks go backwards, to start on what the last kernel left in the cache: 2% of a small training step (H100).
        block = cuda.gridDim.x - 1 - cuda.blockIdx.x
        start = (block * packs * cuda.blockDim.x + cuda.threadIdx.x) * vector
        xs, ys = cuda.local.array((packs, vector), np.float32), cuda.local.array((packs, vector), np.float32)
        zs = cuda.local.array((packs, vector), np.float32)
        for pack in ptx.unrolled(packs):
            # Past the end a thread reads the last pack again, because a branch here would make the loads wait.
            position = min(start + pack * cuda.blockDim.x * vector, a.size - vector)
            _load(a, a.shape, position, scalar, vector, xs[pack])
            _load(b, a.shape, position, scalar, vector, ys[pack])
            _load(c, a.shape, position, scalar, vector, zs[pack])
        for pack in ptx.unrolled(packs):
            for i in ptx.unrolled(vector):
                xs[pack, i], ys[pack, i] = formula(xs[pack, i], ys[pack, i], zs[pack, i])
        for pack in ptx.unrolled(packs):
            position = start + pack * cuda.blockDim.x * vector
            if position < a.size:
                _store(first, a.shape, position, vector, xs[pack])
                _store(second, a.shape, position, vector, ys[pack])

    apply.__name__ = formula.__name__
    return apply


@each_element
def add(a: Any, b: Any, _: Any) -> Any:
    return a + b, _


@each_element
def multiply(a: Any, b: Any, _: Any) -> Any:
    return a * b, _
