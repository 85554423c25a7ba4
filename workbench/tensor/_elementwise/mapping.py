"""Running one function of float32 tuples over arrays, on either device. See `workbench_kernels.tensor.elementwise`."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from workbench._runtime.arrays import ArrayInfo
from workbench.launch import CompileError, Kernel, kernel
from workbench.tensor import _flat
from workbench.tensor._dtypes import ALIGNMENT, Array
from workbench.tensor.operation import Operation, as_rows
from workbench_kernels.compiling.compat import NumbaError
from workbench_kernels.tensor import elementwise as kernels
from workbench_kernels.tensor.elementwise import Formula

# With one input a thread takes several packs, for more bytes in flight and less indexing per element. Three make GELU
# 5% faster than two (H200, bfloat16).
_PACKS_OF_ONE_INPUT = 3


class Columns(NamedTuple):
    """Some columns of a contiguous [rows, D] array, such as half of a packed projection."""

    array: Array
    first: int


class Mapping:
    """`formula(on_gpu)` makes the function for one device, when that device first needs it.

    `explain` turns a compiler's error into the one to raise.
    """

    def __init__(
        self,
        name: str,
        formula: Callable[[bool], Formula],
        inputs: int,
        outputs: int,
        numbers: int,
        explain: Callable[[Exception], Exception] = lambda error: error,
    ) -> None:
        self._explain = explain
        self._name, self._formula, self._counts = name, formula, (inputs, outputs, numbers)

    @functools.cached_property
    def _kernel(self) -> Kernel:
        function = kernels.gpu_kernel(self._formula(True), *self._counts)
        function.__name__ = self._name
        # Literals are float32 here, so these come from the slow paths that sin, cos and ** keep for huge arguments.
        allowed = {"double-precision": "allow", "local-memory": "allow"}
        return kernel(function, max_threads=_flat.THREADS, lints=allowed, boundscheck=False)

    @functools.cached_property
    def _loop(self) -> Callable[..., None]:
        loop = kernels.cpu_function(self._formula(False), *self._counts[:2])

        def explained(*arguments: Any, in_place: bool) -> None:
            try:
                loop(*arguments, in_place=in_place)
            except (NumbaError, AttributeError) as error:
                raise self._explain(error) from None

        return explained

    def run(
        self, op: Operation, inputs: Sequence[Array], outputs: Sequence[Array], numbers: Sequence[float] = ()
    ) -> None:
        """For arrays of one shape that are contiguous or, as inputs, satisfy `has_rows_of_packs`."""
        count = len(inputs)
        if not op.on_gpu:
            loop, zeros, scalars = self._loop, (0,) * (count + len(outputs)), tuple(map(np.float32, numbers))
            in_place = _meet(inputs, outputs)

            def call(*pieces: np.ndarray) -> None:
                rows = tuple(each.reshape(1, -1) for each in pieces)
                loop(
                    rows[:count], zeros[:count], rows[count:], zeros[count:], pieces[0].size, scalars, in_place=in_place
                )

            op.in_pieces(self._named(call), _flat.flattened(*inputs, *outputs))
        elif all(each.flags.c_contiguous for each in inputs):
            for arrays, vector, _ in _flat.whole_and_rest(*inputs, *outputs):
                self._queue(arrays[:count], arrays[count:], numbers, vector)
        else:
            self._queue([*map(as_rows, inputs)], [*map(as_rows, outputs)], numbers, _flat.vector_length(*inputs))

    def run_on_columns(self, op: Operation, inputs: Sequence[Columns], outputs: Sequence[Columns], width: int) -> None:
        """For `width` columns of each array. None may be empty."""
        count, both = len(inputs), [*inputs, *outputs]
        if op.on_gpu:
            views = [array[:, first : first + width] for array, first in both]
            self._queue(views[:count], views[count:], (), _flat.vector_of_rows(views[0]))
            return
        loop, firsts = self._loop, tuple(each.first for each in both)
        in_place = _meet([each.array for each in inputs], [each.array for each in outputs])

        def call(*pieces: np.ndarray) -> None:
            loop(pieces[:count], firsts[:count], pieces[count:], firsts[count:], width, (), in_place=in_place)

        op.in_pieces(self._named(call), [each.array for each in both])

    def _named(self, function: Callable[..., None]) -> Callable[..., None]:
        """For profiles."""
        function.__name__ = self._name
        return function

    def _queue(self, inputs: Sequence[Array], outputs: Sequence[Array], numbers: Sequence[float], vector: int) -> None:
        packs = _PACKS_OF_ONE_INPUT if len(inputs) == 1 else 1
        shape = _flat.thread_per_pack(inputs[0].size, vector * packs)
        try:
            self._kernel.launch_async(tuple(inputs), tuple(outputs), tuple(numbers), vector, packs, **shape)
        except CompileError as error:
            raise self._explain(error) from None


def _meet(inputs: Sequence[np.ndarray], outputs: Sequence[np.ndarray]) -> bool:
    return any(np.may_share_memory(x, y) for x in inputs for y in outputs)


def has_rows_of_packs(info: ArrayInfo) -> bool:
    """Whether this is a slice of the last axis, such as half of a packed projection, that a GPU can read uncopied."""
    shape, strides, itemsize = info.shape, info.strides, info.dtype.itemsize
    if info.device is None or len(shape) < 2 or strides[-1] != itemsize or 0 in shape:
        return False
    evenly_spaced = all(strides[i] == strides[i + 1] * shape[i + 1] for i in range(len(shape) - 2))
    return evenly_spaced and all(each % ALIGNMENT == 0 for each in (info.pointer, strides[-2], shape[-1] * itemsize))
