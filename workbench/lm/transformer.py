"""The forward and backward passes, written out in tensor operations over preallocated arrays.

Tokens of all sequences are stacked as rows: with B sequences of T tokens, an activation is [B * T, width]. A layer is

    x += output(attention(rope(qkv(rmsnorm(x)))))
    x += down(swiglu(gate_up(rmsnorm(x))))

and each addition is fused with the RMSNorm that follows it.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from workbench import tensor
from workbench._runtime import memory
from workbench.device import Device
from workbench.lm._weights import Weights
from workbench.lm.config import Config
from workbench.tensor import add_rmsnorm, packed_swiglu, packed_swiglu_backward

Allocate = Callable[..., Any]
# Given a layer's number and its packed projections, writes attention's output.
Attend = Callable[[int, Any, Any], None]


def allocate(device: Device, build: Callable[[Allocate], Any], advice: str) -> Any:
    """What `build(empty)` makes of `empty(shape, dtype)`, after a dry run has shown that it can fit."""
    sizes = []
    build(lambda shape, dtype: sizes.append(math.prod(shape) * np.dtype(dtype).itemsize))
    require_room(device, sum(sizes), advice)
    return build(functools.partial(memory.empty, device=device.index) if device.is_gpu else np.empty)


def require_room(device: Device, nbytes: int, advice: str) -> None:
    if 0 < device.memory_bytes < nbytes:
        raise MemoryError(
            f"this needs {nbytes / 2**30:,.1f} GiB, and {device} has {device.memory_bytes / 2**30:,.1f}; {advice}"
        )


class Normed(NamedTuple):
    """The residual stream on its way into a block, and its RMSNorm."""

    x: Any
    h: Any


class Saved(NamedTuple):
    """What one layer's forward pass leaves for its backward pass."""

    before_attention: Normed
    qkv: Any
    attended: Any
    before_mlp: Normed
    gate_up: Any
    hidden: Any


class Activations:
    """The arrays of a forward pass. Unless they are to be kept for a backward pass, all layers use the same ones."""

    def __init__(self, config: Config, rows: int, dtype: np.dtype, empty: Allocate, *, keep: bool) -> None:
        def columns(count: int) -> Any:
            return empty((rows, count), dtype)

        def normed() -> Normed:
            return Normed(columns(config.hidden_size), columns(config.hidden_size))

        def layer() -> Saved:
            heads, inner = config.num_attention_heads, config.intermediate_size
            qkv = columns((heads + 2 * config.num_key_value_heads) * config.head_dim)
            return Saved(normed(), qkv, columns(heads * config.head_dim), normed(), columns(2 * inner), columns(inner))

        count = config.num_hidden_layers
        self.layers = [layer() for _ in range(count)] if keep else [layer()] * count
        self.final = normed() if keep else self.layers[0].before_attention
        self.branch = columns(config.hidden_size)  # what a block adds to the residual stream


def scratch(weights: Weights, rows: int, device: Device) -> Activations:
    """The arrays of a forward pass that no backward pass follows."""
    build = functools.partial(Activations, weights.config, rows, weights.flat.dtype, keep=False)
    return allocate(device, build, "use fewer tokens at once")  # type: ignore[no-any-return]


class Dropout(NamedTuple):
    """Applied to the embeddings (site 0) and to what each block adds (sites 1 to 2 * layers)."""

    rate: float = 0.0
    seeds: Sequence[int] = ()
    counter: Any = 0

    def __call__(self, site: int, x: Any, out: Any) -> Any:
        """The same map serves forwards and backwards."""
        return tensor.dropout(x, self.rate, self.seeds[site], self.counter, out=out) if self.rate else x


NO_DROPOUT = Dropout()


def rotations(config: Config, positions: int, device: Device) -> Any:
    return _rotations(max(256, 1 << (positions - 1).bit_length()), config.head_dim, config.rope_theta, device)


@functools.lru_cache(maxsize=8)
def _rotations(positions: int, head_width: int, theta: float, device: Device) -> Any:
    return tensor.rope_table(positions, head_width, theta, device)


def by_head(config: Config, x: Any, sequences: int) -> Any:
    """[B * T, heads * d] as a [B, heads, T, d] view."""
    return x.reshape(sequences, x.shape[0] // sequences, -1, config.head_dim).transpose(0, 2, 1, 3)


def split_heads(config: Config, qkv: Any, sequences: int) -> tuple[Any, Any, Any]:
    heads, groups = config.num_attention_heads, config.num_key_value_heads
    packed = by_head(config, qkv, sequences)
    return packed[:, :heads], packed[:, heads : heads + groups], packed[:, heads + groups :]


def rotate(config: Config, qkv: Any, sequences: int, table: Any, start: int = 0) -> tuple[Any, Any, Any]:
    """The queries, keys and values, after RoPE has turned the first two in place."""
    turned = by_head(config, qkv, sequences)[:, : config.num_attention_heads + config.num_key_value_heads]
    tensor.rope(turned, table, start=start, out=turned)
    return split_heads(config, qkv, sequences)


class CausalAttention:
    """Attention within whole sequences. `statistics` holds an f32 [B, H, T] array a layer, for the backward pass."""

    def __init__(self, config: Config, sequences: int, table: Any, statistics: Sequence[Any] | None = None) -> None:
        self._config, self._sequences, self._table, self._statistics = config, sequences, table, statistics

    def __call__(self, layer: int, qkv: Any, attended: Any) -> None:
        tensor.attention(
            *rotate(self._config, qkv, self._sequences, self._table),
            out=by_head(self._config, attended, self._sequences),
            log_sum_exp=self._statistics and self._statistics[layer],
        )

    def backward(self, layer: int, saved: Saved, d_attended: Any, d_qkv: Any, workspace: Any) -> None:
        assert self._statistics
        config, sequences = self._config, self._sequences
        tensor.attention_backward(
            by_head(config, d_attended, sequences),
            *split_heads(config, saved.qkv, sequences),
            by_head(config, saved.attended, sequences),
            self._statistics[layer],
            out=split_heads(config, d_qkv, sequences),
            workspace=workspace,
            rope_table=self._table,
        )


def forward(weights: Weights, ids: Any, arrays: Activations, attend: Attend, dropout: Dropout = NO_DROPOUT) -> Any:
    """The output of the last RMSNorm, for flat ids that are known to be in the vocabulary."""
    eps, branch = weights.config.rms_norm_eps, arrays.branch
    x, h = arrays.layers[0].before_attention
    dropout(0, tensor.embedding(weights.embedding, ids, out=x, check=False), x)
    tensor.rmsnorm(x, weights.layers[0].attention_norm, eps, out=h)
    next_gains = [*(layer.attention_norm for layer in weights.layers[1:]), weights.final_norm]
    next_inputs = [*(saved.before_attention for saved in arrays.layers[1:]), arrays.final]
    for index, (layer, saved) in enumerate(zip(weights.layers, arrays.layers, strict=True)):
        attend(index, tensor.gemm(h, layer.qkv, out=saved.qkv), saved.attended)
        dropout(2 * index + 1, tensor.gemm(saved.attended, layer.output, out=branch), branch)
        x, h = add_rmsnorm(x, branch, layer.mlp_norm, eps, out=saved.before_mlp)

        packed_swiglu(tensor.gemm(h, layer.gate_up, out=saved.gate_up), out=saved.hidden)
        dropout(2 * index + 2, tensor.gemm(saved.hidden, layer.down, out=branch), branch)
        x, h = add_rmsnorm(x, branch, next_gains[index], eps, out=next_inputs[index])
    return h


class Backpropagation:
    """The loss of a batch of fixed shape, and its gradient with respect to every weight."""

    def __init__(self, weights: Weights, sequences: int, length: int, device: Device) -> None:
        config, dtype, rows = weights.config, weights.flat.dtype, sequences * length
        heads, per_head = config.num_attention_heads, (sequences, config.num_attention_heads, length)

        def build(empty: Allocate) -> list[Any]:
            self._arrays = Activations(config, rows, dtype, empty, keep=True)
            self._logits = empty((rows, config.vocab_size), dtype)
            self._d_x = empty((rows, config.hidden_size), dtype)
            self._d_qkv = empty((rows, (heads + 2 * config.num_key_value_heads) * config.head_dim), dtype)
            self._d_attended = empty((rows, heads * config.head_dim), dtype)
            self._d_hidden = empty((rows, config.intermediate_size), dtype)
            self._workspace = empty(per_head, np.float32)
            return [empty(per_head, np.float32) for _ in weights.layers]

        statistics = allocate(device, build, "use a smaller batch or context")
        self._weights = weights
        self._attention = CausalAttention(config, sequences, rotations(config, length, device), statistics)
        self.gradients = Weights(config, tensor.zeros(weights.flat.size, "float32", device))
        # A mean's gradient is too small for float16, so it is scaled up to a sixteenth of the sum's.
        self.gradient_scale = rows / 16 if dtype == np.float16 else 1.0

    def total_loss(self, ids: Any, targets: Any, out: Any) -> None:
        """The sum over the targets that are not -100, with no dropout and no gradient."""
        tensor.cross_entropy(self._forward(ids, NO_DROPOUT), targets, reduction="sum", out=out, check=False)

    def __call__(self, ids: Any, targets: Any, out: Any, dropout: Dropout = NO_DROPOUT) -> None:
        """Write the mean loss to `out`, and `gradient_scale` times its gradient to `gradients`."""
        logits = self._forward(ids, dropout)
        tensor.fused_cross_entropy(logits, targets, grad_scale=self.gradient_scale, out=out, check=False)
        self._backward(ids, logits, dropout)

    def _forward(self, ids: Any, dropout: Dropout) -> Any:
        h = forward(self._weights, ids, self._arrays, self._attention, dropout)
        return tensor.gemm(h, self._weights.head, out=self._logits)

    def _backward(self, ids: Any, d_logits: Any, dropout: Dropout) -> None:
        weights, gradients, arrays, config = self._weights, self.gradients, self._arrays, self._weights.config
        eps, d_x, d_h = config.rms_norm_eps, self._d_x, arrays.branch

        def through_projection_and_norm(dy: Any, saved: Normed, matrix: Any, gain: Any, *out: Any) -> None:
            d_matrix, d_gain = out
            tensor.gemm_backward(dy, saved.h, matrix, out=(d_h, d_matrix))
            residual = None if saved is arrays.final else d_x
            tensor.rmsnorm_backward(d_h, saved.x, gain, eps, residual=residual, out=(d_x, d_gain))

        through_projection_and_norm(
            d_logits, arrays.final, weights.head, weights.final_norm, gradients.head, gradients.final_norm
        )
        for index in reversed(range(config.num_hidden_layers)):
            layer, d_layer, saved = weights.layers[index], gradients.layers[index], arrays.layers[index]

            d_branch = dropout(2 * index + 2, d_x, arrays.branch)
            tensor.gemm_backward(d_branch, saved.hidden, layer.down, out=(self._d_hidden, d_layer.down))
            d_gate_up = packed_swiglu_backward(self._d_hidden, saved.gate_up, out=saved.gate_up)
            through_projection_and_norm(
                d_gate_up, saved.before_mlp, layer.gate_up, layer.mlp_norm, d_layer.gate_up, d_layer.mlp_norm
            )

            d_branch = dropout(2 * index + 1, d_x, arrays.branch)
            tensor.gemm_backward(d_branch, saved.attended, layer.output, out=(self._d_attended, d_layer.output))
            self._attention.backward(index, saved, self._d_attended, self._d_qkv, self._workspace)
            through_projection_and_norm(
                self._d_qkv,
                saved.before_attention,
                layer.qkv,
                layer.attention_norm,
                d_layer.qkv,
                d_layer.attention_norm,
            )
        tensor.embedding_backward(
            dropout(0, d_x, d_x),
            ids,
            config.vocab_size,
            out=gradients.embedding,
            accumulate=config.tie_word_embeddings,
            check=False,
        )
