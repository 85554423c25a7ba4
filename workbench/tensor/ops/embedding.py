"""Looking ids up in a table, and the table's gradient."""

from typing import Any

import numpy as np

from workbench import _checks
from workbench._runtime.recording import run_on_host
from workbench.launch import kernel
from workbench.tensor import _flat
from workbench.tensor._calls import profiled
from workbench.tensor._copying import fill_zeros
from workbench.tensor._dtypes import F32, IDS, Array, Stream
from workbench.tensor.operation import Operation, as_rows
from workbench_kernels.arithmetic import ceil_div
from workbench_kernels.collectives import WARP
from workbench_kernels.tensor import embedding as kernels
from workbench_kernels.tensor.embedding import CHUNK, TILE

_MAX_VOCABULARY = 2**31 - 1
# Merging costs the square of the number of tiles, so more positions than this are taken in several rounds.
_SORTED_AT_ONCE = 128 * TILE
_gather = kernel(kernels.gather, max_threads=_flat.THREADS, boundscheck=False)
_sort_tiles = kernel(kernels.sort_tiles, max_threads=_flat.THREADS, boundscheck=False)
_merge_tiles = kernel(kernels.merge_tiles, max_threads=WARP * WARP, boundscheck=False)
_add_continuations = kernel(kernels.add_continuations, max_threads=_flat.THREADS, boundscheck=False)
_add_runs = kernel(kernels.add_runs, max_threads=_flat.THREADS, boundscheck=False)


@profiled
def embedding(table: Array, ids: Array, *, out: Array = None, stream: Stream = None, check: bool = True) -> Array:
    """table[ids], for a table [V, D] and int32 or int64 ids of any shape, each from 0 to V - 1.

    With `check` the call waits, and raises if an id is out of range. Otherwise that row is zero, and `tensor.check`
    raises.

    >>> tensor.to_numpy(tensor.embedding(tensor.array([[1.0], [2.0]]), tensor.array([1, 1, 0]))).tolist()
    [[2.0], [2.0], [1.0]]
    """
    with Operation("embedding", table, stream) as op:
        table, ids = op.input("table", table), op.input("ids", ids, IDS)
        if table.ndim != 2:
            raise ValueError(f"embedding: table must be [V, D], got shape {table.shape}")
        y = op.output("out", out, (*ids.shape, table.shape[1]), table.dtype)
        flag, ids = _stray_flag(op, len(table), check), ids.reshape(-1)
        if y.size and op.on_gpu:
            vector = _flat.vector_of_rows(y)
            _gather.launch_async(table, ids, as_rows(y), flag, vector, **_flat.thread_per_pack(y.size, vector))
        elif y.size:
            op.on_cpu(kernels.flag_strays_on_cpu, ids, len(table), flag)
            run_on_host(lambda: kernels.gather_on_cpu(table, ids, as_rows(y)))
        return op.result(y)


@profiled
def embedding_backward(
    dy: Array,
    ids: Array,
    vocabulary: int,
    *,
    accumulate: bool = False,
    out: Array = None,
    stream: Stream = None,
    check: bool = True,
) -> Array:
    """The gradient of `embedding`'s table, float32 [vocabulary, D], from dy [..., D] and the ids [...].

    With `accumulate` it is added to `out`, as tied weights need. `check` is as in `embedding`.

    >>> tensor.to_numpy(tensor.embedding_backward(tensor.array([[1.0], [2.0]]), tensor.array([1, 1]), 2)).tolist()
    [[0.0], [3.0]]
    """
    vocabulary = _checks.integer("vocabulary", vocabulary, 0, _MAX_VOCABULARY)
    if _checks.flag("accumulate", accumulate) and out is None:
        raise ValueError("embedding_backward: accumulate=True needs the array to add to, as out=")
    with Operation("embedding_backward", dy, stream) as op:
        dy = op.input("dy", dy, min_rank=1)
        ids = op.input("ids", ids, IDS, dy.shape[:-1]).reshape(-1)
        d_table = op.output("out", out, (vocabulary, dy.shape[-1]), F32, keep=accumulate)
        flag = _stray_flag(op, vocabulary, check)
        rounds = [slice(start, start + _SORTED_AT_ONCE) for start in range(0, ids.size, _SORTED_AT_ONCE)]
        if op.on_gpu:
            all_keys = [_sorted_keys(op, ids[each], vocabulary, flag) for each in rounds]
        else:
            op.on_cpu(kernels.flag_strays_on_cpu, ids, vocabulary, flag)
        op.raise_if_flagged()
        if not accumulate:
            fill_zeros(d_table)
        if dy.size and op.on_gpu:
            for each, keys in zip(rounds, all_keys, strict=True):
                _queue_sums(op, as_rows(dy)[each], keys, d_table)
        elif dy.size:
            op.on_cpu(_add_runs_on_cpu, as_rows(dy), ids, d_table)
        return op.result(d_table)


def _stray_flag(op: Operation, vocabulary: int, check: bool) -> Array:
    return op.error_flag(f"ids must be from 0 to {vocabulary - 1}, and one is not", check)


def _sorted_keys(op: Operation, ids: Array, vocabulary: int, flag: Array) -> Array:
    tiles, keys = op.empty(ids.shape, np.int64), op.empty(ids.shape, np.int64)
    warp_per_id: dict[str, Any] = {
        "grid": ceil_div(ids.size * WARP, _flat.THREADS),
        "block": (WARP, _flat.THREADS // WARP),
    }
    _sort_tiles.launch_async(ids, vocabulary, tiles, flag, **warp_per_id)
    _merge_tiles.launch_async(tiles, keys, grid=ceil_div(ids.size, WARP), block=(WARP, WARP))
    return keys


def _queue_sums(op: Operation, dy: Array, keys: Array, d_table: Array) -> None:
    parts, vector = op.empty((ceil_div(keys.size, CHUNK), dy.shape[1]), F32), _flat.vector_of_rows(d_table)
    _add_continuations.launch_async(dy, keys, parts, vector, **_flat.thread_per_pack(parts.size, vector))
    _add_runs.launch_async(dy, keys, parts, d_table, vector, **_flat.thread_per_pack(dy.size, vector))


def _add_runs_on_cpu(dy: np.ndarray, ids: np.ndarray, d_table: np.ndarray) -> None:
    kernels.add_runs_on_cpu(dy, ids, np.argsort(ids, kind="stable"), d_table)
