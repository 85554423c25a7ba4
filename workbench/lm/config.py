"""A model's sizes and features."""

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from workbench._checks import describe, flag, integer, positive, real

SIZES = "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"
FULL, SLIDING = "full_attention", "sliding_attention"
_MAX_VOCABULARY = 2**19 - 8  # what one launch of the decoding step's output projection covers
_FLAGS = "tie_word_embeddings", "attention_bias", "qkv_bias", "mlp_bias", "qk_norm"
_ROPE_SETTINGS = {
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"),
}


@dataclass(frozen=True, kw_only=True)
class Config:
    """The sizes and features of a Llama-style model, in transformers' names. The default is a small model of bytes.

    Args:
        vocab_size: The number of different tokens.
        hidden_size: The width of the residual stream.
        intermediate_size: The width inside each layer's MLP.
        num_hidden_layers: The number of layers.
        num_attention_heads: The number of query heads.
        num_key_value_heads: The number of key and value heads; by default, as many as the query heads.
        head_dim: The width of a head; by default, `hidden_size // num_attention_heads`.
        max_position_embeddings: The longest sequence that the model accepts.
        rms_norm_eps: What RMSNorm adds to the mean square.
        rope_theta: The base of RoPE's wavelengths.
        rope_scaling: Stretches RoPE over longer sequences: `{"rope_type": "linear", "factor": 4}`, or the "llama3"
            type, which also takes `low_freq_factor`, `high_freq_factor` and `original_max_position_embeddings`.
        attention_bias: Whether all four of attention's projections add a bias.
        qkv_bias: Whether the query, key and value projections do, as in Qwen2.
        mlp_bias: Whether the MLP's projections do.
        qk_norm: Whether each query and key head goes through an RMSNorm before RoPE, as in Qwen3.
        sliding_window: How many positions a token attends to, its own included, as in Mistral; None for all.
        layer_types: "sliding_attention" or "full_attention" for each layer. By default every layer has the window.
        tie_word_embeddings: Whether the embedding table is also the output projection.
        initializer_range: The standard deviation of a new model's matrices.
        bos_token_id: The token that begins a text, if there is one.
        eos_token_id: The token that ends a text, or several such tokens.
        pad_token_id: The padding token, which is only passed on to transformers.
    """

    vocab_size: int = 256
    hidden_size: int = 384
    intermediate_size: int = 1024
    num_hidden_layers: int = 6
    num_attention_heads: int = 6
    num_key_value_heads: int = None  # type: ignore[assignment]
    head_dim: int = None  # type: ignore[assignment]
    max_position_embeddings: int = 2048
    rms_norm_eps: float = 1e-6
    rope_theta: float = 10000.0
    tie_word_embeddings: bool = False
    initializer_range: float = 0.02
    bos_token_id: int | None = None
    eos_token_id: int | tuple[int, ...] | None = None
    pad_token_id: int | None = None
    rope_scaling: Mapping[str, Any] | None = dataclasses.field(default=None, hash=False)
    attention_bias: bool = False
    qkv_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    sliding_window: int | None = None
    layer_types: tuple[str, ...] | None = None

    def __post_init__(self) -> None:
        self._check_sizes()
        self._check_windows()
        for name, least in (("rms_norm_eps", 0), ("rope_theta", 1), ("initializer_range", 0)):
            self._settle(name, real(name, getattr(self, name), least))
        for name in _FLAGS:
            self._settle(name, flag(name, getattr(self, name)))
        if self.rope_scaling is not None:
            self._settle("rope_scaling", _checked_scaling(self.rope_scaling))
        for name in ("bos_token_id", "eos_token_id", "pad_token_id"):
            # Some published checkpoints spell "none" as -1.
            if name == "eos_token_id" and isinstance(self.eos_token_id, list | tuple):
                self._settle(name, tuple(integer(name, each, -1) for each in self.eos_token_id))
            elif getattr(self, name) is not None:
                self._settle(name, integer(name, getattr(self, name), -1))

    def window(self, layer: int) -> int | None:
        """How many positions a token attends to in layer number `layer`, its own included; None for all."""
        return self.sliding_window if self.layer_types is None or self.layer_types[layer] == SLIDING else None

    def _settle(self, name: str, value: object) -> None:
        object.__setattr__(self, name, value)

    def _check_sizes(self) -> None:
        for name in (*SIZES, "max_position_embeddings"):
            most = _MAX_VOCABULARY if name == "vocab_size" else math.inf
            self._settle(name, integer(name, getattr(self, name), 1, most))
        heads = self.num_attention_heads
        if self.head_dim is None and self.hidden_size % heads:
            raise ValueError(f"hidden_size ({self.hidden_size}) must be a multiple of num_attention_heads ({heads})")
        for name, default in (("num_key_value_heads", heads), ("head_dim", self.hidden_size // heads)):
            self._settle(name, default if getattr(self, name) is None else integer(name, getattr(self, name), 1))
        if heads % self.num_key_value_heads:
            raise ValueError(
                f"num_key_value_heads ({self.num_key_value_heads}) must divide num_attention_heads ({heads})"
            )
        if self.head_dim % 2:
            raise ValueError(
                f"head_dim, by default hidden_size / num_attention_heads, must be even for RoPE, got {self.head_dim}"
            )

    def _check_windows(self) -> None:
        if self.sliding_window is not None:
            self._settle("sliding_window", integer("sliding_window", self.sliding_window, 1))
        if (kinds := self.layer_types) is None:
            return
        is_list = isinstance(kinds, list | tuple) and len(kinds) == self.num_hidden_layers
        if not is_list or any(each not in (FULL, SLIDING) for each in kinds):
            raise ValueError(
                f"layer_types must give {FULL!r} or {SLIDING!r} for each of the {self.num_hidden_layers} layers, "
                f"got {describe(kinds)}"
            )
        if SLIDING in kinds and self.sliding_window is None:
            raise ValueError(f"layer_types has {SLIDING!r}, so sliding_window must be given")
        self._settle("layer_types", tuple(kinds))


def _checked_scaling(scaling: object) -> dict[str, Any]:
    if not isinstance(scaling, Mapping):
        raise TypeError(
            f'rope_scaling must be a dict such as {{"rope_type": "linear", "factor": 4}}, got {describe(scaling)}'
        )
    kind = scaling.get("rope_type", scaling.get("type"))
    if not isinstance(kind, str) or kind not in _ROPE_SETTINGS:
        raise ValueError(f'rope_scaling has the type {kind!r}; only "linear" and "llama3" are implemented')
    names = _ROPE_SETTINGS[kind]
    if missing := [name for name in names if name not in scaling]:
        raise ValueError(f"rope_scaling of the type {kind!r} needs {', '.join(missing)}")
    if unknown := [name for name in scaling if name not in ("rope_type", "type", *names)]:
        raise ValueError(f"rope_scaling of the type {kind!r} has no setting {unknown[0]!r}")
    checked: dict[str, Any] = {name: positive(f"rope_scaling's {name}", scaling[name]) for name in names}
    if kind == "llama3":
        checked[names[-1]] = integer(f"rope_scaling's {names[-1]}", scaling[names[-1]], 1)
        if checked["high_freq_factor"] < checked["low_freq_factor"]:
            raise ValueError("rope_scaling's high_freq_factor must be at least its low_freq_factor")
    return {"rope_type": kind, **checked}


def rope_frequencies(config: Config) -> np.ndarray:
    """The radians per position by which RoPE rotates each pair of a head's elements, as float64 [head_dim / 2]."""
    frequencies = config.rope_theta ** (-np.arange(0, config.head_dim, 2) / config.head_dim)
    if (scaling := config.rope_scaling) is None:
        return frequencies
    slowed = frequencies / scaling["factor"]
    if scaling["rope_type"] == "linear":
        return np.asarray(slowed)
    # Llama 3 slows the pairs that made few turns over the original context, and keeps those that made many.
    turns = scaling["original_max_position_embeddings"] * frequencies / (2 * math.pi)
    kept = np.interp(turns, (scaling["low_freq_factor"], scaling["high_freq_factor"]), (0, 1))
    return np.asarray(kept * frequencies + (1 - kept) * slowed)


def end_tokens(ids: int | tuple[int, ...] | None) -> tuple[int, ...]:
    """An `eos_token_id`, which may be missing, one id or several, as a tuple."""
    return () if ids is None else tuple(ids) if isinstance(ids, list | tuple) else (ids,)
