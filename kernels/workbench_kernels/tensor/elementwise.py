"""The GPU kernel and the CPU loop that apply any formula to each element of some arrays.

    for i in range(size):
        outputs[0][i], outputs[1][i], ... = formula((inputs[0][i], inputs[1][i], ...), numbers)

The formula takes and gives tuples of float32. On a GPU a thread owns `packs` packs of `vector` elements, and asks for
them all before it uses the first. The arrays are flat, or are [rows, D] views whose rows are contiguous; either way
they hold whole, aligned packs.
"""

from collections.abc import Callable
from typing import Annotated, Any, TypeVar

import numpy as np
from numba import cuda

from workbench_kernels import cpu, ptx
from workbench_kernels.params import Array, Const, In, Index, Out, Pack, Strided
from workbench_kernels.tensor import cpu_math
from workbench_kernels.tensor.cpu_math import STRIP

T = TypeVar("T")
U = TypeVar("U")
_Input = Annotated[In[T], Strided]
_Output = Annotated[Out[U], Strided]

Formula = Callable[[Pack, Pack], Pack]


def gpu_kernel(formula: Formula, input_count: int, output_count: int, number_count: int) -> Callable[..., None]:
    """The annotated function for `launch.kernel`."""

    def each_element(
        inputs: tuple[Array, ...], outputs: tuple[Array, ...], numbers: Pack, vector: Const[int], packs: Const[int]
    ) -> None:
        shape, size = inputs[0].shape, inputs[0].size
        # Blocks go backwards, to start on what the last kernel left in the cache: 2% of a small training step (H100).
        block = cuda.gridDim.x - 1 - cuda.blockIdx.x
        start = (block * packs * cuda.blockDim.x + cuda.threadIdx.x) * vector
        xs = cuda.local.array((packs, vector, input_count), np.float32)
        ys = cuda.local.array((packs, output_count, vector), np.float32)
        for pack in ptx.unrolled(packs):
            # Past the end a thread reads the last pack again, because a branch here would make the loads wait.
            position = min(start + pack * cuda.blockDim.x * vector, size - vector)
            for k in ptx.unrolled(input_count):
                loaded = ptx.load_floats(inputs[k], _offset(inputs[k], shape, position), vector)
                for i in ptx.unrolled(vector):
                    xs[pack, i, k] = loaded[i]
        for pack in ptx.unrolled(packs):
            for i in ptx.unrolled(vector):
                results = formula(ptx.take(xs, (pack * vector + i) * input_count, input_count), numbers)
                for k in ptx.unrolled(output_count):
                    ys[pack, k, i] = results[k]
        for pack in ptx.unrolled(packs):
            position = start + pack * cuda.blockDim.x * vector
            if position < size:
                for k in ptx.unrolled(output_count):
                    results_of_pack = ptx.take(ys, (pack * output_count + k) * vector, vector)
                    ptx.store_floats(outputs[k], _offset(outputs[k], shape, position), results_of_pack)

    each_element.__annotations__.update(
        inputs=_tuple_of(_Input, input_count),
        outputs=_tuple_of(_Output, output_count),
        numbers=_tuple_of(np.float32, number_count),
    )
    return each_element


def _tuple_of(annotation: object, count: int) -> object:
    return tuple[(annotation,) * count]  # type: ignore[misc]


def _offset(array: Array, shape: tuple[Index, ...], position: Index) -> Index:
    if len(shape) == 1:
        return position
    row = np.int64(np.uint64(position) // np.uint64(shape[-1]))
    return position + row * (array.strides[0] // ptx.item_bytes(array) - shape[-1])


def cpu_function(formula: Formula, input_count: int, output_count: int) -> Callable[..., None]:
    """A loop over contiguous float32 [rows, D] arrays, of which it takes `width` columns from each one's first on.

    Where an output is also an input, `in_place` must be set for the loop to use SIMD.
    """
    elements, zeros = _reader(input_count), (0,) * output_count

    def each_element(
        inputs: tuple[np.ndarray, ...],
        input_columns: tuple[int, ...],
        outputs: tuple[np.ndarray, ...],
        output_columns: tuple[int, ...],
        width: int,
        numbers: Pack,
        in_place: bool,
        strips: tuple[np.ndarray, ...],
    ) -> None:
        step = STRIP if in_place else max(width, 1)
        for row in range(len(inputs[0])):
            ys, y_row, y_columns = (strips, 0, zeros) if in_place else (outputs, row, output_columns)
            for start in range(0, width, step):
                count = min(step, width - start)
                for j in range(count):
                    results = formula(elements(inputs, input_columns, row, start + j), numbers)
                    for k in range(output_count):
                        ys[k][np.uint64(y_row), np.uint64(y_columns[k] + j)] = results[k]
                for k in range(output_count if in_place else 0):
                    first = output_columns[k] + start
                    cpu_math.copy(strips[k][0], outputs[k][row, first : first + count])

    # Counting references to the arrays would keep the loop scalar, so the strips are made outside it.
    loop = cpu.compiled(fastmath={"contract"}, allocates=False, boundscheck=False)(each_element)

    def call(*arguments: Any, in_place: bool) -> None:
        strips = tuple(np.empty((output_count, 1, STRIP), np.float32)) if in_place else arguments[2]
        loop(*arguments, in_place, strips)

    return call


def _reader(count: int) -> Callable[..., Pack]:
    """A function that gives an element of each of `count` arrays. Numba can build a tuple only piece by piece."""
    if count == 0:
        return lambda arrays, columns, row, j: ()
    last, earlier = count - 1, _reader(count - 1)

    def elements(arrays: tuple[np.ndarray, ...], columns: tuple[int, ...], row: Index, j: Index) -> Pack:
        # A signed index might count from the end, and the test for that would keep the loop scalar.
        return earlier(arrays, columns, row, j) + (arrays[last][np.uint64(row), np.uint64(columns[last] + j)],)  # noqa: RUF005

    return elements
