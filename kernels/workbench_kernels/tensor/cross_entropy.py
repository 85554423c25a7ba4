"""Cross-entropy of logits [rows, V] and integer targets [rows].

    losses = -log_softmax(logits)[np.arange(rows), targets]
    gradient = softmax(logits) - np.eye(V)[targets]

Several threads share a row, and each owns a few packs of 16 bytes (see rows.py). One kernel gives the losses and, from
the same reading of the logits, their gradient or the log-probabilities. Small kernels of one block count the targets
before it and add the losses up after it.
"""

import math
from typing import NamedTuple, TypeVar

import numpy as np
from numba import cuda

from workbench_kernels import ptx
from workbench_kernels.collectives import block_sum
from workbench_kernels.params import Array, Const, Float32, In, Index, Out, Shared
from workbench_kernels.tensor import cpu_math, rows, softmax
from workbench_kernels.tensor.cpu_math import cpu_loop
from workbench_kernels.tensor.gpu_math import exp
from workbench_kernels.tensor.softmax import MINUS_INFINITY, ZERO

T = TypeVar("T")
Id = TypeVar("Id")
LogProb = TypeVar("LogProb")

THREADS = 1024  # of the kernels with one block
_NAN, _ONE = np.float32(np.nan), np.float32(1)


class Extras(NamedTuple):
    """Each loss gains z_loss * logsumexp^2. The gradient is that of x, where logits = cap * tanh(x / cap)."""

    z_loss: np.float32
    inverse_cap: np.float32  # 0 with no cap
    used: Const[bool]


def count_targets(targets: In[Id], vocabulary: int, ignored: int, count: Out[np.float32], flag: Out[np.int32]) -> None:
    """How many targets are not ignored. Sets `flag` if one of those is outside the vocabulary."""
    counted, strays = 0, 0
    for i in range(cuda.threadIdx.x, targets.size, THREADS):
        target = targets[i]
        counted += target != ignored
        strays += (target != ignored) & ((target < 0) | (target >= vocabulary))
    if strays:
        flag[0] = 1
    total = np.float32(block_sum(counted))
    if cuda.threadIdx.x == 0:
        count[0] = total


def add_losses(losses: In[np.float32], count: In[np.float32] | None, out: Out[np.float32]) -> None:
    """Their sum or, given a count, their mean."""
    total, lost = ZERO, ZERO
    # Kahan's summation: with millions of rows a thread's plain sum would drift.
    for i in range(cuda.threadIdx.x, losses.size, THREADS):
        term = losses[i] - lost
        lost = (total + term - total) - term if math.isfinite(total + term) else ZERO
        total += term
    total = block_sum(total)
    if cuda.threadIdx.x == 0:
        out[0] = total / _element(count, 0)


def _element(array: Array | None, index: Index) -> Float32:
    """An array of one element stands for every row, and a missing one for ones."""
    if array is None:
        return np.float32(1)
    return array[min(index, array.size - 1)]


def cross_entropy(
    logits: In[T],
    targets: In[Id],
    d_loss: In[np.float32] | None,
    count: In[np.float32] | None,
    losses: Out[np.float32],
    gradient: Out[T] | None,
    log_probs: Out[LogProb] | None,
    ignored: int,
    scale: np.float32,
    extras: Extras,
    layout: rows.Layout,
    buffer: Shared[T],
) -> None:
    """gradient = (p - onehot) * scale * d_loss / count. It may be the logits themselves."""
    row = rows.locate(logits, layout)
    rows.fetch(logits, buffer, row)
    target = np.int64(targets[min(row.number, targets.size - 1)])
    is_scored = target != ignored and 0 <= target < logits.shape[1]
    weight = scale * _element(d_loss, row.number) / _element(count, 0)
    chosen = ZERO
    if is_scored and rows.is_leader(row):
        chosen = ptx.load_floats(logits, row.number * logits.shape[1] + target, 1)[0]
    # That logit must be read before another thread overwrites it. Several warps meet in the reduction.
    cuda.syncwarp()
    rows.wait()
    largest, total = softmax.statistics(logits, buffer, row)
    share, penalty = _ONE / total, ZERO
    if extras.used:
        log_sum_exp = largest + math.log(total)
        penalty = extras.z_loss * log_sum_exp * log_sum_exp
        share *= _ONE + np.float32(2) * extras.z_loss * log_sum_exp
    if rows.is_leader(row):
        unscored = ZERO if target == ignored else _NAN
        losses[row.number] = math.log(total) - (chosen - largest) + penalty if is_scored else unscored
    if log_probs is not None:
        softmax.write_probabilities(logits, buffer, row, largest, total, True, log_probs)
    if gradient is not None:
        _write_gradient(logits, buffer, row, largest, share, target if is_scored else -1, weight, extras, gradient)


def _write_gradient(
    logits: Array,
    buffer: Array,
    row: rows.Row,
    largest: Float32,
    share: Float32,
    target: Index,
    weight: Float32,
    extras: Extras,
    gradient: Array,
) -> None:
    results = cuda.local.array(ptx.vector_length(logits), np.float32)
    for pack in ptx.rolled(row.packs):
        xs = rows.read(logits, buffer, row, pack, MINUS_INFINITY)
        in_pack = np.uint32(target - row.column - rows.offset_of(row, pack))
        if target < 0:
            for i in ptx.unrolled(len(xs)):
                results[i] = ZERO
        elif in_pack < np.uint32(len(xs)):
            for i in ptx.unrolled(len(xs)):
                results[i] = (exp(xs[i] - largest) * share - np.float32(in_pack == i)) * weight
        else:
            for i in ptx.unrolled(len(xs)):
                results[i] = exp(xs[i] - largest) * (share * weight)
        if extras.used and extras.inverse_cap != 0 and target >= 0:
            for i in ptx.unrolled(len(xs)):
                results[i] *= _slope_of_cap(xs[i], extras.inverse_cap)
        rows.write(gradient, logits, row, pack, results)


def _slope_of_cap(capped: Float32, inverse_cap: Float32) -> Float32:
    tanh = capped * inverse_cap
    return _ONE - tanh * tanh


def count_targets_on_cpu(
    targets: np.ndarray, vocabulary: int, ignored: int, count: np.ndarray, flag: np.ndarray
) -> None:
    counted = targets[targets != np.int64(ignored)]
    count[0] = counted.size
    if counted.size and not 0 <= counted.min() <= counted.max() < vocabulary:
        flag[0] = 1


def add_losses_on_cpu(losses: np.ndarray, count: np.ndarray | None, out: np.ndarray) -> None:
    out[0] = losses.sum(dtype=np.float64) / (1 if count is None else count[0])


@cpu_loop
def cross_entropy_on_cpu(
    logits: np.ndarray,
    targets: np.ndarray,
    weights: np.ndarray,
    losses: np.ndarray,
    gradient: np.ndarray,
    ignored: int,
    z_loss: np.float32,
    inverse_cap: np.float32,
) -> None:
    """gradient = (p - onehot) * weights, unless it has no columns."""
    exponentials = np.empty(logits.shape[1], np.float32)
    results = exponentials[: gradient.shape[1]]
    for row in range(len(logits)):
        xs, target = logits[row], targets[row]
        if target == ignored or not 0 <= target < len(xs):
            losses[row] = 0 if target == ignored else np.nan
            gradient[row] = 0
            continue
        largest, total = softmax.statistics_on_cpu(xs, exponentials)
        chosen, log_sum_exp = xs[target] - largest, largest + np.log(total)
        losses[row] = np.log(total) - chosen + z_loss * log_sum_exp * log_sum_exp
        gain = _ONE + np.float32(2) * z_loss * log_sum_exp
        share = gain * weights[row] / total
        for j in range(len(results)):
            results[j] *= share
        if len(results):
            results[target] = (gain * cpu_math.exp(chosen) / total - _ONE) * weights[row]
        if inverse_cap:
            for j in range(len(results)):
                results[j] *= _slope_of_cap(xs[j], inverse_cap)
        cpu_math.copy(results, gradient[row])
