"""Putting prompts into the cache, many in one forward pass.

Prompts of similar length are padded on the right to one length. Attention is causal, so the padding changes nothing
before it, and decoding overwrites what it leaves in the cache.
"""

import functools
from collections.abc import Iterator, Sequence

import numpy as np

from workbench._runtime import memory
from workbench.lm._generation.kv_cache import KVCache
from workbench.lm._graphs import Action, GraphCache
from workbench.lm._ids import padded, similar_lengths
from workbench.lm._memory import Array, allocator
from workbench.lm._transformer import ForwardPass, Transformer

# A pass takes about this many hidden units of the MLP at most, which bounds its arrays to some hundreds of megabytes.
_MAX_HIDDEN_UNITS = 1 << 26
# A GPU does a small pass faster than the host can queue it, so the last few are kept as graphs, for rounded lengths.
_MAX_RECORDED_ROWS = 2048
_MAX_RECORDED_LENGTH = 256
_LEAST_RECORDED_LENGTH = 16
_KEPT_GRAPHS = 4
# For fewer queries attention has another kernel, which would take seconds to compile and save microseconds.
_LEAST_GPU_LENGTH = 17


class _PromptPass(ForwardPass):
    """Also stores the keys and values of row i as the start of the cache's sequence `sequences[i]`."""

    def __init__(self, model: Transformer, cache: KVCache, count: int, length: int) -> None:
        super().__init__(model, count, max(length, _LEAST_GPU_LENGTH) if model.device.is_gpu else length)
        self._cache, self.sequences = cache, allocator(model.device)(count, np.int32)

    def attend(self, layer: int, qkv: Array, attended: Array) -> None:
        super().attend(layer, qkv, attended)
        self._cache.store(self.sequences, layer, qkv)


class Prefill:
    def __init__(self, model: Transformer, cache: KVCache) -> None:
        self._model, self._uses_graphs = model, model.device.is_gpu
        self._make_pass = functools.partial(_PromptPass, model, cache)
        self._graphs = GraphCache[_PromptPass](model, _KEPT_GRAPHS)

    def __call__(self, prompts: Sequence[np.ndarray]) -> None:
        """Prompt i becomes the start of sequence i. It may be empty."""
        for group, ids in self._groups(prompts):
            if shape := self._recorded_shape(*ids.shape):
                forward, graph = self._graphs.get(shape, functools.partial(self._make_pass, *shape))
            else:
                forward, graph = self._make_pass(*ids.shape), None
            memory.copy_into(forward.sequences, group)
            forward.run(ids, graph)
            del forward  # before the next one's arrays are made

    def first_pass(self, prompts: Sequence[np.ndarray]) -> Action:
        """Something to record that launches the kernels which the longest prompts need."""
        for _, ids in self._groups(prompts):
            return self._make_pass(*(self._recorded_shape(*ids.shape) or ids.shape))
        return lambda: None

    def _groups(self, prompts: Sequence[np.ndarray]) -> Iterator[tuple[list[int], np.ndarray]]:
        lengths = [len(prompt) for prompt in prompts]
        for group in similar_lengths(lengths, _MAX_HIDDEN_UNITS // self._model.config.intermediate_size):
            yield group, padded([prompts[sequence] for sequence in group])

    def _recorded_shape(self, count: int, length: int) -> tuple[int, int] | None:
        rounded = max(_LEAST_RECORDED_LENGTH, 1 << (length - 1).bit_length())
        is_small = rounded <= _MAX_RECORDED_LENGTH and count * rounded <= _MAX_RECORDED_ROWS
        return (count, rounded) if self._uses_graphs and is_small else None
