"""The loss over some data, and its gradient for one batch."""

import functools
from collections.abc import Callable, Iterable

import numpy as np

from workbench import tensor
from workbench.lm._buffers import TrainingBuffers
from workbench.lm._data.corpus import Batch
from workbench.lm._ids import IGNORED
from workbench.lm._memory import Array, allocator, bytes_needed, require_room
from workbench.lm._transformer import Backpropagation, Transformer
from workbench.lm._weights import Weights


def mean_loss(model: Transformer, logits_of: Callable[[np.ndarray], Array], batches: Iterable[Batch]) -> float:
    """`logits_of` takes ids [B, T] on the host, and gives logits that may be overwritten."""
    total, count = 0.0, 0
    for ids, targets in batches:
        logits = logits_of(ids).reshape(ids.size, -1)
        # The gradient that this writes over the logits is wasted, but training has already compiled its kernels.
        mean = tensor.fused_cross_entropy(logits, flat_on_device(model, targets), check=False)
        counted = int(np.count_nonzero(targets != IGNORED))
        total, count = total + counted * float(tensor.to_numpy(mean)), count + counted
    return total / count


def gradient_scale(dtype: np.dtype, targets: float) -> float:
    """The gradient of a mean over so many targets is too small for float16, so it is made a sixteenth of the sum's."""
    return targets / 16 if dtype == np.float16 else 1.0


def loss_and_gradients(model: Transformer, batch: Batch) -> tuple[float, Weights]:
    sequences, length = batch[0].shape
    build = functools.partial(TrainingBuffers, model.config, sequences, length, model.dtype)
    require_room(model.device, bytes_needed(build) + 4 * model.weights.flat.size, "use a smaller batch or context")
    buffers, flat = build(allocator(model.device)), tensor.zeros(model.weights.flat.size, "float32", model.device)
    gradients = Weights(model.config, flat)
    backpropagation = Backpropagation(model, buffers, gradients)
    ids, targets = (flat_on_device(model, each) for each in batch)
    scale = gradient_scale(model.dtype, int(np.count_nonzero(batch[1] != IGNORED)))
    logits = backpropagation.forward(ids)
    loss = tensor.fused_cross_entropy(logits, targets, grad_scale=scale, check=False)
    backpropagation.backward(ids, logits)
    if scale != 1:
        tensor.scale(flat, 1 / scale, out=flat)
    return float(tensor.to_numpy(loss)), gradients


def flat_on_device(model: Transformer, ids: np.ndarray) -> Array:
    return tensor.array(ids.reshape(-1), device=model.device)
