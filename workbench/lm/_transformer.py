"""The architecture: the forward and backward passes, written out in tensor operations.

The tokens of all sequences are stacked as rows, so with B sequences of T tokens an activation is [B * T, width]. A
layer is

    x += output(attention(rope(qk_norm(qkv(rmsnorm(x))))))
    x += down(activation(gate(h)) * up(h)),  where h = rmsnorm(x)

and each addition is fused with the RMSNorm that follows it. `Backpropagation` and the fused decoding steps in
`_generation/steps.py` each repeat this architecture, and the tests hold them to `Transformer.forward`.
"""

import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from workbench import launch, tensor
from workbench._runtime import memory
from workbench._runtime.recording import run_on_host
from workbench.device import Device
from workbench.lm._buffers import Activations, TrainingBuffers, by_head, split_heads
from workbench.lm._memory import Array, allocate, allocator, require_room, reusing
from workbench.lm._weights import Weights
from workbench.lm.config import rope_frequencies
from workbench.tensor import Elementwise, add_rmsnorm, gemm, gemm_swiglu

# Given a layer's number and its packed projections, applies any QK-norm and RoPE, and writes attention's output.
Attend = Callable[[int, Array, Array], None]
_LEAST_TABLE_POSITIONS = 256


class Dropout(NamedTuple):
    """Applied to the embeddings (site 0) and to what each block adds (sites 1 to 2 * layers)."""

    rate: float = 0.0
    seeds: Sequence[int] = ()
    counter: int | Array = 0

    def __call__(self, site: int, x: Array, out: Array) -> Array:
        """The same map serves forwards and backwards."""
        return tensor.dropout(x, self.rate, self.seeds[site], self.counter, out=out) if self.rate else x


NO_DROPOUT = Dropout()


class Transformer:
    """Weights on a device, and the forward pass. `activation` is that of the MLP, or None for SiLU."""

    def __init__(self, weights: Weights, device: Device, activation: Elementwise | None = None) -> None:
        self.weights, self.device, self.activation = weights, device, activation
        self.config, self.dtype = weights.config, weights.flat.dtype
        self._rotations: Array = ()

    def forward(self, ids: Array, arrays: Activations, attend: Attend, dropout: Dropout = NO_DROPOUT) -> Array:
        """The output of the last RMSNorm, [rows, width], for ids [rows] that are known to be in the vocabulary."""
        weights, eps, branch = self.weights, self.config.rms_norm_eps, arrays.branch
        activation = self.activation or tensor.silu
        x, h = arrays.layers[0].before_attention
        widen = weights.embedding.dtype != self.dtype  # see `widened`
        linear = functools.partial(gemm, widen=widen)
        embedded = tensor.embedding(weights.embedding, ids, out=None if widen else x, check=False)
        if widen:
            run_on_host(functools.partial(np.copyto, x, embedded))
        dropout(0, x, x)
        tensor.rmsnorm(x, weights.layers[0].attention_norm, eps, out=h)
        next_gains = [*(layer.attention_norm for layer in weights.layers[1:]), weights.final_norm]
        next_inputs = [*(saved.before_attention for saved in arrays.layers[1:]), arrays.final]
        for index, (layer, saved) in enumerate(zip(weights.layers, arrays.layers, strict=True)):
            linear(h, layer.qkv, bias=layer.qkv_bias, out=saved.qkv)
            attend(index, saved.qkv, saved.attended)
            dropout(2 * index + 1, linear(saved.attended, layer.output, bias=layer.output_bias, out=branch), branch)
            x, h = add_rmsnorm(x, branch, layer.mlp_norm, eps, out=saved.before_mlp)

            out = saved.gate_up, saved.hidden
            gemm_swiglu(h, layer.gate_up, bias=layer.gate_up_bias, activation=activation, widen=widen, out=out)
            dropout(2 * index + 2, linear(saved.hidden, layer.down, bias=layer.down_bias, out=branch), branch)
            x, h = add_rmsnorm(x, branch, next_gains[index], eps, out=next_inputs[index])
        return h

    def project(self, h: Array, out: Array = None) -> Array:
        """The logits [rows, vocabulary] for the output of `forward`, in float32 unless `out` has the model's type."""
        return gemm(h, self.weights.head, dtype="float32" if out is None else None, widen=True, out=out)

    def scratch(self, rows: int) -> Activations:
        """The arrays of a forward pass that no backward pass follows."""
        build = functools.partial(Activations, self.config, rows, self.dtype, keep=False)
        return allocate(self.device, build, "use fewer tokens at once")

    def rotations(self, positions: int) -> Array:
        """RoPE's cosines and sines for at least this many positions, as float32 [positions, 2, head_dim / 2]."""
        if len(table := self._rotations) < positions:
            count = max(_LEAST_TABLE_POSITIONS, 1 << (positions - 1).bit_length())
            require_room(self.device, 4 * count * self.config.head_dim, "use fewer positions")
            angles = np.outer(np.arange(count), rope_frequencies(self.config))
            table = tensor.array(np.stack([np.cos(angles), np.sin(angles)], axis=1), "float32", self.device)
            self._rotations = table
        return table

    def widened(self) -> "Transformer":
        """The same model with float32 activations, which is what the CPU computes in. It shares these matrices."""
        wide = copy.copy(self)
        wide.weights, wide.dtype = self.weights.with_float32_vectors(), np.dtype(np.float32)
        return wide


class CausalAttention:
    """Attention within whole sequences. Queries and keys are rotated in place, unless `buffers` has room for them."""

    def __init__(self, model: Transformer, sequences: int, length: int, buffers: TrainingBuffers | None = None) -> None:
        self._config, self._layers = model.config, model.weights.layers
        self._sequences, self._buffers, self.table = sequences, buffers, model.rotations(length)

    def __call__(self, layer: int, qkv: Array, attended: Array) -> None:
        config, sequences, (q, k, v) = self._config, self._sequences, self._inputs(layer, qkv)
        if config.qk_norm:
            (raw_q, raw_k, _), weights = split_heads(config, qkv, sequences), self._layers[layer]
            tensor.rmsnorm_rope(raw_q, weights.query_norm, self.table, config.rms_norm_eps, out=q)
            tensor.rmsnorm_rope(raw_k, weights.key_norm, self.table, config.rms_norm_eps, out=k)
        else:
            both = by_head(config, qkv, sequences)[:, : config.num_attention_heads + config.num_key_value_heads]
            tensor.rope(both, self.table, out=both)
        out, saved = by_head(config, attended, sequences), self._buffers.log_sum_exps[layer] if self._buffers else None
        tensor.attention(q, k, v, window=config.window(layer), out=out, log_sum_exp=saved)

    def backward(self, layer: int, buffers: TrainingBuffers) -> None:
        """From `d_attended` to `d_qkv`, and through RoPE too unless that goes with a QK-norm."""
        config, sequences, saved = self._config, self._sequences, buffers.activations.layers[layer]
        tensor.attention_backward(
            by_head(config, buffers.d_attended, sequences),
            *self._inputs(layer, saved.qkv),
            by_head(config, saved.attended, sequences),
            buffers.log_sum_exps[layer],
            window=config.window(layer),
            out=split_heads(config, buffers.d_qkv, sequences),
            workspace=buffers.attention_workspace,
            rope_table=None if config.qk_norm else self.table,
        )

    def _inputs(self, layer: int, qkv: Array) -> tuple[Array, Array, Array]:
        q, k, v = split_heads(self._config, qkv, self._sequences)
        if self._buffers and (rotated := self._buffers.activations.layers[layer].rotated) is not None:
            q, k, _ = split_heads(self._config, rotated, self._sequences)
        return q, k, v


class ForwardPass:
    """The forward pass for ids of one shape, with its arrays. Calling it does the work that a graph can record."""

    def __init__(self, model: Transformer, sequences: int, length: int) -> None:
        self._model, self._arrays = model, model.scratch(sequences * length)
        self._attention = CausalAttention(model, sequences, length)
        self.ids = allocator(model.device)((sequences, length), np.int32)

    def __call__(self) -> None:
        self._model.forward(self.ids.reshape(-1), self._arrays, self.attend)

    def attend(self, layer: int, qkv: Array, attended: Array) -> None:
        self._attention(layer, qkv, attended)

    def run(self, ids: np.ndarray, graph: launch.Graph | None = None) -> Array:
        """The last RMSNorm's output [B, T, width], by this pass's graph if given. Shorter ids are padded at the end."""
        memory.copy_into(self.ids, np.pad(ids, ((0, 0), (0, self.ids.shape[1] - ids.shape[1])), "edge"))
        (self if graph is None else graph.replay)()
        return self._arrays.final.h.reshape(*self.ids.shape, -1)


class Backpropagation:
    """The two passes for batches of one shape. `gradients` receives each weight's gradient, in float32."""

    def __init__(self, model: Transformer, buffers: TrainingBuffers, gradients: Weights) -> None:
        self._model, self._buffers, self._gradients = model, buffers, gradients
        self._attention = CausalAttention(model, buffers.sequences, buffers.length, buffers)

    def forward(self, ids: Array, dropout: Dropout = NO_DROPOUT) -> Array:
        """The logits, in the model's type."""
        h = self._model.forward(ids, self._buffers.activations, self._attention, dropout)
        return self._model.project(h, out=self._buffers.logits)

    def backward(self, ids: Array, d_logits: Array, dropout: Dropout = NO_DROPOUT, accumulate: bool = False) -> None:
        """With `accumulate`, the gradients are added to what `gradients` holds."""
        model, gradients, buffers, arrays = self._model, self._gradients, self._buffers, self._buffers.activations
        weights, config, eps = model.weights, model.config, model.config.rms_norm_eps
        d_x, d_h = buffers.d_x, arrays.branch
        attention_scratch: dict[tuple[int, int], Any] = {}

        def through_linear(dy: Array, x: Array, matrix: Array, d_input: Array, d_matrix: Array, d_bias: Array) -> None:
            tensor.gemm_backward(dy, x, matrix, d_bias=d_bias, accumulate=accumulate, out=(d_input, d_matrix))

        def through_norm(
            dy: Array,
            x: Array,
            gain: Array,
            d_input: Array,
            d_gain: Array,
            backward: Any = tensor.rmsnorm_backward,
            **more: Array,
        ) -> None:
            _, own = backward(dy, x, gain, eps=eps, out=(d_input, None if accumulate else d_gain), **more)
            if accumulate:
                tensor.add(d_gain, own, out=d_gain)

        through_linear(d_logits, arrays.final.h, weights.head, d_h, gradients.head, None)
        through_norm(d_h, arrays.final.x, weights.final_norm, d_x, gradients.final_norm)
        for index in reversed(range(config.num_hidden_layers)):
            layer, d_layer, saved = weights.layers[index], gradients.layers[index], arrays.layers[index]

            d_gate_up, _ = tensor.swiglu_gemm_backward(
                dropout(2 * index + 2, d_x, arrays.branch),
                saved.gate_up,
                saved.hidden,
                layer.down,
                d_bias=d_layer.down_bias,
                accumulate=accumulate,
                activation=model.activation or tensor.silu,
                out=(saved.gate_up, d_layer.down),
                workspace=buffers.d_hidden,
            )
            through_linear(d_gate_up, saved.before_mlp.h, layer.gate_up, d_h, d_layer.gate_up, d_layer.gate_up_bias)
            through_norm(d_h, saved.before_mlp.x, layer.mlp_norm, d_x, d_layer.mlp_norm, residual=d_x)

            d_branch, d_attended = dropout(2 * index + 1, d_x, arrays.branch), buffers.d_attended
            through_linear(d_branch, saved.attended, layer.output, d_attended, d_layer.output, d_layer.output_bias)
            with reusing(model.device, attention_scratch):
                self._attention.backward(index, buffers)
            if config.qk_norm:
                (dq, dk, _), (q, k, _) = (
                    split_heads(config, each, buffers.sequences) for each in (buffers.d_qkv, saved.qkv)
                )
                backward, table = tensor.rmsnorm_rope_backward, self._attention.table
                through_norm(dq, q, layer.query_norm, dq, d_layer.query_norm, backward, table=table)
                through_norm(dk, k, layer.key_norm, dk, d_layer.key_norm, backward, table=table)
            through_linear(buffers.d_qkv, saved.before_attention.h, layer.qkv, d_h, d_layer.qkv, d_layer.qkv_bias)
            through_norm(d_h, saved.before_attention.x, layer.attention_norm, d_x, d_layer.attention_norm, residual=d_x)
        tensor.embedding_backward(
            dropout(0, d_x, d_x),
            ids,
            config.vocab_size,
            out=gradients.embedding,
            accumulate=accumulate or config.tie_word_embeddings,
            check=False,
        )
