"""A plain, tied Llama in PyTorch, written for speed: its training step and its greedy decoding.

Importing this needs PyTorch.
"""

import gc
import tempfile
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from workbench import lm, tensor
from workbench.bench._peers import pytorch

# A deeper model is compiled block by block, as compiling it whole takes minutes.
_MOST_LAYERS_COMPILED_WHOLE = 8
# Coordinate descent also turns a product with one row into a tuned reduction, which beats cuBLAS there.
_TUNING = {"coordinate_descent_tuning": True}
_LAYER = (
    ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    ("self_attn.o_proj",),
    ("mlp.gate_proj", "mlp.up_proj"),
    ("mlp.down_proj",),
    ("input_layernorm",),
    ("post_attention_layernorm",),
)


def _weights(model: lm.Model, convert: Callable[[Tensor], Tensor]) -> tuple[Tensor, Tensor, list[list[Tensor]]]:
    """Copies of the embedding table, the last norm's gain and each layer's weights."""
    named = model.weights()

    def stacked(prefix: str, *names: str) -> Tensor:
        return convert(torch.cat([pytorch.as_torch(named[f"model.{prefix}{name}.weight"]) for name in names]))

    layers = [[stacked(f"layers.{i}.", *names) for names in _LAYER] for i in range(model.config.num_hidden_layers)]
    return stacked("", "embed_tokens"), stacked("", "norm"), layers


def _angles(model: lm.Model, positions: int) -> Tensor:
    table = tensor.rope_table(positions, model.config.head_dim, model.config.rope_theta, model.device)
    return pytorch.as_torch(table).clone()


def _norm(x: Tensor, gain: Tensor, eps: float) -> Tensor:
    return functional.rms_norm(x, gain.shape, gain.to(x.dtype), eps)


def _attend_causally(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)


def _block(
    x: Tensor,
    layer: list[Tensor],
    cos: Tensor,
    sin: Tensor,
    heads: int,
    groups: int,
    eps: float,
    attend: Callable[..., Tensor] = _attend_causally,
) -> Tensor:
    """x is [B, T, width]."""
    qkv, output, gate_up, down, attention_norm, mlp_norm = layer

    def rotated(each: Tensor) -> Tensor:
        low, high = each.chunk(2, -1)
        return torch.cat([low * cos - high * sin, high * cos + low * sin], -1).to(each.dtype)

    packed = functional.linear(_norm(x, attention_norm, eps), qkv).unflatten(-1, (heads + 2 * groups, -1))
    q, k, v = packed.transpose(1, 2).split([heads, groups, groups], 1)
    attended = attend(rotated(q), rotated(k), v)
    x = x + functional.linear(attended.transpose(1, 2).flatten(2), output)
    gate, up = functional.linear(_norm(x, mlp_norm, eps), gate_up).chunk(2, -1)
    return x + functional.linear(functional.silu(gate) * up, down)


def _cached_block(
    x: Tensor, layer: list[Tensor], cache: list[Tensor], positions: Tensor, angles: Tensor, heads: int, eps: float
) -> Tensor:
    """x is at `positions` [T]. The keys and values in `cache` are [B, G, capacity, d]."""
    (keys, values), (cos, sin) = cache, angles[positions].unbind(1)

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        keys[:, :, positions], values[:, :, positions] = k, v
        visible = torch.arange(keys.shape[2], device=x.device) <= positions[:, None]
        return functional.scaled_dot_product_attention(q, keys, values, visible, enable_gqa=True)

    return _block(x, layer, cos, sin, heads, keys.shape[1], eps, attend)


def _likeliest(x: Tensor, gain: Tensor, table: Tensor, eps: float) -> Tensor:
    return functional.linear(_norm(x[:, -1:], gain, eps), table).argmax(-1)


def _head_loss(x: Tensor, gain: Tensor, table: Tensor, targets: Tensor, eps: float) -> Tensor:
    return functional.cross_entropy(functional.linear(_norm(x, gain, eps), table).flatten(0, 1), targets.flatten())


class TorchTrainer:
    """Steps on one batch, `rows` [B, T + 1]. `first` is the first step's loss and gradient norm.

    Like ours, it keeps float32 weights for fused AdamW, and computes in the model's type, the residual stream included.
    With `compiled` the model goes through `torch.compile`, and the whole step, optimiser included, is one CUDA graph.
    """

    def __init__(self, model: lm.Model, rows: np.ndarray, *, compiled: bool) -> None:
        self._config, self._device = config, device = model.config, model.device
        self._dtype = getattr(torch, model.dtype.name)
        if device.is_gpu:
            torch.cuda.init()
            gc.collect()
            bytes_before = torch.cuda.memory_allocated(device.name)
        self._table, self._gain, self._layers = _weights(model, lambda each: each.float().requires_grad_())
        self._parameters = [self._table, self._gain, *(each for layer in self._layers for each in layer)]
        self._optimiser = torch.optim.AdamW(
            self._parameters, 1e-4, (0.9, 0.99), weight_decay=0.1, fused=True, capturable=compiled
        )
        self._ids, self._targets = (
            torch.tensor(each, dtype=torch.long, device=device.name) for each in (rows[:, :-1], rows[:, 1:])
        )
        self._cos, self._sin = _angles(model, self._ids.shape[1]).unbind(1)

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


class GraphedDecoder:
    """Decodes with a static cache and a compiled block. On a GPU the whole step is one CUDA graph.

    Only the steps are timed: the prompts are read once, when it is made, and the tokens stay on the device.
    """

    def __init__(self, model: lm.Model, prompts: np.ndarray, new_tokens: int) -> None:
        config, device = model.config, model.device.name
        self._config, self._new_tokens = config, new_tokens
        (sequences, self._length), capacity = prompts.shape, prompts.shape[1] + new_tokens
        self._table, self._gain, self._layers = _weights(model, lambda each: each)
        shape = sequences, config.num_key_value_heads, capacity, config.head_dim
        self._caches = [[self._table.new_zeros(shape) for _ in range(2)] for _ in self._layers]
        self._angles = _angles(model, capacity)

        ids, positions = torch.tensor(prompts, device=device), torch.arange(self._length, device=device)
        self.first_tokens = self._forward(ids, positions, _cached_block, _likeliest)
        self._tokens, self._position = self.first_tokens.clone(), positions[-1:] + 1
        self._compiled = [torch.compile(each, dynamic=False, options=_TUNING) for each in (_cached_block, _likeliest)]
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
