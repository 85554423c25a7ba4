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
from workbench.lm._generation import steps
from workbench.lm._generation.kv_cache import KVCache
from workbench.lm._generation.prefill import Prefill
from workbench.lm._generation.request import Request, Sampling
from workbench.lm._graphs import Action, GraphCache
from workbench.lm._ids import padded
from workbench.lm._memory import Allocate, allocate
from workbench.lm._transformer import ForwardPass, Transformer
from workbench_kernels.arithmetic import ceil_div, round_up
from workbench_kernels.lm import tokens
from workbench_kernels.lm.cache_attention import MAX_HEAD_WIDTH

_penalise_repeats = kernel(tokens.penalise_repeats, boundscheck=False)
_advance = kernel(tokens.advance, boundscheck=False)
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
            self._seeds, self._counter = empty((sequences,), np.uint64), empty((1,), np.int64)

        allocate(model.device, build, "use fewer prompts")
        self._on_gpu = model.device.is_gpu
        # Bad logits show as a token of -1, so this only keeps them apart from the user's own pending errors.
        self._errors = tensor.DataErrors()

    def start(self, request: Request) -> None:
        """Stand at the last token of each prompt."""
        memory.copy_into(self.tokens, [prompt[-1] for prompt in request.prompts])
        memory.copy_into(self.positions, [len(prompt) - 1 for prompt in request.prompts])
        memory.copy_into(self._seeds, request.seeds)
        memory.copy_into(self._counter, [0])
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
                counter=self._counter.reshape(()),
                out=self.tokens,
                check=False,
            )
        if self._on_gpu:
            _advance.launch_async(self.tokens, self.positions, self._counter, self.drawn, grid=1, block=_THREADS)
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
        self.drawn[self._counter[0]] = self.tokens
        np.maximum(self.tokens, 0, out=self.tokens)
        self.positions += 1
        self._counter += 1


class CachedDecoder:
    """Fills a key/value cache with the prompts, and then replays one recorded step. It serves one request at a time."""

    def __init__(self, model: Transformer, request: Request) -> None:
        sequences, capacity = len(request.prompts), round_up(request.positions, _CAPACITY_MULTIPLE)
        self._device, self._cache = model.device, KVCache(model, sequences, capacity)
        self._prefill, self._sampler = Prefill(model, self._cache), Sampler(model, sequences, capacity)
        self._step = steps.choose(model, sequences)(model, self._cache)
        self._graphs = GraphCache[Action](model, capacity=1)

    @staticmethod
    def supports(model: Transformer) -> bool:
        return not model.device.is_gpu or model.config.head_dim <= MAX_HEAD_WIDTH

    def serves(self, request: Request) -> bool:
        return len(request.prompts) == self._cache.sequences and request.positions <= self._cache.capacity

    def launches(self, request: Request) -> Action:
        """Something to record that has the kernels of both the prompts and the step, to compile them side by side."""
        read_prompts = self._prefill.first_pass([prompt[:-1] for prompt in request.prompts])
        take_step = self._step_for(request)
        return lambda: (read_prompts(), take_step())

    def decode(self, request: Request) -> Iterator[np.ndarray]:
        _, graph = self._graphs.get(request.sampling, lambda: self._step_for(request))
        self._sampler.start(request)
        # The first step takes each prompt's last token, so logits are worked out for no other.
        self._prefill([prompt[:-1] for prompt in request.prompts])
        yield from (self._steps_on_gpu if self._device.is_gpu else self._steps_on_cpu)(graph, request.new_tokens)

    def _step_for(self, request: Request) -> Action:
        """It does not refer to the decoder, whose cache would then outlive it until Python's next collection."""
        return functools.partial(_take_step, self._step, self._sampler, request.sampling)

    def _steps_on_cpu(self, graph: launch.Graph, count: int) -> Iterator[np.ndarray]:
        for step in range(count):
            graph.replay()
            yield self._sampler.drawn[step].copy()

    def _steps_on_gpu(self, graph: launch.Graph, count: int) -> Iterator[np.ndarray]:
        """The next run of steps is queued before the host waits for the last, so that the GPU never idles."""
        drawn = self._sampler.drawn
        on_host = memory.pinned_empty((count, drawn.shape[1]), drawn.dtype)
        queued: deque[tuple[Handle, slice]] = deque()
        # The first token is a run of its own, so that it comes soon.
        for first, stop in itertools.pairwise([0, *range(1, count, _RUN_STEPS), count]):
            for _ in range(first, stop):
                graph.replay()
            copied = memory.copy_async(on_host[first:stop], drawn[first:stop])
            copied.ready()  # marks this point in the stream, so that a later wait covers no later run
            queued.append((copied, slice(first, stop)))
            while len(queued) > (1 if stop < count else 0):
                copied, run = queued.popleft()
                copied.wait()
                yield from on_host[run].copy()


def _take_step(step: steps.Step, sampler: Sampler, sampling: Sampling) -> None:
    step(sampler.tokens, sampler.positions, sampler.logits)
    sampler.draw(sampling)


def decode_uncached(model: Transformer, request: Request) -> Iterator[np.ndarray]:
    """For heads that are too wide for the cache's kernel: every step runs the whole text through the forward pass."""
    texts, sampler = list(request.prompts), Sampler(model, len(request.prompts), request.new_tokens)
    sampler.start(request)
    for step in range(request.new_tokens):
        ids = padded(texts)
        h = ForwardPass(model, *ids.shape).run(ids).reshape(ids.size, -1)
        last_rows = np.array([row * ids.shape[1] + len(text) - 1 for row, text in enumerate(texts)])
        model.project(
            tensor.embedding(h, tensor.array(last_rows, device=model.device), check=False), out=sampler.logits
        )
        sampler.draw(request.sampling)
        drawn = memory.to_host(sampler.drawn[step])
        texts = [np.append(text, max(token, 0)) for text, token in zip(texts, drawn, strict=True)]
        yield drawn
