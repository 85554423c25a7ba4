"""Which weights a model has, and where each lies in its one flat array. Gradients and AdamW use the same layout."""

import copy
import math
from typing import NamedTuple

import numpy as np

from workbench._runtime import pieces
from workbench.lm._memory import Array
from workbench.lm.config import Config
from workbench_kernels.arithmetic import ceil_div

EMBEDDING, HEAD, FINAL_NORM = "model.embed_tokens.weight", "lm_head.weight", "model.norm.weight"
# Each weight starts on a boundary of at least 256 bytes, which wide loads and cuBLAS's best kernels need.
_ALIGNMENT = 128


class Layer(NamedTuple):
    """One layer's weights. Those that the model's configuration leaves out are None."""

    qkv: Array  # the query, key and value projections, stacked so that they are one product
    output: Array
    gate_up: Array
    down: Array
    attention_norm: Array
    mlp_norm: Array
    qkv_bias: Array = None
    output_bias: Array = None
    gate_up_bias: Array = None
    down_bias: Array = None
    query_norm: Array = None
    key_norm: Array = None


class Stack(NamedTuple):
    """A field of `Layer`: one or more of transformers' tensors, one under the other."""

    rows: dict[str, int]  # by the tensor's name within its layer
    columns: tuple[int, ...] = ()  # none for a vector

    @property
    def shape(self) -> tuple[int, ...]:
        return sum(self.rows.values()), *self.columns


def layer_stacks(config: Config) -> dict[str, Stack]:
    """The one description of a layer's weights. Allocating, initialising, saving and loading all follow it."""
    width, inner = config.hidden_size, config.intermediate_size
    queries, keys = config.num_attention_heads * config.head_dim, config.num_key_value_heads * config.head_dim

    def gain(name: str, size: int) -> Stack:
        return Stack({f"{name}.weight": size})

    def projection(field: str, outputs: dict[str, int], inputs: int, has_bias: bool) -> dict[str, Stack]:
        stacks = {field: Stack({f"{name}.weight": rows for name, rows in outputs.items()}, (inputs,))}
        if has_bias:
            stacks[f"{field}_bias"] = Stack({f"{name}.bias": rows for name, rows in outputs.items()})
        return stacks

    qkv = {"self_attn.q_proj": queries, "self_attn.k_proj": keys, "self_attn.v_proj": keys}
    stacks = {
        "attention_norm": gain("input_layernorm", width),
        **projection("qkv", qkv, width, config.attention_bias or config.qkv_bias),
        **projection("output", {"self_attn.o_proj": width}, queries, config.attention_bias),
        "mlp_norm": gain("post_attention_layernorm", width),
        **projection("gate_up", {"mlp.gate_proj": inner, "mlp.up_proj": inner}, width, config.mlp_bias),
        **projection("down", {"mlp.down_proj": width}, inner, config.mlp_bias),
    }
    if config.qk_norm:
        stacks["query_norm"] = gain("self_attn.q_norm", config.head_dim)
        stacks["key_norm"] = gain("self_attn.k_norm", config.head_dim)
    return stacks


class Weights:
    """Views of `flat`, which holds every matrix and then every vector, as only the matrices are decayed."""

    def __init__(self, config: Config, flat: Array) -> None:
        self.config, self.flat = config, flat
        self._stacks, self._used = layer_stacks(config), 0
        table, layers = (config.vocab_size, config.hidden_size), range(config.num_hidden_layers)
        self.embedding = self._take(table)
        self.head = self.embedding if config.tie_word_embeddings else self._take(table)
        matrices = [self._take_layer(rank=2) for _ in layers]
        self.matrix_elements = self._used
        self.layers = [Layer(**each, **self._take_layer(rank=1)) for each in matrices]
        self.final_norm = self._take((config.hidden_size,))

    def named(self) -> dict[str, Array]:
        """The views under the names that transformers gives them."""
        views = {EMBEDDING: self.embedding}
        for index, layer in enumerate(self.layers):
            for field, stack in self._stacks.items():
                start = 0
                for name, rows in stack.rows.items():
                    views[f"model.layers.{index}.{name}"] = getattr(layer, field)[start : start + rows]
                    start += rows
        views[FINAL_NORM] = self.final_norm
        if not self.config.tie_word_embeddings:
            views[HEAD] = self.head
        return views

    def with_float32_vectors(self) -> "Weights":
        """For the CPU. The matrices are these, and the gains and biases are copies if their type differs."""

        def widen(each: Array) -> Array:
            return each if each is None or each.ndim == 2 else each.astype(np.float32, copy=False)

        wide = copy.copy(self)
        wide.layers, wide.final_norm = [Layer(*map(widen, layer)) for layer in self.layers], widen(self.final_norm)
        return wide

    def _take_layer(self, rank: int) -> dict[str, Array]:
        return {field: self._take(stack.shape) for field, stack in self._stacks.items() if len(stack.shape) == rank}

    def _take(self, shape: tuple[int, ...]) -> Array:
        start = self._used
        self._used += _padded_size(shape)
        return self.flat[start : start + math.prod(shape)].reshape(shape)


def _padded_size(shape: tuple[int, ...]) -> int:
    return ceil_div(math.prod(shape), _ALIGNMENT) * _ALIGNMENT


def _tables_size(config: Config) -> int:
    return (1 if config.tie_word_embeddings else 2) * _padded_size((config.vocab_size, config.hidden_size))


def flat_size(config: Config) -> int:
    layer = sum(_padded_size(stack.shape) for stack in layer_stacks(config).values())
    return _tables_size(config) + config.num_hidden_layers * layer + _padded_size((config.hidden_size,))


def layer_matrix_starts(config: Config) -> range | None:
    """Where each layer's matrices begin in the flat array, or None if there is padding between them."""
    shapes = [stack.shape for stack in layer_stacks(config).values() if stack.columns]
    if any(math.prod(shape) != _padded_size(shape) for shape in shapes):
        return None
    first, size = _tables_size(config), sum(map(math.prod, shapes))
    return range(first, first + config.num_hidden_layers * size, size)


def zeros_on_host(config: Config, dtype: np.dtype) -> Weights:
    return Weights(config, np.zeros(flat_size(config), dtype))


def initial_weights(config: Config, dtype: np.dtype, seed: int) -> Weights:
    """Normal matrices, unit gains and zero biases. They are drawn on the host, so a seed means the same everywhere."""
    weights = zeros_on_host(config, dtype)
    named = list(weights.named().items())

    def fill(index: int) -> None:
        name, view = named[index]
        if view.ndim == 2:
            draws = np.random.default_rng([seed, index]).standard_normal(view.shape, np.float32)
            view[...] = np.multiply(draws, np.float32(config.initializer_range), out=draws)
        elif not name.endswith(".bias"):
            view[...] = 1

    pieces.in_threads(fill, range(len(named)))
    return weights
