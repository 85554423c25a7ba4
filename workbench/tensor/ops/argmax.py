"""The index of each row's largest element."""

from workbench.launch import kernel
from workbench.tensor._calls import repeatable
from workbench.tensor._dtypes import I32, Array, Stream
from workbench.tensor.operation import Operation, as_rows
from workbench_kernels.arithmetic import ceil_div
from workbench_kernels.collectives import WARP
from workbench_kernels.tensor import argmax as kernels
from workbench_kernels.tensor.ranks import CHUNK

_MAX_WIDTH = 2**31 - 1
_MAX_THREADS = 1024
_CHUNKS_PER_THREAD = 2
_argmax = kernel(kernels.argmax, max_threads=_MAX_THREADS, min_blocks=2, boundscheck=False)


@repeatable
def argmax(logits: Array, *, out: Array = None, stream: Stream = None) -> Array:
    """The index of the largest of each row of `logits` [..., V], as int32 [...].

    The lowest index wins a tie, -0 equals +0, and NaN counts as largest.

    >>> tensor.to_numpy(tensor.argmax(tensor.array([[1.0, 3.0, 3.0], [2.0, 0.0, 1.0]]))).tolist()
    [1, 0]
    """
    with Operation("argmax", logits, stream) as op:
        logits = checked_logits(op, logits, _MAX_WIDTH)
        indices = op.output("out", out, logits.shape[:-1], I32)
        if indices.size and op.on_gpu:
            threads = min(_MAX_THREADS, WARP * ceil_div(logits.shape[-1], WARP * CHUNK * _CHUNKS_PER_THREAD))
            _argmax.launch_async(as_rows(logits), indices.reshape(-1), grid=indices.size, block=threads)
        elif indices.size:
            op.on_cpu(kernels.argmax_on_cpu, as_rows(logits), indices.reshape(-1))
        return op.result(indices)


def checked_logits(op: Operation, logits: Array, max_width: int) -> Array:
    info = op.inspect("logits", logits)
    if not info.shape or not 1 <= info.shape[-1] <= max_width:
        raise ValueError(f"{op.name}: logits must be [..., V] with V from 1 to {max_width:,}, got shape {info.shape}")
    return op.input("logits", info.array)
