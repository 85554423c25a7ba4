"""Three ways to take a decoding step. Each declares what it supports, and `choose` takes the quickest that does.

A step reads each sequence's current token and position, adds that position to the cache, and writes the logits.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from workbench import tensor
from workbench.launch import Kernel, kernel
from workbench.lm._generation.kv_cache import KVCache
from workbench.lm._generation.persistent import FORMULA_LINTS, KEPT_ACTIVATIONS, PersistentStep
from workbench.lm._memory import Array, allocator
from workbench.lm._transformer import Transformer
from workbench_kernels.arithmetic import ceil_div
from workbench_kernels.collectives import WARP
from workbench_kernels.lm import projections, tokens

_PROJECTION_THREADS = WARP * projections.WARPS
_projection = functools.partial(kernel, max_threads=_PROJECTION_THREADS, early_start=True, boundscheck=False)
_project = _projection(projections.project)
_add_projection = _projection(projections.add_projection)
_embed = kernel(tokens.embed, boundscheck=False)


@functools.lru_cache(KEPT_ACTIVATIONS)
def _project_gated(activation: Callable[[float], float]) -> Kernel:
    return _projection(projections.gated_kernel(activation), lints=FORMULA_LINTS)


class ForwardStep:
    """The model's own forward pass with one row for each sequence, so that a batch reads the weights once."""

    def __init__(self, model: Transformer, cache: KVCache) -> None:
        self._model, self._cache, self._arrays = model, cache, model.scratch(cache.sequences)

    @classmethod
    def supports(cls, model: Transformer, sequences: int) -> bool:
        return True

    def __call__(self, tokens: Array, positions: Array, logits: Array) -> None:
        attend = functools.partial(self._cache.attend, positions)
        self._model.project(self._model.forward(tokens, self._arrays, attend), out=logits)


class MatrixVectorStep:
    """Five fused kernels for each layer, on any GPU and in any float type. Every sequence reads the weights anew."""

    # A second read of a large layer costs more than the forward pass's extra kernels.
    _MAX_REREAD_BYTES = 48 << 20

    def __init__(self, model: Transformer, cache: KVCache) -> None:
        self._model, self._cache = model, cache
        layer, empty = model.weights.layers[0], allocator(model.device)
        self._x, self._qkv, self._attended, self._hidden = (
            empty((cache.sequences, width), np.float32)
            for width in (len(layer.output), len(layer.qkv), layer.output.shape[1], layer.down.shape[1])
        )

    @classmethod
    def supports(cls, model: Transformer, sequences: int) -> bool:
        layer = model.weights.layers[0]
        matrices = layer.qkv, layer.output, layer.gate_up, layer.down
        return (
            model.device.is_gpu
            and not any(matrix.shape[1] % projections.VECTOR for matrix in matrices)
            and (sequences - 1) * sum(matrix.nbytes for matrix in matrices) <= cls._MAX_REREAD_BYTES
        )

    def __call__(self, tokens: Array, positions: Array, logits: Array) -> None:
        weights, eps = self._model.weights, self._model.config.rms_norm_eps
        x, qkv, attended, hidden = self._x, self._qkv, self._attended, self._hidden
        project_gated = _project_gated((self._model.activation or tensor.silu).on_gpu)

        def shape(matrix: Array) -> dict[str, Any]:
            return {"grid": (len(x), ceil_div(len(matrix), 2 * projections.WARPS)), "block": _PROJECTION_THREADS}

        def project(gain: Array, matrix: Array, bias: Array, out: Array, chosen: Kernel = _project) -> None:
            chosen.launch_async(x, gain, eps, matrix, bias, out, x.shape[1], **shape(matrix))

        def add(h: Array, matrix: Array, bias: Array) -> None:
            _add_projection.launch_async(h, matrix, bias, x, h.shape[1], **shape(matrix))

        _embed.launch_async(weights.embedding, tokens, x, grid=len(x), block=1024)
        for index, layer in enumerate(weights.layers):
            project(layer.attention_norm, layer.qkv, layer.qkv_bias, qkv)
            self._cache.attend(positions, index, qkv, attended)
            add(attended, layer.output, layer.output_bias)
            project(layer.mlp_norm, layer.gate_up, layer.gate_up_bias, hidden, project_gated)
            add(hidden, layer.down, layer.down_bias)
        project(weights.final_norm, weights.head, None, logits)


Step = PersistentStep | MatrixVectorStep | ForwardStep
STEPS: tuple[type[Step], ...] = PersistentStep, MatrixVectorStep, ForwardStep


def choose(model: Transformer, sequences: int) -> type[Step]:
    return next(step for step in STEPS if step.supports(model, sequences))
