"""Where each weight lies in a model's one flat array. Gradients and optimiser state use the same layout."""

import math
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np

from workbench.lm.config import Config

# Each weight starts on a boundary of at least 256 bytes, which wide loads and cuBLAS's best kernels need.
_ALIGNMENT = 128


class Layer(NamedTuple):
    qkv: Any  # the query, key and value projections, stacked so that they are one product
    output: Any
    gate_up: Any
    down: Any
    attention_norm: Any
    mlp_norm: Any


class Weights:
    """Views of `flat`, which holds every matrix and then every norm's gain, as only the first are decayed."""

    def __init__(self, config: Config, flat: Any) -> None:
        self.config, self.flat = config, flat
        self._used = 0
        width, layers = config.hidden_size, range(config.num_hidden_layers)
        self.embedding = self._take(config.vocab_size, width)
        self.head = self.embedding if config.tie_word_embeddings else self._take(config.vocab_size, width)
        matrices = [[self._take(*shape) for shape in _matrix_shapes(config)] for _ in layers]
        self.matrix_elements = self._used
        self.layers = [Layer._make([*each, self._take(width), self._take(width)]) for each in matrices]
        self.final_norm = self._take(width)

    def _take(self, *shape: int) -> Any:
        start = self._used
        self._used += _padded(*shape)
        return self.flat[start : start + math.prod(shape)].reshape(shape)

    def named(self) -> dict[str, Any]:
        """The views under the names that transformers gives them."""
        config = self.config
        keys_start = config.num_attention_heads * config.head_dim
        values_start = keys_start + config.num_key_value_heads * config.head_dim
        views = {"model.embed_tokens.weight": self.embedding}
        for index, layer in enumerate(self.layers):
            parts = {
                "input_layernorm": layer.attention_norm,
                "self_attn.q_proj": layer.qkv[:keys_start],
                "self_attn.k_proj": layer.qkv[keys_start:values_start],
                "self_attn.v_proj": layer.qkv[values_start:],
                "self_attn.o_proj": layer.output,
                "post_attention_layernorm": layer.mlp_norm,
                "mlp.gate_proj": layer.gate_up[: config.intermediate_size],
                "mlp.up_proj": layer.gate_up[config.intermediate_size :],
                "mlp.down_proj": layer.down,
            }
            views |= {f"model.layers.{index}.{name}.weight": view for name, view in parts.items()}
        views["model.norm.weight"] = self.final_norm
        if not config.tie_word_embeddings:
            views["lm_head.weight"] = self.head
        return views


def _padded(*shape: int) -> int:
    return -(-math.prod(shape) // _ALIGNMENT) * _ALIGNMENT


def _matrix_shapes(config: Config) -> list[tuple[int, int]]:
    width, inner, heads = config.hidden_size, config.intermediate_size, config.num_attention_heads
    return [
        ((heads + 2 * config.num_key_value_heads) * config.head_dim, width),
        (width, heads * config.head_dim),
        (2 * inner, width),
        (width, inner),
    ]


def flat_size(config: Config) -> int:
    tables = (1 if config.tie_word_embeddings else 2) * _padded(config.vocab_size, config.hidden_size)
    layer = sum(_padded(*shape) for shape in _matrix_shapes(config)) + 2 * _padded(config.hidden_size)
    return tables + config.num_hidden_layers * layer + _padded(config.hidden_size)


def initial_values(config: Config, dtype: np.dtype, seed: int) -> np.ndarray:
    """Normal matrices and unit gains. They are drawn on the host, so that a seed means the same on every device."""
    weights = Weights(config, np.zeros(flat_size(config), dtype))

    def fill(index: int, view: np.ndarray) -> None:
        if view.ndim == 1:
            view[...] = 1
        else:
            draws = np.random.default_rng([seed, index]).standard_normal(view.shape, np.float32)
            view[...] = np.multiply(draws, np.float32(config.initializer_range), out=draws)

    views = weights.named().values()
    with ThreadPoolExecutor() as pool:
        list(pool.map(fill, range(len(views)), views))
    return weights.flat
