"""Putting prompts into the cache, many in one forward pass.

Prompts of similar length are padded on the right to one length. Attention is causal, so the padding changes nothing
before it, and decoding overwrites what it leaves in the cache.
"""

import functools
from collections.abc import Sequence

import numpy as np

from workbench._runtime import memory
from workbench.lm._generation.kv_cache import KVCache
from workbench.lm._graphs import GraphCache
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


class _PromptPass(ForwardPass):
    """Also stores the keys and values of row i as the start of the cache's sequence `sequences[i]`."""

    def __init__(self, model: Transformer, cache: KVCache, count: int, length: int) -> None:
        super().__init__(model, count, length)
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
        lengths = [len(prompt) for prompt in prompts]
        for group in similar_lengths(lengths, _MAX_HIDDEN_UNITS // self._model.config.intermediate_size):
            self._store(group, padded([prompts[sequence] for sequence in group]))

    def _store(self, sequences: list[int], ids: np.ndarray) -> None:
        count, length = ids.shape
        rounded = max(_LEAST_RECORDED_LENGTH, 1 << (length - 1).bit_length())
        if self._uses_graphs and rounded <= _MAX_RECORDED_LENGTH and count * rounded <= _MAX_RECORDED_ROWS:
            forward, graph = self._graphs.get((count, rounded), lambda: self._make_pass(count, rounded))
        else:
            forward, graph = self._make_pass(count, length), None
        memory.copy_into(forward.sequences, sequences)
        forward.run(ids, graph)
