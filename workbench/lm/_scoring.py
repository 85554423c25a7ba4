"""The forward pass over whole sequences, for their logits or the log-probabilities of given tokens.

For a few thousand tokens, launching the forward pass takes several times longer than a GPU needs to run it. So
sequences are padded to one of a few lengths, and a shape that keeps coming is replayed as a graph. Attention is causal,
so padding at the end changes nothing before it.
"""

import functools
import math
import threading
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from cachetools import LRUCache

from workbench import tensor
from workbench._checks import describe
from workbench.lm._buffers import Activations
from workbench.lm._chat import is_conversation
from workbench.lm._graphs import GraphCache
from workbench.lm._ids import padded, require_positions, similar_lengths, token_ids
from workbench.lm._memory import Array, bytes_needed, require_room
from workbench.lm._transformer import ForwardPass, Transformer
from workbench.lm.config import Config
from workbench.lm.tokenizer import Tokenizer
from workbench_kernels.arithmetic import round_up

_LEAST_PADDING_STEP, _LENGTHS_PER_DOUBLING = 32, 4
# Graphs are kept up to this total. A pass that needs more keeps the GPU busy without one.
_MOST_KEPT_BYTES, _MOST_KEPT_SHAPES = 384 << 20, 16
# Recording costs as much as a few passes, so it waits until a shape has proved to be a usual one.
_RUNS_BEFORE_RECORDING = 2
BATCH_TOKENS = 2048  # whose logits take 1 GB with Llama 3's vocabulary


class Pair(NamedTuple):
    """Checked int32 ids on the host."""

    prompt: np.ndarray
    completion: np.ndarray


def checked_pairs(
    prompts: Iterable[Any], completions: Iterable[Any], tokenizer: Tokenizer, config: Config
) -> list[Pair]:
    for name, given in (("prompts", prompts), ("completions", completions)):
        if isinstance(given, str | Mapping) or not np.iterable(given) or is_conversation(given):
            raise TypeError(f"{name} must be a list with one item for each pair, got {describe(given)}")
    prompts, completions = list(prompts), list(completions)
    if len(prompts) != len(completions):
        raise ValueError(f"each prompt needs one completion, but there are {len(prompts)} and {len(completions)}")
    return [_pair(index, *each, tokenizer, config) for index, each in enumerate(zip(prompts, completions, strict=True))]


def _pair(index: int, prompt: Any, completion: Any, tokenizer: Tokenizer, config: Config) -> Pair:
    """The ids that `generate` would read, and those that it would have to write."""
    name = f"prompts[{index}]"
    if isinstance(completion, str) and (isinstance(prompt, str) or is_conversation(prompt)):
        prompt, completion = tokenizer._encode_pair(prompt, completion)
    ids = token_ids(name, tokenizer.encode_chat(prompt) if is_conversation(prompt) else prompt, tokenizer, config)
    if not len(ids):
        raise ValueError(f'{name} must hold at least one token, but is empty; "\\n" starts a text from nothing')
    if isinstance(completion, str):
        completion = tokenizer._encode_after(tokenizer.decode(ids), completion)
    pair = Pair(ids, token_ids(f"completions[{index}]", completion, tokenizer, config))
    require_positions(config, f"the length of {name} and its completion", len(ids) + len(pair.completion) - 1)
    return pair


class Scorer:
    """What `Model.logits`, `Model.log_probs` and `Model.evaluate` call."""

    def __init__(self, model: Transformer) -> None:
        self._model, self._uses_graphs = model, model.device.is_gpu
        self._graphs = GraphCache[ForwardPass](model, _MOST_KEPT_BYTES, lambda each: _kept_bytes(model, each.ids.size))
        self._unrecorded_runs: LRUCache[tuple[int, int], int] = LRUCache(_MOST_KEPT_SHAPES)
        self._lock = threading.Lock()  # a graph has one set of arrays

    def logits(self, ids: np.ndarray) -> Array:
        """Float32 [B, T, vocabulary] for checked int32 ids [B, T] on the host."""
        model = self._model
        require_room(model.device, 4 * ids.size * model.config.vocab_size, "use fewer tokens at once")
        with self._lock:
            return model.project(self._forward(ids)[:, : ids.shape[1]])

    def log_probs(self, pairs: Sequence[Pair]) -> list[np.ndarray]:
        results = [np.empty(0, np.float32) for _ in pairs]
        lengths = [len(prompt) + len(completion) - 1 if len(completion) else 0 for prompt, completion in pairs]
        for group in similar_lengths(lengths, BATCH_TOKENS):
            for number, result in zip(group, self._log_probs_of_batch([pairs[each] for each in group]), strict=True):
                results[number] = result
        return results

    def _log_probs_of_batch(self, pairs: Sequence[Pair]) -> list[np.ndarray]:
        """Only the completions' positions get logits, and only so many at a time."""
        model, targets = self._model, np.concatenate([each.completion for each in pairs])
        with self._lock:
            h = self._forward(padded([np.concatenate(each)[:-1] for each in pairs]))
            starts = [row * h.shape[1] + len(each.prompt) - 1 for row, each in enumerate(pairs)]
            rows = [start + np.arange(len(each.completion)) for start, each in zip(starts, pairs, strict=True)]
            chosen = tensor.array(np.concatenate(rows), device=model.device)
            h = tensor.embedding(h.reshape(-1, h.shape[2]), chosen, check=False)
        losses = np.empty(len(targets), np.float32)
        for start in range(0, len(targets), BATCH_TOKENS):
            part = slice(start, start + BATCH_TOKENS)
            wanted = tensor.array(targets[part], device=model.device)
            loss = tensor.cross_entropy(model.project(h[part]), wanted, reduction="none", check=False)
            losses[part] = tensor.to_numpy(loss)
        return np.split(-losses, np.cumsum([len(each.completion) for each in pairs])[:-1])

    def _forward(self, ids: np.ndarray) -> Array:
        """The last RMSNorm's output [B, T or more, width], which the next call may overwrite."""
        shape = len(ids), _padded_length(ids.shape[1])
        if not self._uses_graphs or _kept_bytes(self._model, math.prod(shape)) > _MOST_KEPT_BYTES:
            return ForwardPass(self._model, *ids.shape).run(ids)
        make = functools.partial(ForwardPass, self._model, *shape)
        if shape not in self._graphs and (runs := self._unrecorded_runs.pop(shape, 0)) < _RUNS_BEFORE_RECORDING:
            self._unrecorded_runs[shape] = runs + 1
            return make().run(ids)
        forward, graph = self._graphs.get(shape, make)
        return forward.run(ids, graph)


def _kept_bytes(model: Transformer, rows: int) -> int:
    """A small pass is rounded up, which bounds the number of graphs too."""
    needed = bytes_needed(functools.partial(Activations, model.config, rows, model.dtype, keep=False))
    return max(needed, _MOST_KEPT_BYTES // _MOST_KEPT_SHAPES)


def _padded_length(length: int) -> int:
    return round_up(length, max(_LEAST_PADDING_STEP, (1 << length.bit_length() - 1) // _LENGTHS_PER_DOUBLING))
