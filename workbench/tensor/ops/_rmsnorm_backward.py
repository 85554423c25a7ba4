"""Launching RMSNorm's backward kernel, whose blocks all run at once and each work through many rows."""

from workbench.launch import kernel
from workbench.tensor import _column_sums
from workbench.tensor._dtypes import F32, Array
from workbench.tensor.operation import Operation
from workbench.tensor.rows import RowKernel
from workbench_kernels.tensor import rmsnorm as kernels

_backward = kernel(
    kernels.rmsnorm_backward, max_threads=_column_sums.MAX_THREADS, min_blocks=1, early_start=True, boundscheck=False
)
_row_sums = RowKernel(kernels.row_sums, boundscheck=False)


def queue(
    op: Operation, dy: Array, x: Array, residual: Array, weight: Array, dx: Array, dweight: Array, eps: float
) -> None:
    """For [rows, D] arrays that are not empty; `residual` may be None."""
    rows, width = x.shape
    tiling = _column_sums.tiling(op.device, rows, width, x.itemsize, 2 if residual is None else 3, sums=1)
    parts, sums = dweight.reshape(1, width) if tiling.parts == 1 else op.empty((tiling.parts, width), F32), None
    if tiling.blocks_per_row > 1:
        sums = op.empty((rows, 2), F32)
        _row_sums.launch(op, dy, x, weight, sums)
    buffers = tiling.buffer_length, tiling.buffer_length, 0 if residual is None else tiling.buffer_length
    arguments = dy, x, residual, weight, sums, dx, parts, eps, tiling.packs, tiling.layout, *buffers
    _backward.launch_async(*arguments, **tiling.shape)
    if tiling.parts > 1:
        _column_sums.add_parts(parts, dweight)
