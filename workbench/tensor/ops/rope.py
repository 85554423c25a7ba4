"""Rotary position embedding."""

import sys

import numpy as np

from workbench import _checks
from workbench._runtime import pieces
from workbench._runtime.arrays import ArrayInfo
from workbench.device import DeviceLike
from workbench.launch import kernel
from workbench.tensor import storage
from workbench.tensor._calls import repeatable
from workbench.tensor._dtypes import ALIGNMENT, F32, Array, Stream
from workbench.tensor.operation import Operation
from workbench_kernels.arithmetic import ceil_div
from workbench_kernels.collectives import WARP
from workbench_kernels.tensor import rope as kernels

_THREADS, _MAX_BLOCK_DEPTH = 256, 64
_MAX_TABLE_ANGLES = 2**30
_rotate = kernel(kernels.rotate, max_threads=_THREADS, boundscheck=False)


def rope_table(positions: int, head_width: int, theta: float = 10000.0, device: DeviceLike = "auto") -> Array:
    """The cosines and sines of the angles t * theta^(-2j / head_width), as float32 [positions, 2, head_width / 2].

    Args:
        positions: How many positions t, from 0.
        head_width: The even width d of the rows to rotate.
        theta: The base of the wavelengths.
        device: Where to keep the table.
    """
    positions, head_width = _checks.integer("positions", positions, 0), _checks.integer("head_width", head_width, 0)
    if head_width % 2:
        raise ValueError(f"head_width must be even, got {head_width}")
    if _checks.real("theta", theta, 0) < sys.float_info.min:
        raise ValueError(f"theta must be over 0, got {theta!r}")
    if max(positions, 1) * max(head_width // 2, 1) > _MAX_TABLE_ANGLES:
        raise ValueError(f"positions x head_width / 2 must be at most 2^30, got {positions} x {head_width // 2}")
    # In float32 an angle would be off by up to 5e-4 within 8,192 positions.
    angles = np.outer(np.arange(positions), float(theta) ** (-np.arange(0, head_width, 2) / head_width))
    return storage.array(np.stack([np.cos(angles), np.sin(angles)], axis=1), F32, device)


@repeatable
def rope(x: Array, table: Array, *, start: int = 0, out: Array | None = None, stream: Stream = None) -> Array:
    """Rotate each pair of elements j and j + d/2 by its angle at the row's position.

    Args:
        x: Queries or keys, [..., T, d].
        table: From `rope_table`, with at least `start` + T positions.
        start: The position of row 0.
        out: Where to write the result. It may be x.
        stream: The stream to queue the work on.

    >>> x = tensor.array([[1, 0], [1, 0]], "float32")
    >>> tensor.to_numpy(rope(x, rope_table(2, 2))).round(2)  # the second row turns by one radian
    array([[1.  , 0.  ],
           [0.54, 0.84]], dtype=float32)
    """
    return _rotated("rope", "x", x, table, start, 1, out, stream)


@repeatable
def rope_backward(
    d_out: Array, table: Array, *, start: int = 0, out: Array | None = None, stream: Stream = None
) -> Array:
    """The gradient of `rope`'s x, which is the opposite rotation.

    Args:
        d_out: The gradient of rope's result, [..., T, d].
        table, start: As they were given to `rope`.
        out: Where to write the result. It may be d_out.
        stream: The stream to queue the work on.
    """
    return _rotated("rope_backward", "d_out", d_out, table, start, -1, out, stream)


def _rotated(
    operation: str, name: str, x: Array, table: Array, start: int, sign: int, out: Array, stream: Stream
) -> Array:
    start = _checks.integer("start", start, 0)
    with Operation(operation, x, stream) as op:
        x = op.input(name, x, min_rank=2, usable=has_plain_rows)
        table = checked_table(op, "table", table, start + x.shape[-2], x.shape[-1])
        y = op.output("out", out, x.shape, x.dtype, may_be=[x], usable=has_plain_rows)
        if x.size:
            queue_rotation(op, as_heads(x), as_heads(y), table, start, sign)
        return op.result(y)


def checked_table(op: Operation, name: str, table: Array, positions: int, width: int) -> Array:
    if width % 2:
        raise ValueError(f"{op.name}: rotating needs an even head width (the last axis), got {width}")
    table = op.input(name, table, (F32,))
    if table.shape[1:] != (2, width // 2) or len(table) < positions:
        raise ValueError(
            f"{op.name}: {name} must come from rope_table({positions} or more, {width}), with shape "
            f"(positions, 2, {width // 2}); got shape {table.shape}"
        )
    return table


def queue_rotation(op: Operation, x: Array, y: Array, table: Array, start: int, sign: int) -> None:
    """For [B, heads, T, d] arrays that satisfy `has_plain_rows`."""
    batch, heads, length, width = x.shape
    if not op.on_gpu:
        op.on_cpu(
            pieces.threaded(kernels.rotate_on_cpu, batch * length, heads * width), x, y, table, start, np.float32(sign)
        )
        return
    vector = ALIGNMENT // x.itemsize if width * x.itemsize % (2 * ALIGNMENT) == 0 else 1
    row_threads = min(width // 2 // vector, WARP)
    block_heads = min(heads, _THREADS // row_threads)
    block_tokens = min(_THREADS // (row_threads * block_heads), _MAX_BLOCK_DEPTH)
    grid, block = ceil_div(batch * length, block_tokens), (row_threads, block_heads, block_tokens)
    _rotate.launch_async(x, y, table, start, sign, vector, grid=grid, block=block, allow_aliasing=True)


def has_plain_rows(info: ArrayInfo) -> bool:
    """Whether kernels can use this view as it is: on a GPU, rows are contiguous and as aligned as their length."""
    itemsize = info.dtype.itemsize
    if not 2 <= len(info.shape) <= 4 or (info.device is not None and info.strides[-1] != itemsize):
        return False
    alignment = itemsize if info.device is None or info.shape[-1] * itemsize % ALIGNMENT else ALIGNMENT
    steps = [stride for stride, extent in zip(info.strides[:-1], info.shape, strict=False) if extent > 1]
    return all(each % alignment == 0 for each in (info.pointer, *steps)) and info.strides[-1] % itemsize == 0


def as_heads(array: Array) -> Array:
    """[..., T, d] as a [B, heads, T, d] view. With more axes than that, the array must be contiguous."""
    return array.reshape(-1, *array.shape[-3:]) if array.ndim > 4 else array[(None,) * (4 - array.ndim)]
