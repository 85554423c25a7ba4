"""Dropout, with a mask that is worked out again instead of stored."""

import numpy as np

from workbench import _checks
from workbench.launch import kernel
from workbench.tensor import _flat
from workbench.tensor._calls import profiled
from workbench.tensor._dtypes import INTEGERS, Array, Stream
from workbench.tensor.operation import Operation
from workbench_kernels.tensor import dropout as kernels

_dropout = kernel(kernels.dropout, max_threads=_flat.THREADS, boundscheck=False)


@profiled
def dropout(
    x: Array, rate: float, seed: int, counter: Array | int = 0, *, out: Array = None, stream: Stream = None
) -> Array:
    """Zero each element of x with probability `rate`, and divide the others by 1 - rate. `out` may be x.

    The mask depends only on the 64-bit `seed`, the `counter` and the element's index, so give each call a counter or a
    seed of its own. `counter` may be a 0-d integer array on x's device, which a replayed graph reads anew.

    >>> sorted(set(tensor.to_numpy(tensor.dropout(tensor.array(np.ones(64)), 0.5, seed=1)).tolist()))
    [0.0, 2.0]
    """
    return _masked("dropout", "x", x, rate, seed, counter, out, stream)


@profiled
def dropout_backward(
    dy: Array, rate: float, seed: int, counter: Array | int = 0, *, out: Array = None, stream: Stream = None
) -> Array:
    """The gradient of `dropout`'s x, from that of its result and the same rate, seed and counter. `out` may be dy."""
    return _masked("dropout_backward", "dy", dy, rate, seed, counter, out, stream)


def _masked(
    operation: str, name: str, x: Array, rate: float, seed: int, counter: Array | int, out: Array, stream: Stream
) -> Array:
    rate, seed = _checks.real("rate", rate, 0, 1, below=True), _checks.integer("seed", seed, 0, _checks.UINT64_MAX)
    mask = np.uint64(seed), np.uint32(int(rate * 2**32)), np.float32(1 / (1 - rate))
    with Operation(operation, x, stream) as op:
        x, live = op.input(name, x), op.live_scalar("counter", counter, INTEGERS)
        fixed = _checks.integer("counter", counter, 0, _checks.UINT64_MAX) if live is None else 0
        y = op.output("out", out, x.shape, x.dtype, may_be=[x])
        if op.on_gpu:
            for arrays, vector, first in _flat.whole_and_rest(x, y):
                shape = _flat.thread_per_pack(arrays[0].size, vector)
                _dropout.launch_async(*arrays, live, fixed, *mask, first, vector, **shape)
        else:

            def call(x: np.ndarray, y: np.ndarray, positions: range) -> None:
                draw = np.uint64(fixed if live is None else live.astype(np.uint64)[0])
                kernels.dropout_on_cpu(x, y, draw, *mask, positions.start)

            op.in_pieces(call, [*_flat.flattened(x, y), range(x.size)])
        return op.result(y)
