"""The logits of whole sequences.

For a few thousand tokens, launching the forward pass takes several times longer than a GPU needs to run it. So
sequences are padded to one of a few lengths, and a shape that keeps coming is replayed as a graph. Attention is causal,
so padding at the end changes nothing before it.
"""

import functools
import math

import numpy as np

from workbench import tensor
from workbench._runtime import memory
from workbench.lm import transformer
from workbench.lm._buffers import Activations
from workbench.lm._memory import Array, allocator, bytes_needed, require_room
from workbench.lm._replays import Replay
from workbench.lm.transformer import CausalAttention, Transformer
from workbench_kernels.arithmetic import round_up

_LEAST_PADDING_STEP, _LENGTHS_PER_DOUBLING = 32, 4
# Passes are kept up to this total. One that needs more keeps the GPU busy without a graph.
_MOST_KEPT_BYTES, _MOST_KEPT_SHAPES = 384 << 20, 16
# Recording costs as much as a few passes, so it waits until a shape has proved to be a usual one.
_RUNS_BEFORE_RECORDING = 2


class _Pass:
    """The forward pass for one shape, and its arrays."""

    def __init__(self, model: Transformer, sequences: int, length: int) -> None:
        rows = sequences * length
        self._ids, arrays = allocator(model.device)(rows, np.int32), model.scratch(rows)
        attention = CausalAttention(model.config, sequences, model.rotations(length))
        self._forward = functools.partial(_forward_into, model, self._ids, arrays, attention)
        self._h = arrays.final.h.reshape(sequences, length, -1)
        self._replay, self._runs = Replay(model), 0
        self.nbytes = _bytes_of_pass(model, rows)

    def __call__(self, ids: np.ndarray) -> Array:
        memory.copy_into(self._ids, ids.reshape(-1))
        (self._forward if self._runs < _RUNS_BEFORE_RECORDING else self._replay.of(self._forward))()
        self._runs += 1
        return self._h


def _forward_into(model: Transformer, ids: Array, arrays: Activations, attention: CausalAttention) -> None:
    """Only an edited `forward` leaves its result anywhere but in `arrays.final`."""
    if (h := model.forward(ids, arrays, attention)) is not arrays.final.h:
        tensor.copy(h, arrays.final.h)


class Scorer:
    """What `Model.logits` and `Model.evaluate` call. It keeps the passes of the latest few shapes."""

    def __init__(self, model: Transformer) -> None:
        self._model = model
        self._idle: dict[tuple[int, int], _Pass] = {}

    def __call__(self, ids: np.ndarray) -> Array:
        """Float32 logits [B, T, vocabulary] for checked int32 ids [B, T] on the host."""
        model, (sequences, length) = self._model, ids.shape
        require_room(model.device, 4 * ids.size * model.config.vocab_size, "use fewer tokens at once")
        shape = sequences, _padded(length)
        is_too_large = _bytes_of_pass(model, math.prod(shape)) > _MOST_KEPT_BYTES
        if not model.device.is_gpu or is_too_large or transformer.is_edited():
            return model.project(_Pass(model, sequences, length)(ids))
        # A pass that is in use is out of the table, so threads never share one.
        own = self._idle.pop(shape, None) or _Pass(model, *shape)
        logits = model.project(own(np.pad(ids, ((0, 0), (0, shape[1] - length)), "edge"))[:, :length])
        self._idle[shape] = own
        self._forget_oldest()
        return logits

    def _forget_oldest(self) -> None:
        kept_bytes = 0
        for age, (shape, each) in enumerate(reversed(list(self._idle.items()))):
            kept_bytes += each.nbytes
            if age >= _MOST_KEPT_SHAPES or kept_bytes > _MOST_KEPT_BYTES:
                self._idle.pop(shape, None)


def _bytes_of_pass(model: Transformer, rows: int) -> int:
    return bytes_needed(functools.partial(Activations, model.config, rows, model.dtype, keep=False))


def _padded(length: int) -> int:
    return round_up(length, max(_LEAST_PADDING_STEP, (1 << length.bit_length() - 1) // _LENGTHS_PER_DOUBLING))
