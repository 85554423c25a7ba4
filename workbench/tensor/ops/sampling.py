"""Drawing tokens from logits."""

import functools
import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from workbench import _checks
from workbench._checks import FLOAT32_MAX, UINT64_MAX
from workbench._runtime import arrays, memory, streams
from workbench.launch import kernel
from workbench.tensor import storage
from workbench.tensor._calls import profiled
from workbench.tensor._dtypes import I32, INTEGERS, Array, Stream
from workbench.tensor.operation import Operation, as_rows
from workbench.tensor.ops.argmax import checked_logits
from workbench_kernels.tensor import sampling as kernels
from workbench_kernels.tensor import sampling_cpu
from workbench_kernels.tensor.cutoffs import BINS

# With weights of up to 2^40, a row's total then fits in 64 bits.
_MAX_WIDTH = 2**23
_BAD_ROW = "a row of logits holds NaN or +inf, or nothing but -inf; its token is -1"
# Top-p's threshold is compared in float64, once per thread for each histogram.
_sample = kernel(kernels.sample, max_threads=BINS, min_blocks=1, lints={"double-precision": "allow"}, boundscheck=False)


@profiled
def sample(
    logits: Array,
    seeds: ArrayLike,
    temperature: float = 1.0,
    top_k: int | None = None,
    top_p: float | None = None,
    counter: int | Array = 0,
    *,
    min_p: float | None = None,
    out: Array = None,
    check: bool = True,
    stream: Stream = None,
) -> Array:
    """Draw an int32 token [...] from each row of `logits` [..., V]. It depends only on its row, seed and `counter`.

    V may be up to 2^23. Tokens are ranked by logit and then by lowest index, and top-k keeps exactly k of them, where
    transformers keeps all that tie with the last. A token's weight is floor(2^40 exp((x - max x) / temperature)), so
    sums are exact in any order. Philox4x32-10 turns the seed and the counter into a fraction of the kept weight, and
    the result is the first kept token, by index, whose cumulative weight exceeds it. The last bit of exp differs
    between devices, so a draw within about 1e-6 of the border between two tokens can differ too.

    Args:
        seeds: An unsigned 64-bit integer for each row, [...], on the host or the device.
        temperature: Divides the logits. 0 gives the argmax.
        top_k: Keep only this many of the likeliest tokens.
        top_p: Of those, keep the fewest likeliest whose probabilities add up to this share.
        counter: Add 1 to it for each new token. Each replay of a graph reads a 0-d array on the device anew.
        min_p: Of those, keep the ones that are at least this fraction as likely as the likeliest.
        check: A row with NaN or +inf gives token -1. True waits and raises ValueError for it, and False leaves that
            to `tensor.check`.

    >>> logits = tensor.array([[1.0, 3.0, 2.0, 2.0, -np.inf, 0.0, 2.0, 3.0]])
    >>> [tensor.to_numpy(tensor.sample(logits, [42], top_k=3, counter=n)).item() for n in range(4)]
    [2, 1, 7, 7]
    """
    temperature = float(np.float32(_checks.real("temperature", temperature, 0)))
    top_k = _MAX_WIDTH if top_k is None else min(_checks.integer("top_k", top_k, 1), _MAX_WIDTH)
    top_p = 1.0 if top_p is None else _checks.real("top_p", top_p, 0, 1)
    min_p = 0.0 if min_p is None else _checks.real("min_p", min_p, 0, 1)
    min_p_margin = min(-temperature * math.log(min_p), FLOAT32_MAX) if min_p else math.inf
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
            rest = np.float32(temperature), top_k, top_p, np.float32(min_p_margin), op.error_flag(_BAD_ROW, check)
            if op.on_gpu:
                _sample.launch_async(*rows, live, fixed, *rest, grid=tokens.size, block=BINS)
            else:
                live = np.array([fixed], np.uint64) if live is None else live
                op.in_pieces(sampling_cpu.sample, rows, live, *rest)
        return op.result(tokens)


def _from_host(value: object) -> object:
    return value[()] if isinstance(value, np.ndarray) else value


def _checked_seeds(op: Operation, seeds: Any, shape: tuple[int, ...]) -> Array:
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
def _upload_stream(gpu: int) -> Stream:
    return streams.cupy().cuda.Stream(non_blocking=True)


def _uploaded(seeds: np.ndarray, gpu: int) -> Array:
    """On a stream of its own, the copy neither waits for queued work nor becomes part of a capture."""
    with _upload_stream(gpu) as stream:
        made = memory.persistent_empty(seeds.shape, np.uint64, gpu)
        made.set(seeds.view(np.uint64))
        stream.synchronize()
    return made
