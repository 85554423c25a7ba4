"""The same model in PyTorch, written for speed, and in transformers. Importing this needs PyTorch."""

import dataclasses
import gc
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from workbench import lm
from workbench.bench._peers import pytorch

# A deeper model is compiled block by block, as compiling it whole takes minutes.
_MOST_LAYERS_COMPILED_WHOLE = 8


def _norm(x: Any, gain: Any, eps: float) -> Any:
    return functional.rms_norm(x, gain.shape, gain, eps)


def _block(x: Any, layer: list[Any], cos: Any, sin: Any, heads: int, groups: int, eps: float) -> Any:
    qkv, output, gate_up, down, attention_norm, mlp_norm = layer

    def rotated(each: Any) -> Any:
        low, high = each.chunk(2, -1)
        return torch.cat([low * cos - high * sin, high * cos + low * sin], -1).to(each.dtype)

    packed = functional.linear(_norm(x, attention_norm, eps), qkv).unflatten(-1, (heads + 2 * groups, -1))
    q, k, v = packed.transpose(1, 2).split([heads, groups, groups], 1)
    attended = functional.scaled_dot_product_attention(rotated(q), rotated(k), v, is_causal=True, enable_gqa=True)
    x = x + functional.linear(attended.transpose(1, 2).flatten(2), output)
    gate, up = functional.linear(_norm(x, mlp_norm, eps), gate_up).chunk(2, -1)
    return x + functional.linear(functional.silu(gate) * up, down)


def _head_loss(x: Any, gain: Any, table: Any, targets: Any, eps: float) -> Any:
    return functional.cross_entropy(functional.linear(_norm(x, gain, eps), table).flatten(0, 1), targets.flatten())


class TorchTrainer:
    """Steps on one batch from a tied model's weights: float32 weights, bfloat16 autocast on a GPU, and fused AdamW.

    With `compiled` the model goes through `torch.compile`, and the whole step, optimiser included, is one CUDA graph.
    """

    def __init__(self, model: lm.Model, ids: np.ndarray, targets: np.ndarray, *, compiled: bool) -> None:
        def parameter(array: Any) -> Any:
            return pytorch.as_torch(array).to(torch.float32, copy=True).requires_grad_()

        self._config, self._device = config, device = model.config, model.device
        if device.is_gpu:
            torch.cuda.init()
            gc.collect()
            bytes_before = torch.cuda.memory_allocated(device.name)
        self._table, self._gain = parameter(model._weights.embedding), parameter(model._weights.final_norm)
        self._layers = [[*map(parameter, layer[:6])] for layer in model._weights.layers]
        self._parameters = [self._table, self._gain, *(each for layer in self._layers for each in layer)]
        self._optimiser = torch.optim.AdamW(
            self._parameters, 1e-4, (0.9, 0.99), weight_decay=0.1, fused=True, capturable=compiled
        )
        self._ids, self._targets = (torch.tensor(each, dtype=torch.long, device=device.name) for each in (ids, targets))
        angles = pytorch.as_torch(model._transformer.rotations(ids.shape[1]))
        self._cos, self._sin = angles[: ids.shape[1]].clone().unbind(1)

        self._block, self._head_loss, self._loss = _block, _head_loss, self._plain_loss
        if compiled and config.num_hidden_layers <= _MOST_LAYERS_COMPILED_WHOLE:
            self._loss = torch.compile(self._plain_loss, dynamic=False)
        elif compiled:
            self._block, self._head_loss = (torch.compile(each, dynamic=False) for each in (_block, _head_loss))
        self.first = tuple(each.item() for each in self._step())
        if device.is_gpu:
            # A later step, as the first one times kernels and has no optimiser state yet.
            torch.cuda.reset_peak_memory_stats(device.name)
            self._step()
            self.peak_bytes = torch.cuda.max_memory_allocated(device.name) - bytes_before
        self._again = pytorch.graphed(self._step, device) if compiled else self._step

    def run(self, steps: int) -> None:
        for _ in range(steps):
            self._again()
        if self._device.is_gpu:
            torch.cuda.synchronize(self._device.name)

    def _plain_loss(self) -> Any:
        config, x = self._config, functional.embedding(self._ids, self._table)
        settings = config.num_attention_heads, config.num_key_value_heads, config.rms_norm_eps
        for layer in self._layers:
            x = self._block(x, layer, self._cos, self._sin, *settings)
        return self._head_loss(x, self._gain, self._table, self._targets, config.rms_norm_eps)

    def _step(self) -> tuple[Any, Any]:
        """The loss, and its gradient's norm."""
        self._optimiser.zero_grad()
        with torch.autocast("cuda", torch.bfloat16, enabled=self._device.is_gpu, cache_enabled=False):
            loss = self._loss()
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(self._parameters, 1.0)
        self._optimiser.step()
        return loss.detach(), norm


def transformers_decoder(model: lm.Model, prompt: list[int], count: int) -> Callable[[], Any]:
    """On a GPU, a static cache makes `generate` compile its step."""
    import transformers

    with torch.device(model.device.name):
        peer = transformers.LlamaForCausalLM(transformers.LlamaConfig(**dataclasses.asdict(model.config)))
    peer.to(getattr(torch, model.dtype.name)).eval()
    peer.load_state_dict({name: pytorch.as_torch(each) for name, each in model.weights().items()}, strict=False)
    ids = torch.tensor([prompt], device=model.device.name)
    options = {"cache_implementation": "static"} if model.device.is_gpu else {}

    def decode() -> Any:
        return peer.generate(ids, max_new_tokens=count, do_sample=False, **options).tolist()

    decode()
    return decode
