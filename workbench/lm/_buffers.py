"""The arrays that the forward and backward passes write, and views of them.

The tokens of all sequences are stacked as rows: with B sequences of T tokens, each array is [B * T, width].
"""

import math
from typing import NamedTuple

import numpy as np

from workbench.lm._memory import Allocate, Array
from workbench.lm._weights import layer_matrix_starts
from workbench.lm.config import Config
from workbench_kernels.arithmetic import round_up

_ALIGNMENT_BYTES = 512


class Normed(NamedTuple):
    """The residual stream on its way into a block, and its RMSNorm."""

    x: Array
    h: Array


class Saved(NamedTuple):
    """What one layer's forward pass leaves for its backward pass."""

    before_attention: Normed
    qkv: Array
    rotated: Array | None  # the queries and keys after QK-norm and RoPE, since the backward pass needs them from before
    attended: Array
    before_mlp: Normed
    gate_up: Array
    hidden: Array


class GradientArena:
    """Lends the memory of the first layers' gradients to the last layers' activations.

    The backward pass runs from the last layer to the first, so it is done with those activations before it writes
    those gradients. Without `gradients` this only counts, for a dry run.
    """

    def __init__(self, config: Config, gradients: Array = None) -> None:
        # Padding between the gradients must stay zero, so a layout that has any lends nothing.
        self._gradients, self._starts = gradients, layer_matrix_starts(config)
        self._used = self._starts[0] if self._starts else 0

    def for_layer(self, index: int, otherwise: Allocate) -> Allocate:
        def empty(shape: tuple[int, ...], dtype: np.dtype) -> Array:
            start, count = self._used, math.prod(shape)
            stop = start + round_up(count * dtype.itemsize, _ALIGNMENT_BYTES) // 4
            if not self._starts or stop > self._starts[index]:
                return otherwise(shape, dtype)
            self._used = stop
            return None if self._gradients is None else self._gradients[start:stop].view(dtype)[:count].reshape(shape)

        return empty


class Activations:
    """The arrays of a forward pass. Unless they are to be kept for a backward pass, all layers use the same ones."""

    def __init__(
        self,
        config: Config,
        rows: int,
        dtype: np.dtype,
        empty: Allocate,
        *,
        keep: bool,
        arena: GradientArena | None = None,
    ) -> None:
        heads, groups, inner = config.num_attention_heads, config.num_key_value_heads, config.intermediate_size
        width = config.hidden_size

        def layer(index: int) -> Saved:
            def array(*shape: int) -> Array:
                return (empty if arena is None else arena.for_layer(index, empty))((rows, *shape), dtype)

            return Saved(
                before_attention=Normed(array(width), array(width)),
                qkv=array((heads + 2 * groups) * config.head_dim),
                rotated=array((heads + groups) * config.head_dim) if keep and config.qk_norm else None,
                attended=array(heads * config.head_dim),
                before_mlp=Normed(array(width), array(width)),
                gate_up=array(2 * inner),
                hidden=array(inner),
            )

        count = config.num_hidden_layers
        if keep:
            self.layers = [layer(index) for index in reversed(range(count))][::-1]  # the last ones can borrow the most
            self.final = Normed(empty((rows, width), dtype), empty((rows, width), dtype))
        else:
            self.layers = [layer(0)] * count
            self.final = self.layers[0].before_attention
        self.branch = empty((rows, width), dtype)  # what a block adds to the residual stream


class TrainingBuffers:
    """The arrays of a forward and a backward pass. The gradient of x is called d_x, and all layers share those."""

    def __init__(
        self,
        config: Config,
        sequences: int,
        length: int,
        dtype: np.dtype,
        empty: Allocate,
        arena: GradientArena | None = None,
    ) -> None:
        rows, heads, groups = sequences * length, config.num_attention_heads, config.num_key_value_heads
        self.sequences, self.length = sequences, length
        self.activations = Activations(config, rows, dtype, empty, keep=True, arena=arena)
        self.logits = empty((rows, config.vocab_size), dtype)
        self.log_sum_exps = [empty((sequences, heads, length), np.float32) for _ in range(config.num_hidden_layers)]
        self.attention_workspace = empty((sequences, heads, length), np.float32)
        self.d_x = empty((rows, config.hidden_size), dtype)
        self.d_qkv = empty((rows, (heads + 2 * groups) * config.head_dim), dtype)
        self.d_attended = empty((rows, heads * config.head_dim), dtype)
        self.d_hidden = empty((rows, config.intermediate_size), dtype)


def by_head(config: Config, x: Array, sequences: int) -> Array:
    """[B * T, heads * d] as a [B, heads, T, d] view."""
    return x.reshape(sequences, x.shape[0] // sequences, -1, config.head_dim).transpose(0, 2, 1, 3)


def split_heads(config: Config, qkv: Array, sequences: int) -> tuple[Array, Array, Array]:
    """The queries [B, H, T, d], and the keys and any values [B, G, T, d]."""
    heads, groups = config.num_attention_heads, config.num_key_value_heads
    packed = by_head(config, qkv, sequences)
    return packed[:, :heads], packed[:, heads : heads + groups], packed[:, heads + groups :]


def queries_and_keys(config: Config, qkv: Array) -> tuple[Array, Array]:
    """As views [B * T, H, d] and [B * T, G, d]."""
    heads, packed = config.num_attention_heads, qkv.reshape(len(qkv), -1, config.head_dim)
    return packed[:, :heads], packed[:, heads : heads + config.num_key_value_heads]
