"""Drawing tokens from logits."""

import functools
from typing import Any

import numpy as np

from workbench import _checks
from workbench._checks import UINT64_MAX
from workbench._runtime import arrays, memory, streams
from workbench.launch import kernel
from workbench.tensor import storage
from workbench.tensor._operation import I32, INTEGERS, Operation, as_rows
from workbench.tensor.ops.argmax import checked_logits
from workbench_kernels.tensor import sampling as kernels
from workbench_kernels.tensor import sampling_cpu

# With weights of up to 2^40, a row's total then fits in 64 bits.
_MAX_WIDTH = 2**23
_BAD_ROW = "a row of logits holds NaN or +inf, or nothing but -inf; its token is -1"
# Top-p's threshold is compared in float64, once a thread for each histogram.
_sample = kernel(kernels.sample, max_threads=kernels.BINS, lints={"double-precision": "allow"})


def sample(
    logits: Any,
    seeds: Any,
    temperature: float = 1.0,
    top_k: int | None = None,
    top_p: float | None = None,
    counter: Any = 0,
    *,
    out: Any = None,
    check: bool = True,
    stream: Any = None,
) -> Any:
    """Draw an int32 token [...] from each row of logits [..., V], after temperature, top-k and top-p in that order.

    `seeds` holds a 64-bit integer for each row. A token depends only on its row, that seed and `counter`, which may
    be a 0-d array on the device; add 1 to it for each new token. A temperature of 0 gives the argmax.
    """
    temperature = float(np.float32(_checks.real("temperature", temperature, 0)))
    top_k = _MAX_WIDTH if top_k is None else min(_checks.integer("top_k", top_k, 1), _MAX_WIDTH)
    top_p = 1.0 if top_p is None else _checks.real("top_p", top_p, 0, 1)
    if top_k == 1 or top_p == 0:
        temperature = 0.0
    with Operation("sample", logits, stream) as op:
        logits = checked_logits(op, logits, _MAX_WIDTH)
        seeds = _checked_seeds(op, seeds, logits.shape[:-1])
        live = op.live_scalar("counter", counter, INTEGERS)
        fixed = 0 if live is not None else _checks.integer("counter", _from_host(counter), 0, UINT64_MAX)
        tokens = op.output("out", out, logits.shape[:-1], I32)
        if tokens.size:
            rows = as_rows(logits), seeds, tokens.reshape(-1)
            rest = np.float32(temperature), top_k, top_p, op.error_flag(_BAD_ROW, check)
            if op.on_gpu:
                _sample.launch_async(*rows, live, fixed, *rest, grid=tokens.size, block=kernels.BINS)
            else:
                live = np.array([fixed], np.uint64) if live is None else live
                op.in_pieces(sampling_cpu.sample, rows, live, *rest)
        return op.result(tokens)


def _from_host(value: Any) -> Any:
    return value[()] if isinstance(value, np.ndarray) else value


def _checked_seeds(op: Operation, seeds: Any, shape: tuple[int, ...]) -> Any:
    """As a flat array on the operation's device."""
    given = arrays.as_array(seeds)
    if op.on_gpu and arrays.on_gpu(given):
        found = op.input("seeds", given, INTEGERS, usable=lambda info: info.array.flags.c_contiguous)
    else:
        found = _host_seeds(seeds if given is None else storage.to_numpy(given) if arrays.on_gpu(given) else given)
    if found.shape != shape and {found.shape, shape} != {(), (1,)}:
        raise ValueError(f"sample: seeds must have one integer a row, so shape {shape}; got {found.shape}")
    found = found.reshape(-1)
    if op.gpu is not None and not arrays.on_gpu(found):
        return _uploaded(found, op.gpu)
    return found.view(np.uint64) if found.itemsize == 8 else found


def _host_seeds(seeds: Any) -> np.ndarray:
    if isinstance(seeds, np.ndarray) and seeds.dtype.kind in "iu":
        _checks.integer("seeds", seeds.min(initial=0), 0, UINT64_MAX)
        return np.require(seeds, np.int64 if seeds.dtype.kind == "i" else np.uint64, ["C", "A"])
    # Left to itself, NumPy makes floats of a list that has integers on both sides of 2^63.
    items = np.asarray(seeds, object)
    exact = [_checks.integer("seeds", each, 0, UINT64_MAX) for each in items.flat]
    return np.array(exact, np.uint64).reshape(items.shape)


@functools.cache
def _upload_stream(gpu: int) -> Any:
    return streams.cupy().cuda.Stream(non_blocking=True)


def _uploaded(seeds: np.ndarray, gpu: int) -> Any:
    """On a stream of its own, the copy neither waits for queued work nor becomes part of a capture."""
    with _upload_stream(gpu) as stream:
        made = memory.lasting_empty(seeds.shape, np.uint64, gpu)
        made.set(seeds.view(np.uint64))
        stream.synchronize()
    return made
