"""The forward pass over whole sequences, for their logits.

For a few thousand tokens, launching the forward pass takes several times longer than a GPU needs to run it. So
sequences are padded to one of a few lengths, and a shape that keeps coming is replayed as a graph. Attention is causal,
so padding at the end changes nothing before it.
"""

import functools
import math
import threading
from collections import Counter

import numpy as np

from workbench.lm._buffers import Activations
from workbench.lm._graphs import GraphCache
from workbench.lm._memory import Array, bytes_needed, require_room
from workbench.lm._transformer import ForwardPass, Transformer
from workbench_kernels.arithmetic import round_up

_LEAST_PADDING_STEP, _LENGTHS_PER_DOUBLING = 32, 4
# Graphs are kept up to this total. A pass that needs more keeps the GPU busy without one.
_MOST_KEPT_BYTES, _MOST_KEPT_SHAPES = 384 << 20, 16
# Recording costs as much as a few passes, so it waits until a shape has proved to be a usual one.
_RUNS_BEFORE_RECORDING = 2


class Scorer:
    """What `Model.logits` and `Model.evaluate` call."""

    def __init__(self, model: Transformer) -> None:
        self._model, self._uses_graphs = model, model.device.is_gpu
        self._graphs = GraphCache[ForwardPass](model, _MOST_KEPT_BYTES, lambda each: _kept_bytes(model, each.ids.size))
        self._runs: Counter[tuple[int, int]] = Counter()
        self._lock = threading.Lock()  # a graph has one set of arrays

    def logits(self, ids: np.ndarray) -> Array:
        """Float32 [B, T, vocabulary] for checked int32 ids [B, T] on the host."""
        model = self._model
        require_room(model.device, 4 * ids.size * model.config.vocab_size, "use fewer tokens at once")
        with self._lock:
            return model.project(self._forward(ids)[:, : ids.shape[1]])

    def _forward(self, ids: np.ndarray) -> Array:
        """The last RMSNorm's output [B, T or more, width], which the next call may overwrite."""
        shape = len(ids), _padded(ids.shape[1])
        if not self._uses_graphs or _kept_bytes(self._model, math.prod(shape)) > _MOST_KEPT_BYTES:
            return ForwardPass(self._model, *ids.shape).run(ids)
        make = functools.partial(ForwardPass, self._model, *shape)
        self._runs[shape] += 1
        if self._runs[shape] <= _RUNS_BEFORE_RECORDING:
            return make().run(ids)
        forward, graph = self._graphs.get(shape, make)
        return forward.run(ids, graph)


def _kept_bytes(model: Transformer, rows: int) -> int:
    """A small pass is rounded up, which bounds the number of graphs too."""
    needed = bytes_needed(functools.partial(Activations, model.config, rows, model.dtype, keep=False))
    return max(needed, _MOST_KEPT_BYTES // _MOST_KEPT_SHAPES)


def _padded(length: int) -> int:
    return round_up(length, max(_LEAST_PADDING_STEP, (1 << length.bit_length() - 1) // _LENGTHS_PER_DOUBLING))
