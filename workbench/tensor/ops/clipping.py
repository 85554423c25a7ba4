"""The norm of a model's gradients, and clipping them."""

import itertools
import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from workbench import _checks
from workbench.launch import kernel
from workbench.tensor import _flat
from workbench.tensor._calls import profiled
from workbench.tensor._dtypes import F32, Array, Stream
from workbench.tensor.operation import Operation
from workbench_kernels.arithmetic import ceil_div
from workbench_kernels.tensor import clipping as kernels

_THREADS = 512
_BLOCKS_PER_PROCESSOR, _LEAST_ELEMENTS_PER_BLOCK = 4, 8192
_add_squares = kernel(
    kernels.add_squares, max_threads=_THREADS, min_blocks=_BLOCKS_PER_PROCESSOR // 2, boundscheck=False
)
_root_of_sum = kernel(kernels.root_of_sum, max_threads=_THREADS, boundscheck=False)
_clip = kernel(kernels.clip, max_threads=_flat.THREADS, boundscheck=False)


@profiled
def gradient_norm(gradients: Array | Iterable[Array], *, out: Array = None, stream: Stream = None) -> Array:
    """The L2 norm of `gradients`, an array or a list of arrays taken together, as a 0-d float32 array.

    >>> float(tensor.to_numpy(tensor.gradient_norm([tensor.array([3.0]), tensor.array([4.0])])))
    5.0
    """
    named = _named("gradient_norm", gradients)
    with Operation("gradient_norm", named[0][1], stream) as op:
        flat = [op.input(name, each).reshape(-1) for name, each in named]
        norm = op.output("out", out, (), F32)
        _write_norm(op, flat, norm.reshape(1))
        return op.result(norm)


@profiled
def clip_gradients(
    gradients: Array | Iterable[Array], limit: float, *, out: Array = None, stream: Stream = None
) -> Array:
    """Scale `gradients`, an array or a list of arrays, in place by min(1, limit / (norm + 1e-6)).

    Returns the `gradient_norm` from before, even when it is not finite.

    >>> gradient = tensor.array([3.0, 4.0])
    >>> norm = tensor.clip_gradients(gradient, 1.0)
    >>> tensor.to_numpy(gradient).round(3)
    array([0.6, 0.8], dtype=float32)
    """
    named, most = _named("clip_gradients", gradients), checked_limit(limit)
    with Operation("clip_gradients", named[0][1], stream) as op:
        flat = [op.in_place(name, each).reshape(-1) for name, each in named]
        norm = op.output("out", out, (), F32)
        _write_norm(op, flat, norm.reshape(1))
        for gradient in flat:
            if not op.on_gpu:
                op.in_pieces(kernels.clip_on_cpu, [gradient], norm.reshape(1), most)
                continue
            for (part,), vector, _ in _flat.whole_and_rest(gradient):
                _clip.launch_async(part, norm.reshape(1), most, vector, **_flat.thread_per_pack(part.size, vector))
        return op.result(norm)


def checked_limit(limit: float) -> np.float32:
    return np.float32(limit if isinstance(limit, float) and limit == math.inf else _checks.real("limit", limit, 0))


def _named(operation: str, gradients: Any) -> list[tuple[str, Array]]:
    if hasattr(gradients, "shape") or not np.iterable(gradients) or isinstance(gradients, str | dict):
        return [("gradients", gradients)]
    named = [(f"gradients[{i}]", each) for i, each in enumerate(gradients)]
    if not named:
        raise ValueError(f"{operation}: gradients must be an array or a list of one or more arrays, got an empty list")
    return named


def _write_norm(op: Operation, flat: list[Array], norm: Array) -> None:
    if not op.on_gpu:
        squares = np.empty(len(flat))
        for i, gradient in enumerate(flat):
            op.in_pieces(kernels.add_squares_on_cpu, [gradient], finish=lambda parts, i=i: squares.put(i, sum(parts)))  # type: ignore[misc]
        op.on_cpu(lambda: norm.fill(np.sqrt(squares.sum())))
        return
    most = op.device.processors * _BLOCKS_PER_PROCESSOR
    blocks = [min(most, ceil_div(each.size, _LEAST_ELEMENTS_PER_BLOCK)) for each in flat]
    parts = op.empty((sum(blocks),), F32)
    for gradient, count, end in zip(flat, blocks, itertools.accumulate(blocks), strict=True):
        if count:
            _add_squares.launch_async(gradient, parts[end - count : end], grid=count, block=_THREADS)
    _root_of_sum.launch_async(parts, norm, grid=1, block=_THREADS)
