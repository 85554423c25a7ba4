"""Drawing tokens one after another, with a key/value cache."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from workbench import launch, tensor
from workbench._runtime import memory, streams
from workbench._runtime.recording import run_on_host
from workbench.launch import kernel
from workbench.lm import transformer
from workbench.lm._memory import Allocate, allocate
from workbench.lm.config import Config
from workbench.lm.transformer import Transformer
from workbench.tensor import copy
from workbench.tensor.ops.rope import threaded
from workbench_kernels.lm import cache_attention, cache_attention_cpu, projections, tokens

_PROJECTION_THREADS = 32 * projections.WARPS
_projection = kernel(max_threads=_PROJECTION_THREADS, early_start=True, fastmath=True)
project_qkv = _projection(projections.project_qkv)
add_projection = _projection(projections.add_projection)
project_swiglu = _projection(projections.project_swiglu)
project_logits = _projection(projections.project_logits)
attend_to_cache = kernel(cache_attention.attend_to_cache, max_threads=cache_attention.THREADS, early_start=True)
embed_next = kernel(tokens.embed_next)
append_drawn = kernel(tokens.append_drawn)

# A prompt up to this long goes through the graph token by token, which is quicker than launching a forward pass.
_LONGEST_STEPPED_PROMPT = 48
# The host queues this many steps before it reads their tokens, so at most this many are wasted after the end of a text.
_STEPS_AHEAD = 16


class Request(NamedTuple):
    prompts: Sequence[np.ndarray]
    new_tokens: int
    seeds: np.ndarray
    sampling: tuple[float, int | None, float | None]  # temperature, top_k and top_p

    @property
    def positions(self) -> int:
        return max(map(len, self.prompts)) + self.new_tokens


class Cache:
    """Each layer's keys and values, as [B, G, capacity, d]."""

    def __init__(self, model: Transformer, sequences: int, capacity: int) -> None:
        self._model, weights, device = model, model.weights, model.device
        config = weights.config
        shape = 2, config.num_hidden_layers, sequences, config.num_key_value_heads, capacity, config.head_dim
        advice = "use fewer prompts or a smaller max_new_tokens"
        self.keys, self.values = allocate(device, lambda empty: empty(shape, weights.flat.dtype), advice)
        self.rotations = model.rotations(capacity)
        self._weights, self._device = weights, device

    def attend(self, sequence: int, start: int, layer: int, qkv: Any, attended: Any) -> None:
        """Add one sequence's positions from `start` on to the cache, and attend to all that it then holds."""
        config, end = self._weights.config, start + len(qkv)
        queries, new_keys, new_values = transformer.rotate(config, qkv, 1, self.rotations, start)
        keys, values = (each[layer, sequence : sequence + 1, :, :end] for each in (self.keys, self.values))
        copy(new_keys, keys[:, :, start:])
        copy(new_values, values[:, :, start:])
        tensor.attention(queries, keys, values, out=transformer.by_head(config, attended, 1))

    def attend_once_each(self, positions: np.ndarray, layer: int, qkv: Any, attended: Any) -> None:
        """Likewise for one position of every sequence. On the CPU, a replay reads `positions` anew."""
        if self._device.is_gpu:
            for row, position in enumerate(positions.tolist()):
                self.attend(row, position, layer, qkv[row : row + 1], attended[row : row + 1])
            return
        keys, values = self.keys[layer], self.values[layer]
        sequences, groups, capacity, width = keys.shape
        loop = threaded(cache_attention_cpu.extend_and_attend, sequences * groups, capacity * width)
        qkv, attended = (each.reshape(sequences, -1, width) for each in (qkv, attended))
        run_on_host(lambda: loop(qkv, self.rotations, positions, keys, values, attended))

    def fill(self, sequence: int, ids: np.ndarray) -> None:
        if len(ids):
            attend = functools.partial(self.attend, sequence, 0)
            arrays = self._model.scratch(len(ids))
            self._model.forward(tensor.array(ids, device=self._device), arrays, attend)


def decode_by_operations(model: Transformer, request: Request) -> Iterator[np.ndarray]:
    """Each step's tokens, from the forward pass that training uses. It takes any shape, on any device."""
    if not model.device.is_gpu:
        # The CPU multiplies in float32, so 16-bit weights are widened once rather than at every step.
        model = model.widened()
    weights, device = model.weights, model.device
    prompts = request.prompts
    cache, arrays = (
        Cache(model, len(prompts), request.positions),
        model.scratch(len(prompts)),
    )
    for sequence, prompt in enumerate(prompts):
        cache.fill(sequence, prompt[:-1])
    positions = np.array([len(prompt) - 1 for prompt in prompts])
    current = tensor.array([prompt[-1] for prompt in prompts], "int32", device)
    logits = tensor.zeros((len(prompts), weights.config.vocab_size), "float32", device)

    def step() -> None:
        attend = functools.partial(cache.attend_once_each, positions)
        tensor.gemm(model.forward(current, arrays, attend), weights.head, out=logits)

    advance: Callable[[], Any] = step
    if not device.is_gpu and not transformer.is_edited():
        # A replay skips the checks of arguments, which would take as long as the arithmetic.
        with launch.capture(device) as graph:
            step()
        advance = graph.replay
    for counter in range(request.new_tokens):
        advance()
        tensor.sample(logits, request.seeds, *request.sampling, counter=counter, out=current, check=False)
        yield tensor.to_numpy(current)
        positions += 1


def fits_fused_kernels(config: Config) -> bool:
    widths = config.hidden_size, config.intermediate_size, config.head_dim
    return config.head_dim <= cache_attention.MAX_HEAD_WIDTH and not any(each % projections.VECTOR for each in widths)


class GraphDecoder:
    """A decoding step as one CUDA graph of five kernels a layer. It serves one request at a time."""

    def __init__(self, model: Transformer, request: Request) -> None:
        weights, device = model.weights, model.device
        config, sequences = weights.config, len(request.prompts)
        self._weights, self._device = weights, device
        self._capacity = -(-request.positions // 256) * 256
        self._cache = Cache(model, sequences, self._capacity)
        empty: Allocate = functools.partial(memory.empty, device=device.index)
        self._tokens = empty((sequences, self._capacity), np.int32)
        self._first_positions, self._prompt_ends, self._positions, self._drawn = (
            empty(sequences, np.int32) for _ in range(4)
        )
        self._clock, self._seeds = empty(1, np.int64), empty(sequences, np.uint64)
        self._x = empty((sequences, config.hidden_size), np.float32)
        self._queries, self._attended = (
            empty((sequences, config.num_attention_heads, config.head_dim), np.float32) for _ in range(2)
        )
        self._hidden = empty((sequences, config.intermediate_size), np.float32)
        self._logits = empty((sequences, config.vocab_size), np.float32)
        self._graph: Any = None
        self._graph_sampling: Any = None

    def serves(self, request: Request) -> bool:
        return len(request.prompts) == len(self._tokens) and request.positions <= self._capacity

    def decode(self, request: Request) -> Iterator[np.ndarray]:
        """Each step's tokens."""
        if request.sampling != self._graph_sampling:
            with launch.capture(self._device) as graph:
                self._step(request.sampling)
            self._graph, self._graph_sampling = graph, request.sampling
        ends = np.array([len(prompt) - 1 for prompt in request.prompts], np.int32)
        for _ in range(self._start(request, ends)):
            self._graph.replay()
        for first in range(0, request.new_tokens, _STEPS_AHEAD):
            steps = range(first, min(first + _STEPS_AHEAD, request.new_tokens))
            for _ in steps:
                self._graph.replay()
            so_far = tensor.to_numpy(self._tokens)
            yield from (so_far[np.arange(len(ends)), ends + 1 + step] for step in steps)

    def _start(self, request: Request, ends: np.ndarray) -> int:
        """Put the prompts on the device. Returns how many steps it takes to feed the short ones."""
        firsts = np.where(ends < _LONGEST_STEPPED_PROMPT, 0, ends)
        known = np.zeros(self._tokens.shape, np.int32)
        for sequence, prompt in enumerate(request.prompts):
            known[sequence, : len(prompt)] = prompt
            self._cache.fill(sequence, prompt[: firsts[sequence]])
        lead = int((ends - firsts).max())
        targets = self._tokens, self._first_positions, self._prompt_ends, self._clock, self._seeds
        launch.synchronize(*targets)
        with streams.using(self._device.index) as stream:
            for target, values in zip(targets, (known, firsts, ends, [-lead], request.seeds), strict=True):
                target.set(np.asarray(values, target.dtype))
            stream.synchronize()
        return lead

    def _step(self, sampling: tuple[float, int | None, float | None]) -> None:
        weights, config, cache = self._weights, self._weights.config, self._cache
        x, queries, hidden, positions = self._x, self._queries, self._hidden, self._positions
        sequences, width, head_width, eps = len(x), config.hidden_size, config.head_dim, config.rms_norm_eps
        attended = self._attended.reshape(sequences, -1)
        team = 1 << (head_width // projections.VECTOR - 1).bit_length()
        per_head: dict[str, Any] = {"grid": (sequences, config.num_attention_heads), "block": cache_attention.THREADS}

        def per_pair(matrix: Any) -> dict[str, Any]:
            return {"grid": (sequences, -(-len(matrix) // (2 * projections.WARPS))), "block": _PROJECTION_THREADS}

        state = self._tokens, self._first_positions, self._prompt_ends, self._clock, positions
        embed_next.launch_async(weights.embedding, *state, x, grid=sequences, block=1024)
        for layer, *cached in zip(weights.layers, cache.keys, cache.values, strict=True):
            inputs = x, layer.attention_norm, eps, layer.qkv, cache.rotations, positions
            project_qkv.launch_async(*inputs, queries, *cached, width, head_width, **per_pair(layer.qkv))
            attend_to_cache.launch_async(queries, *cached, positions, self._attended, head_width, team, **per_head)
            add_projection.launch_async(attended, layer.output, x, attended.shape[1], **per_pair(layer.output))
            project_swiglu.launch_async(x, layer.mlp_norm, eps, layer.gate_up, hidden, width, **per_pair(layer.gate_up))
            add_projection.launch_async(hidden, layer.down, x, hidden.shape[1], **per_pair(layer.down))
        project_logits.launch_async(
            x, weights.final_norm, eps, weights.head, self._logits, width, **per_pair(weights.head)
        )
        tensor.sample(self._logits, self._seeds, *sampling, counter=self._clock.reshape(()), out=self._drawn)
        append_drawn.launch_async(self._drawn, positions, self._tokens, self._clock, grid=1, block=128)
