"""Putting prompts into the cache, many in one forward pass.

Prompts of similar length are padded on the right to one length. Attention is causal, so the padding changes nothing
before it, and decoding overwrites what it leaves in the cache.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from workbench import launch
from workbench._runtime import memory
from workbench.lm import transformer
from workbench.lm._generation.cache import Cache
from workbench.lm._memory import Array, allocator
from workbench.lm.transformer import Transformer

# A pass takes about this many hidden units of the MLP at most, which bounds its arrays to some hundreds of megabytes.
_MAX_HIDDEN_UNITS = 1 << 26
# A GPU does a small pass faster than the host can queue it, so the last few are kept as graphs, for rounded lengths.
_MAX_RECORDED_ROWS = 2048
_MAX_RECORDED_LENGTH = 256
_LEAST_RECORDED_LENGTH = 16
_KEPT_GRAPHS = 4


class _Pass:
    """The forward pass of `count` prompts of one length."""

    def __init__(self, model: Transformer, cache: Cache, count: int, length: int) -> None:
        self._model, self._cache, self._length = model, cache, length
        self._arrays = model.scratch(count * length)
        empty = allocator(model.device)
        self._ids, self._sequences = empty(count * length, np.int32), empty(count, np.int32)
        self._attention = transformer.CausalAttention(model.config, count, model.rotations(length))
        self._graph: launch.Graph | None = None

    def record(self) -> None:
        self._graph = launch.record(self._forward, device=self._model.device)

    def run(self, sequences: list[int], prompts: Sequence[np.ndarray]) -> None:
        padded = np.zeros((len(sequences), self._length), np.int32)
        for row, sequence in zip(padded, sequences, strict=True):
            row[: len(prompts[sequence])] = prompts[sequence]
        memory.copy_into(self._ids, padded.reshape(-1))
        memory.copy_into(self._sequences, sequences)
        if self._graph:
            self._graph.replay()
        else:
            self._forward()

    def _forward(self) -> None:
        self._model.forward(self._ids, self._arrays, self._attend)

    def _attend(self, layer: int, qkv: Array, attended: Array) -> None:
        self._attention(layer, qkv, attended)
        self._cache.store(self._sequences, layer, qkv)


class Prefill:
    def __init__(self, model: Transformer, cache: Cache) -> None:
        self._model, self._cache = model, cache
        self._recorded: dict[tuple[int, int], _Pass] = {}

    def __call__(self, prompts: Sequence[np.ndarray]) -> None:
        """Prompt i becomes the start of sequence i. It may be empty."""
        lengths = [len(prompt) for prompt in prompts]
        for group in similar_lengths(lengths, _MAX_HIDDEN_UNITS // self._model.config.intermediate_size):
            self._pass_for(len(group), lengths[group[0]]).run(group, prompts)

    def _pass_for(self, count: int, length: int) -> _Pass:
        rounded = max(_LEAST_RECORDED_LENGTH, 1 << (length - 1).bit_length())
        if not self._model.device.is_gpu or rounded > _MAX_RECORDED_LENGTH or count * rounded > _MAX_RECORDED_ROWS:
            return _Pass(self._model, self._cache, count, length)
        if (found := self._recorded.pop((count, rounded), None)) is None:
            found = _Pass(self._model, self._cache, count, rounded)
            found.record()
        self._recorded[count, rounded] = found
        if len(self._recorded) > _KEPT_GRAPHS:
            del self._recorded[next(iter(self._recorded))]
        return found


def similar_lengths(lengths: Sequence[int], max_rows: int) -> Iterator[list[int]]:
    """The numbers of the lengths above zero in groups, longest first. Padding at most doubles a group's rows."""
    group: list[int] = []
    real_rows = 0
    for number in sorted(np.flatnonzero(lengths).tolist(), key=lambda each: -lengths[each]):
        if group and (len(group) + 1) * lengths[group[0]] > min(max_rows, 2 * (real_rows + lengths[number])):
            yield group
            group, real_rows = [], 0
        group.append(number)
        real_rows += lengths[number]
    if group:
        yield group
