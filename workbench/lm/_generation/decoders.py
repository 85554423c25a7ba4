"""Drawing tokens one after another. A decoder yields the int32 [B] tokens of each step, with -1 for bad logits."""

import functools
import itertools
from collections import deque
from collections.abc import Iterator

import numpy as np

from workbench import launch, tensor
from workbench._runtime import memory
from workbench._runtime.order import Handle
from workbench._runtime.recording import run_on_host
from workbench.launch import kernel
from workbench.lm import transformer
from workbench.lm._generation import steps
from workbench.lm._generation.cache import Cache
from workbench.lm._generation.prefill import Prefill
from workbench.lm._generation.request import Request, Sampling
from workbench.lm._memory import Allocate, Array, allocate
from workbench.lm.transformer import Transformer
from workbench_kernels.arithmetic import ceil_div, round_up
from workbench_kernels.lm import tokens
from workbench_kernels.lm.cache_attention import MAX_HEAD_WIDTH

_penalise_repeats = kernel(tokens.penalise_repeats)
_advance = kernel(tokens.advance)
_THREADS = 256

# Capacities are rounded, so that a decoder and its graphs can serve the next request too.
_CAPACITY_MULTIPLE = 256
# A GPU is given this many steps at a time.
_RUN_STEPS = 16


class Sampler:
    """From each step's logits to its tokens. The arrays are all that changes from step to step."""

    def __init__(self, model: Transformer, sequences: int, most_steps: int) -> None:
        def build(empty: Allocate) -> None:
            self.tokens, self.positions = empty((sequences,), np.int32), empty((sequences,), np.int32)
            self.logits = empty((sequences, model.config.vocab_size), np.float32)
            self.drawn = empty((most_steps, sequences), np.int32)
            self._seen = empty((sequences, model.config.vocab_size), np.uint8)
            self._seeds, self._clock = empty((sequences,), np.uint64), empty((1,), np.int64)

        allocate(model.device, build, "use fewer prompts")
        self._on_gpu = model.device.is_gpu
        # Bad logits show as a token of -1, so this only keeps them apart from the user's own pending errors.
        self._errors = tensor.DataErrors()

    def start(self, request: Request) -> None:
        """Stand at the last token of each prompt."""
        memory.copy_into(self.tokens, [prompt[-1] for prompt in request.prompts])
        memory.copy_into(self.positions, [len(prompt) - 1 for prompt in request.prompts])
        memory.copy_into(self._seeds, request.seeds)
        memory.copy_into(self._clock, [0])
        if request.sampling.repetition_penalty != 1:
            seen = np.zeros(self._seen.shape, np.uint8)
            for row, prompt in zip(seen, request.prompts, strict=True):
                row[prompt] = 1
            memory.copy_into(self._seen, seen)

    def draw(self, sampling: Sampling) -> None:
        """Choose the next tokens by `logits`, note them in `drawn`, and move on to them."""
        if sampling.repetition_penalty != 1:
            self._penalise(np.float32(sampling.repetition_penalty))
        with self._errors:
            tensor.sample(
                self.logits,
                self._seeds,
                sampling.temperature,
                sampling.top_k,
                sampling.top_p,
                min_p=sampling.min_p,
                counter=self._clock.reshape(()),
                out=self.tokens,
                check=False,
            )
        if self._on_gpu:
            _advance.launch_async(self.tokens, self.positions, self._clock, self.drawn, grid=1, block=_THREADS)
        else:
            run_on_host(self._advance_on_cpu)

    def _penalise(self, penalty: np.float32) -> None:
        logits, seen = self.logits, self._seen

        def on_cpu() -> None:
            seen[np.arange(len(seen)), self.tokens] = 1
            repeats = np.nonzero(seen)
            logits[repeats] = np.where(logits[repeats] < 0, logits[repeats] * penalty, logits[repeats] / penalty)

        if self._on_gpu:
            grid = len(logits), ceil_div(logits.shape[1], _THREADS)
            _penalise_repeats.launch_async(logits, seen, self.tokens, penalty, grid=grid, block=_THREADS)
        else:
            run_on_host(on_cpu)

    def _advance_on_cpu(self) -> None:
        self.drawn[self._clock[0]] = self.tokens
        np.maximum(self.tokens, 0, out=self.tokens)
        self.positions += 1
        self._clock += 1


class CachedDecoder:
    """Fills a key/value cache with the prompts, and then replays one recorded step. It serves one request at a time."""

    def __init__(self, model: Transformer, request: Request) -> None:
        sequences, capacity = len(request.prompts), round_up(request.positions, _CAPACITY_MULTIPLE)
        self._model, self._device, self._cache = model, model.device, Cache(model, sequences, capacity)
        self._activation = _activation_digest(model)
        self._prefill, self._sampler = Prefill(model, self._cache), Sampler(model, sequences, capacity)
        self._step = steps.choose(model, sequences)(model, self._cache)
        self._graph = launch.Graph()
        self._recorded_sampling: Sampling | None = None

    @staticmethod
    def supports(model: Transformer) -> bool:
        is_too_wide = model.device.is_gpu and model.config.head_dim > MAX_HEAD_WIDTH
        return not (is_too_wide or "edited" in model.features())

    def serves(self, request: Request) -> bool:
        fits = len(request.prompts) == self._cache.sequences and request.positions <= self._cache.capacity
        return fits and self._activation == _activation_digest(self._model)

    def decode(self, request: Request) -> Iterator[np.ndarray]:
        sampler, count = self._sampler, request.new_tokens
        if request.sampling != self._recorded_sampling:
            self._graph = launch.record(functools.partial(self._take_step, request.sampling), device=self._device)
            self._recorded_sampling = request.sampling
        sampler.start(request)
        # The first step takes each prompt's last token, so logits are worked out for no other.
        self._prefill([prompt[:-1] for prompt in request.prompts])
        yield from self._steps_on_gpu(count) if self._device.is_gpu else self._steps_on_cpu(count)

    def _take_step(self, sampling: Sampling) -> None:
        self._step(self._sampler.tokens, self._sampler.positions, self._sampler.logits)
        self._sampler.draw(sampling)

    def _steps_on_cpu(self, count: int) -> Iterator[np.ndarray]:
        for step in range(count):
            self._graph.replay()
            yield self._sampler.drawn[step].copy()

    def _steps_on_gpu(self, count: int) -> Iterator[np.ndarray]:
        """The next run of steps is queued before the host waits for the last, so that the GPU never idles."""
        drawn = self._sampler.drawn
        on_host = memory.pinned_empty((count, drawn.shape[1]), drawn.dtype)
        queued: deque[tuple[Handle, slice]] = deque()
        # The first token is a run of its own, so that it comes soon.
        for first, stop in itertools.pairwise([0, *range(1, count, _RUN_STEPS), count]):
            for _ in range(first, stop):
                self._graph.replay()
            copied = memory.copy_async(on_host[first:stop], drawn[first:stop])
            copied.ready()  # marks this point in the stream, so that a later wait covers no later run
            queued.append((copied, slice(first, stop)))
            while len(queued) > (1 if stop < count else 0):
                copied, run = queued.popleft()
                copied.wait()
                yield from on_host[run].copy()


def _activation_digest(model: Transformer) -> str | None:
    """It changes when a user edits anything that the activation refers to, which a graph would not notice."""
    return None if model.activation is None else model.activation.digest


def decode_uncached(model: Transformer, request: Request) -> Iterator[np.ndarray]:
    """Runs the whole text through the forward pass at every step, as `Model.logits` does.

    An edit can change how positions act on one another, or do work that no recording sees, so only this is sure to
    follow it.
    """
    count = len(request.prompts)
    sampler, texts = Sampler(model, count, request.new_tokens), np.zeros((count, request.positions), np.int32)
    for row, prompt in zip(texts, request.prompts, strict=True):
        row[: len(prompt)] = prompt
    lengths = np.array([len(prompt) for prompt in request.prompts])
    sampler.start(request)
    for step in range(request.new_tokens):
        length = int(lengths.max())
        ids: Array = tensor.array(texts[:, :length].reshape(-1), device=model.device)
        attention = transformer.CausalAttention(model.config, count, model.rotations(length))
        h = model.forward(ids, model.scratch(count * length), attention)
        last_rows = tensor.array(np.arange(count) * length + lengths - 1, device=model.device)
        model.project(tensor.embedding(h, last_rows, check=False), out=sampler.logits)
        sampler.draw(request.sampling)
        drawn = memory.to_host(sampler.drawn[step])
        texts[np.arange(count), lengths] = np.maximum(drawn, 0)
        lengths += 1
        yield drawn
