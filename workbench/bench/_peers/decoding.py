"""Greedy decoding in PyTorch, written for speed, and in transformers. Importing this needs PyTorch."""

import tempfile
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from workbench import lm
from workbench.bench._peers import pytorch

# Coordinate descent also turns a product with one row into a tuned reduction, which beats cuBLAS there.
_TUNING = {"coordinate_descent_tuning": True}


def _norm(x: Tensor, gain: Tensor, eps: float) -> Tensor:
    return functional.rms_norm(x, gain.shape, gain, eps)


def _block(
    x: Tensor, layer: list[Tensor], cache: list[Tensor], positions: Tensor, angles: Tensor, heads: int, eps: float
) -> Tensor:
    """x is [B, T, width], at `positions` [T]. The keys and values in `cache` are [B, G, capacity, d]."""
    (qkv, output, gate_up, down, attention_norm, mlp_norm), (keys, values) = layer, cache
    groups, (cos, sin) = keys.shape[1], angles[positions].unbind(1)

    def rotated(each: Tensor) -> Tensor:
        low, high = each.chunk(2, -1)
        return torch.cat([low * cos - high * sin, high * cos + low * sin], -1).to(each.dtype)

    packed = functional.linear(_norm(x, attention_norm, eps), qkv).unflatten(-1, (heads + 2 * groups, -1))
    q, k, v = packed.transpose(1, 2).split([heads, groups, groups], 1)
    keys[:, :, positions], values[:, :, positions] = rotated(k), v
    visible = torch.arange(keys.shape[2], device=x.device) <= positions[:, None]
    attended = functional.scaled_dot_product_attention(rotated(q), keys, values, visible, enable_gqa=True)
    x = x + functional.linear(attended.transpose(1, 2).flatten(2), output)
    gate, up = functional.linear(_norm(x, mlp_norm, eps), gate_up).chunk(2, -1)
    return x + functional.linear(functional.silu(gate) * up, down)


def _likeliest(x: Tensor, gain: Tensor, table: Tensor, eps: float) -> Tensor:
    return functional.linear(_norm(x[:, -1:], gain, eps), table).argmax(-1)


class GraphedDecoder:
    """A plain, tied Llama with a static cache and a compiled block. On a GPU the whole step is one CUDA graph.

    Only the steps are timed: the prompts are read once, when it is made, and the tokens stay on the device.
    """

    def __init__(self, model: lm.Model, prompts: np.ndarray, new_tokens: int) -> None:
        config, device, named = model.config, model.device.name, model.weights()
        self._config, self._device, self._new_tokens = config, model.device, new_tokens
        (sequences, self._length), capacity = prompts.shape, prompts.shape[1] + new_tokens

        def stacked(prefix: str, *names: str) -> Tensor:
            return torch.cat([pytorch.as_torch(named[f"model.{prefix}{name}.weight"]) for name in names])

        parts = (
            ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
            ("self_attn.o_proj",),
            ("mlp.gate_proj", "mlp.up_proj"),
            ("mlp.down_proj",),
            ("input_layernorm",),
            ("post_attention_layernorm",),
        )
        self._layers = [[stacked(f"layers.{i}.", *names) for names in parts] for i in range(config.num_hidden_layers)]
        self._table, self._gain = stacked("", "embed_tokens"), stacked("", "norm")
        shape = sequences, config.num_key_value_heads, capacity, config.head_dim
        self._caches = [[self._table.new_zeros(shape) for _ in range(2)] for _ in self._layers]
        turns = np.outer(
            np.arange(capacity), config.rope_theta ** -(np.arange(0, config.head_dim, 2) / config.head_dim)
        )
        self._angles = torch.tensor(np.stack([np.cos(turns), np.sin(turns)], 1), dtype=torch.float32, device=device)

        ids, positions = torch.tensor(prompts, device=device), torch.arange(self._length, device=device)
        self.first_tokens = self._forward(ids, positions, _block, _likeliest)
        self._tokens, self._position = self.first_tokens.clone(), positions[-1:] + 1
        self._compiled = [torch.compile(each, dynamic=False, options=_TUNING) for each in (_block, _likeliest)]
        self._step()
        self.second_tokens = self._tokens.clone()
        self._replay = pytorch.graphed(self._step, model.device)

    def run(self) -> None:
        self._tokens.copy_(self.first_tokens)
        self._position.fill_(self._length)
        for _ in range(self._new_tokens):
            self._replay()
        self._tokens.cpu()

    def _forward(
        self, ids: Tensor, positions: Tensor, block: Callable[..., Tensor], likeliest: Callable[..., Tensor]
    ) -> Tensor:
        x, eps = functional.embedding(ids, self._table), self._config.rms_norm_eps
        for layer, cache in zip(self._layers, self._caches, strict=True):
            x = block(x, layer, cache, positions, self._angles, self._config.num_attention_heads, eps)
        return likeliest(x, self._gain, self._table, eps)

    def _step(self) -> None:
        self._tokens.copy_(self._forward(self._tokens, self._position, *self._compiled))
        self._position += 1


def transformers_decoder(model: lm.Model, prompt: list[int], count: int) -> Callable[[], object]:
    """On a GPU, a static cache makes `generate` compile its step."""
    import transformers

    with tempfile.TemporaryDirectory() as folder:
        model.save(folder)
        peer = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=getattr(torch, model.dtype.name))
        peer = peer.to(model.device.name)
    ids = torch.tensor([prompt], device=model.device.name)
    options = {"cache_implementation": "static"} if model.device.is_gpu else {}

    def decode() -> object:
        return peer.generate(ids, max_new_tokens=count, do_sample=False, **options).tolist()

    decode()
    return decode
