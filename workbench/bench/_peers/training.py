"""The same training step in PyTorch, written for speed. Importing this needs PyTorch."""

import gc
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from workbench import lm, tensor
from workbench.bench._peers import pytorch

# A deeper model is compiled block by block, as compiling it whole takes minutes.
_MOST_LAYERS_COMPILED_WHOLE = 8
_LAYER = (
    ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    ("self_attn.o_proj",),
    ("mlp.gate_proj", "mlp.up_proj"),
    ("mlp.down_proj",),
    ("input_layernorm",),
    ("post_attention_layernorm",),
)


class FirstStep(NamedTuple):
    loss: float
    gradient_norm: float


def _norm(x: Tensor, gain: Tensor, eps: float) -> Tensor:
    return functional.rms_norm(x, gain.shape, gain.to(x.dtype), eps)


def _block(x: Tensor, layer: list[Tensor], cos: Tensor, sin: Tensor, heads: int, groups: int, eps: float) -> Tensor:
    qkv, output, gate_up, down, attention_norm, mlp_norm = layer

    def rotated(each: Tensor) -> Tensor:
        low, high = each.chunk(2, -1)
        return torch.cat([low * cos - high * sin, high * cos + low * sin], -1).to(each.dtype)

    packed = functional.linear(_norm(x, attention_norm, eps), qkv).unflatten(-1, (heads + 2 * groups, -1))
    q, k, v = packed.transpose(1, 2).split([heads, groups, groups], 1)
    attended = functional.scaled_dot_product_attention(rotated(q), rotated(k), v, is_causal=True, enable_gqa=True)
    x = x + functional.linear(attended.transpose(1, 2).flatten(2), output)
    gate, up = functional.linear(_norm(x, mlp_norm, eps), gate_up).chunk(2, -1)
    return x + functional.linear(functional.silu(gate) * up, down)


def _head_loss(x: Tensor, gain: Tensor, table: Tensor, targets: Tensor, eps: float) -> Tensor:
    return functional.cross_entropy(functional.linear(_norm(x, gain, eps), table).flatten(0, 1), targets.flatten())


class TorchTrainer:
    """Steps on one batch, `rows` [B, T + 1], from the weights of a tied Llama.

    Like ours, it keeps float32 weights for fused AdamW, and computes in the model's type, the residual stream included.
    With `compiled` the model goes through `torch.compile`, and the whole step, optimiser included, is one CUDA graph.
    """

    def __init__(self, model: lm.Model, rows: np.ndarray, *, compiled: bool) -> None:
        weights = model.weights()

        def parameter(*names: str) -> Tensor:
            return (
                torch.cat([pytorch.as_torch(weights[f"model.{name}.weight"]) for name in names])
                .float()
                .requires_grad_()
            )

        self._config, self._device = config, device = model.config, model.device
        self._dtype = getattr(torch, model.dtype.name)
        if device.is_gpu:
            torch.cuda.init()
            gc.collect()
            bytes_before = torch.cuda.memory_allocated(device.name)
        self._table, self._gain = parameter("embed_tokens"), parameter("norm")
        self._layers = [
            [parameter(*(f"layers.{index}.{name}" for name in stack)) for stack in _LAYER]
            for index in range(config.num_hidden_layers)
        ]
        self._parameters = [self._table, self._gain, *(each for layer in self._layers for each in layer)]
        self._optimiser = torch.optim.AdamW(
            self._parameters, 1e-4, (0.9, 0.99), weight_decay=0.1, fused=True, capturable=compiled
        )
        self._ids, self._targets = (
            torch.tensor(each, dtype=torch.long, device=device.name) for each in (rows[:, :-1], rows[:, 1:])
        )
        table = tensor.rope_table(self._ids.shape[1], config.head_dim, config.rope_theta, device)
        self._cos, self._sin = pytorch.as_torch(table).clone().unbind(1)

        self._block, self._head_loss, self._loss = _block, _head_loss, self._plain_loss
        if compiled and config.num_hidden_layers <= _MOST_LAYERS_COMPILED_WHOLE:
            self._loss = torch.compile(self._plain_loss, dynamic=False)
        elif compiled:
            self._block, self._head_loss = (torch.compile(each, dynamic=False) for each in (_block, _head_loss))
        self.first = FirstStep(*(each.item() for each in self._step()))
        if device.is_gpu:
            # A later step, as the first one times kernels and has no optimiser state yet.
            torch.cuda.reset_peak_memory_stats(device.name)
            self._step()
            self.peak_bytes = torch.cuda.max_memory_allocated(device.name) - bytes_before
            torch.cuda.empty_cache()
        self._again = pytorch.graphed(self._step, device) if compiled else self._step

    def run(self, steps: int) -> None:
        for _ in range(steps):
            self._again()
        if self._device.is_gpu:
            torch.cuda.synchronize(self._device.name)

    def _plain_loss(self) -> Tensor:
        config, x = self._config, functional.embedding(self._ids, self._table).to(self._dtype)
        settings = config.num_attention_heads, config.num_key_value_heads, config.rms_norm_eps
        for layer in self._layers:
            x = self._block(x, layer, self._cos, self._sin, *settings)
        return self._head_loss(x, self._gain, self._table, self._targets, config.rms_norm_eps)

    def _step(self) -> tuple[Tensor, Tensor]:
        """The loss, and its gradient's norm."""
        self._optimiser.zero_grad()
        is_narrow = self._dtype != torch.float32
        with torch.autocast("cuda", self._dtype if is_narrow else None, enabled=is_narrow, cache_enabled=False):
            loss = self._loss()
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(self._parameters, 1.0)
        self._optimiser.step()
        return loss.detach(), norm
