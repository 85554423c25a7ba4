"""A model's shape, and its translation from and to transformers' config.json."""

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from workbench._checks import flag, integer, real

_SIZES = "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"
_MAX_VOCABULARY = 2**19 - 8  # what one launch of the decoding step's output projection covers

# Settings that change a model's arithmetic, and the values of each that are implemented.
_IMPLEMENTED: dict[str, tuple[Any, ...]] = {
    "architectures": (["LlamaForCausalLM"], ["LLaMAForCausalLM"]),
    "attention_bias": (False,),
    "mlp_bias": (False,),
    "hidden_act": ("silu", "swish"),
    "is_causal": (True,),
    "rope_interleaved": (False,),
    "partial_rotary_factor": (1,),
    "sliding_window": (),
    "quantization_config": (),
}


@dataclass(frozen=True, kw_only=True)
class Config:
    """A Llama-style model, in the names of transformers' `LlamaConfig`. The default sizes are small, for bytes.

    `num_key_value_heads` defaults to the number of heads, and `head_dim` to `hidden_size // num_attention_heads`.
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

    def __post_init__(self) -> None:
        def settle(name: str, value: Any) -> None:
            object.__setattr__(self, name, value)

        for name in (*_SIZES, "max_position_embeddings"):
            settle(name, integer(name, getattr(self, name), 1, _MAX_VOCABULARY if name == "vocab_size" else math.inf))
        heads = self.num_attention_heads
        if self.head_dim is None and self.hidden_size % heads:
            raise ValueError(f"hidden_size ({self.hidden_size}) must be a multiple of num_attention_heads ({heads})")
        for name, default in (("num_key_value_heads", heads), ("head_dim", self.hidden_size // heads)):
            settle(name, default if getattr(self, name) is None else integer(name, getattr(self, name), 1))
        if heads % self.num_key_value_heads:
            raise ValueError(
                f"num_key_value_heads ({self.num_key_value_heads}) must divide num_attention_heads ({heads})"
            )
        if self.head_dim % 2:
            raise ValueError(
                f"head_dim, by default hidden_size / num_attention_heads, must be even for RoPE, got {self.head_dim}"
            )
        for name, least in (("rms_norm_eps", 0), ("rope_theta", 1), ("initializer_range", 0)):
            settle(name, real(name, getattr(self, name), least))
        settle("tie_word_embeddings", flag("tie_word_embeddings", self.tie_word_embeddings))
        for name in ("bos_token_id", "eos_token_id", "pad_token_id"):
            # Some published checkpoints spell "none" as -1.
            if name == "eos_token_id" and isinstance(self.eos_token_id, list | tuple):
                settle(name, tuple(integer(name, each, -1) for each in self.eos_token_id))
            elif getattr(self, name) is not None:
                settle(name, integer(name, getattr(self, name), -1))


def end_tokens(ids: Any) -> tuple[int, ...]:
    """An `eos_token_id`, which may be missing, one id or several, as a tuple."""
    return () if ids is None else tuple(ids) if isinstance(ids, list | tuple) else (ids,)


def from_json(settings: Mapping[str, Any]) -> Config:
    """The model that a config.json describes. Whatever would be run wrongly is refused by name."""
    if settings.get("model_type") != "llama":
        raise ValueError(f'model_type is {settings.get("model_type")!r}; only the "llama" architecture is implemented')
    for name, implemented in _IMPLEMENTED.items():
        if settings.get(name) is not None and settings[name] not in implemented:
            instead = f"only {implemented[0]!r} is implemented" if implemented else "this is not implemented"
            raise ValueError(f"{name} is {settings[name]!r}; {instead}")
    if missing := [name for name in _SIZES if settings.get(name) is None]:
        raise ValueError(f"{', '.join(missing)} must be given")
    names = [field.name for field in dataclasses.fields(Config)]
    fields = {name: settings[name] for name in names if settings.get(name) is not None}
    # transformers 5 moved rope_theta and rope_scaling into rope_parameters.
    for name in ("rope_parameters", "rope_scaling"):
        rope = settings.get(name) or {}
        if not _is_plain_rope(rope):
            raise ValueError(f"{name} is {rope!r}; RoPE scaling (rope_scaling) and partial RoPE are not implemented")
        if "rope_theta" in rope:
            fields["rope_theta"] = rope["rope_theta"]
    return Config(**fields)


def _is_plain_rope(rope: Any) -> bool:
    plain = {"rope_type": "default", "type": "default", "partial_rotary_factor": 1, "factor": 1}
    return isinstance(rope, dict) and all(key == "rope_theta" or plain.get(key) == rope[key] for key in rope)


def to_json(config: Config, dtype: str) -> dict[str, Any]:
    """In the spelling that transformers 4 and 5 both read."""
    return {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        **dataclasses.asdict(config),
        "hidden_act": "silu",
        "attention_bias": False,
        "mlp_bias": False,
        "rope_scaling": None,
        "torch_dtype": dtype,
    }
