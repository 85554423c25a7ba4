"""One optimiser step. On a GPU each batch is one CUDA graph, and the host prepares later batches while it runs."""

import contextlib
import functools
import math
from collections.abc import Callable, Hashable
from typing import NamedTuple

import numpy as np

from workbench import launch, tensor
from workbench._runtime import memory, overlap
from workbench._runtime.executors import current
from workbench._runtime.recording import run_on_host
from workbench.device import Device
from workbench.launch import kernel
from workbench.lm._buffers import GradientArena, TrainingBuffers
from workbench.lm._data.corpus import Corpus, Examples
from workbench.lm._graphs import Action, GraphCache
from workbench.lm._ids import IGNORED
from workbench.lm._memory import Allocate, Array, allocator, bytes_needed, require_room
from workbench.lm._training.losses import flat_on_device, gradient_scale
from workbench.lm._training.settings import Settings
from workbench.lm._transformer import Backpropagation, Dropout, Transformer
from workbench.lm._weights import Weights, flat_size
from workbench.lm.config import Config
from workbench_kernels.interrupts import uninterrupted
from workbench_kernels.lm import master_weights
from workbench_kernels.lm.divergence import latch_divergence

# The host queues about this many batches before it reads their losses.
_BATCHES_AHEAD = 16
_ADAMW_EPS = 1e-8
_latch_divergence = kernel(latch_divergence, boundscheck=False)
_sync_master = kernel(master_weights.sync_master, boundscheck=False)


def _nothing() -> None:
    pass


def _overlapped(*actions: Action) -> None:
    with overlap.by_memory() if current.executor.is_capturing else contextlib.nullcontext():
        for action in actions:
            action()


class Outcome(NamedTuple):
    loss: float
    gradient_norm: float  # before clipping


class _Feed:
    """Everything that changes from batch to batch, as views of one int32 array, so that one copy uploads it."""

    _HEADER = 16  # a scalar to each four words, as operations copy an array that is not on a 16-byte boundary

    def __init__(self, words: Array, tokens: int) -> None:
        self.words = words
        self.step, self.batch_number = words[0:1].reshape(()), words[4:5].reshape(())
        self.lr, self.d_loss = (words[i : i + 1].view(np.float32).reshape(()) for i in (8, 12))
        self.ids, self.targets = words[self._HEADER :].reshape(2, -1)[:, :tokens]

    @classmethod
    def size(cls, tokens: int) -> int:
        return cls._HEADER + 2 * (tokens + -tokens % 4)


class _Report:
    """What a batch leaves for the host, as views of one float32 array."""

    SIZE = 12

    def __init__(self, values: Array) -> None:
        self.values = values
        self.loss, self.norm, self.norm_or_nan = (values[i : i + 1] for i in (0, 4, 8))


def _buffers(config: Config, dtype: np.dtype, settings: Settings, gradients: Array, empty: Allocate) -> TrainingBuffers:
    # Gradients that accumulate must outlast the next forward pass.
    arena = GradientArena(config, gradients) if settings.accumulate == 1 else None
    return TrainingBuffers(config, settings.batch, settings.context, dtype, empty, arena)


def require_room_to_train(config: Config, dtype: np.dtype, device: Device, settings: Settings, extra: int = 0) -> None:
    """For what a `Stepper` allocates, and `extra` bytes more."""
    size = flat_size(config)
    copies = 3 if dtype == np.float32 else 4  # the gradients, two moments and, for a 16-bit model, master weights
    state = 4 * copies * size + extra
    require_room(device, state, f"choose a smaller model, as training adds {4 * copies} bytes for each parameter")
    buffers = bytes_needed(functools.partial(_buffers, config, dtype, settings, None))
    staged = 4 * _Feed.size(settings.batch * settings.context) * settings.accumulate
    require_room(device, state + buffers + staged, "use a smaller batch (accumulate= makes up for it) or context")


class DeviceState:
    """The optimiser's state, the arrays that a batch needs, and the work on them that graphs record.

    Once a loss or a gradient has not been finite, no update changes anything.
    """

    def __init__(self, model: Transformer, settings: Settings, corpus: Corpus) -> None:
        self._model, self._settings, self._corpus = model, settings, corpus
        config, device, flat = model.config, model.device, model.weights.flat
        require_room_to_train(config, model.dtype, device, settings)
        self.master = flat if model.dtype == np.float32 else tensor.array(flat, "float32", device)
        self.m, self.v, self._gradients = (tensor.zeros(flat.size, "float32", device) for _ in range(3))
        buffers = _buffers(config, model.dtype, settings, self._gradients, allocator(device))
        self._backpropagation = Backpropagation(model, buffers, Weights(config, self._gradients))

        tokens, rows = settings.batch * settings.context, settings.batch * settings.accumulate
        self.scale = gradient_scale(model.dtype, rows * corpus.targets_per_window(settings.context))
        self.feed = _Feed(tensor.zeros(_Feed.size(tokens), "int32", device), tokens)
        self.report = _Report(tensor.zeros(_Report.SIZE, "float32", device))
        seeds = np.random.SeedSequence(settings.seed).generate_state(2 * config.num_hidden_layers + 1, np.uint64)
        self._dropout = Dropout(settings.dropout, seeds.tolist(), self.feed.batch_number)

    def logits(self, ids: np.ndarray) -> Array:
        """For a batch of the usual shape, without dropout. They are overwritten by the next step."""
        return self._backpropagation.forward(flat_on_device(self._model, ids))

    def sync_master(self) -> None:
        """Take over the 16-bit weights that anything else has changed, which the next update would overwrite."""
        weights = self._model.weights.flat
        if self.master is weights:
            return
        if self._model.device.is_gpu:
            _sync_master.launch_async(weights, self.master, over=weights.size // master_weights.VECTOR)
        else:
            run_on_host(lambda: np.copyto(self.master, weights, where=self.master.astype(weights.dtype) != weights))

    def has_diverged(self) -> bool:
        return not np.isfinite(tensor.to_numpy(self.report.norm_or_nan)).all()

    def differentiate(self, is_first: bool, is_last: bool) -> None:
        """Add the gradient of the batch in the feed to the step's."""
        feed, report, accumulate = self.feed, self.report, self._settings.accumulate
        logits, loss = self._backpropagation.forward(feed.ids, self._dropout), report.loss.reshape(())
        if accumulate > 1 and isinstance(self._corpus, Examples):
            # The batches of a step differ in how many targets they hold, so each has a weight of its own.
            tensor.cross_entropy(logits, feed.targets, out=loss, check=False)
            tensor.cross_entropy_backward(feed.d_loss, logits, feed.targets, out=logits, check=False)
        else:
            tensor.fused_cross_entropy(logits, feed.targets, grad_scale=self.scale / accumulate, out=loss, check=False)
        self._backpropagation.backward(feed.ids, logits, self._dropout, accumulate=not is_first)
        if is_last:
            tensor.gradient_norm(self._gradients, out=report.norm.reshape(()))
        if self._model.device.is_gpu:
            _latch_divergence.launch_async(report.loss, report.norm, report.norm_or_nan, grid=1, block=1)
        else:
            run_on_host(lambda: latch_divergence(report.loss, report.norm, report.norm_or_nan))

    def update(self) -> None:
        settings, weights, split = self._settings, self._model.weights.flat, self._model.weights.matrix_elements
        for part, decay in ((slice(split), settings.weight_decay), (slice(split, None), 0.0)):
            tensor.clipped_adamw_step(
                weights[part],
                self._gradients[part],
                self.m[part],
                self.v[part],
                master=None if self.master is weights else self.master[part],
                norm=self.report.norm_or_nan.reshape(()),
                limit=settings.clip or math.inf,
                grad_scale=1 / self.scale,
                step=self.feed.step,
                lr=self.feed.lr,
                betas=settings.betas,
                eps=_ADAMW_EPS,
                weight_decay=decay,
            )


class Stepper:
    """The host's side of training: it draws batches, queues their graphs, and reads the losses."""

    def __init__(self, model: Transformer, settings: Settings, corpus: Corpus) -> None:
        self._device, self._settings, self._corpus = model.device, settings, corpus
        self.state, self.done = DeviceState(model, settings, corpus), 0
        self._graphs = GraphCache[Action](model, capacity=4)  # first, middle and last batches, and the CPU's update
        device, tokens = model.device, settings.batch * settings.context
        self._steps_ahead = max(1, _BATCHES_AHEAD // settings.accumulate) if device.is_gpu else 1
        empty, shape = memory.pinned_empty if device.is_gpu else np.empty, (self._steps_ahead, settings.accumulate)
        self._staged_feeds = [
            [_Feed(each, tokens) for each in step] for step in empty((*shape, _Feed.size(tokens)), "i4")
        ]
        self._staged_reports = [[*map(_Report, step)] for step in empty((*shape, _Report.SIZE), "f4")]

    def advance(self, most: int) -> list[Outcome]:
        """Take from 1 to `most` steps. One that is not finite is the last in the list, and does not count as done."""
        first, parts = self.done, functools.cache(self._parts)
        # After Ctrl-C, uploads from the staging arrays may still be queued.
        launch.synchronize(self.state.feed.words, self.state.report.values)
        shares = [self._queue_step(slot, parts) for slot in range(min(most, self._steps_ahead))]
        launch.synchronize(self.state.report.values)
        outcomes = []
        for own, reports in zip(shares, self._staged_reports, strict=False):
            loss = sum(share * report.loss.item() for share, report in zip(own, reports, strict=True))
            outcomes.append(Outcome(loss, reports[-1].norm_or_nan.item() / self.state.scale))
            if not math.isfinite(sum(outcomes[-1])):
                self.done = first + len(outcomes) - 1
                break
        return outcomes

    def _queue_step(self, slot: int, parts: Callable[[bool, bool], list[Action]]) -> list[float]:
        """Returns each batch's share of the step's targets."""
        shares, last = self._stage(self._staged_feeds[slot]), self._settings.accumulate - 1
        for index, (feed, report) in enumerate(zip(self._staged_feeds[slot], self._staged_reports[slot], strict=True)):
            is_last = index == last
            differentiate, finish = parts(index == 0, is_last)
            self._copy(self.state.feed.words, feed.words)
            differentiate()
            with uninterrupted():
                finish()
                self._copy(report.values, self.state.report.values)
                self.done += is_last
        return shares

    def _stage(self, feeds: list[_Feed]) -> list[float]:
        settings, step = self._settings, self.done + 1
        drawn = self._corpus.draw(settings.seed, step, settings.batch * len(feeds), settings.context)
        ids, targets = (each.reshape(len(feeds), -1) for each in drawn)
        counts = np.count_nonzero(targets != IGNORED, axis=1)
        shares: list[float] = (counts / counts.sum()).tolist()
        for index, feed in enumerate(feeds):
            feed.ids[...], feed.targets[...] = ids[index], targets[index]
            feed.step[...], feed.batch_number[...] = step, ((step - 1) * len(feeds) + index + 1) % 2**31
            with np.errstate(over="ignore"):
                feed.lr[...], feed.d_loss[...] = settings.learning_rate(step), self.state.scale * shares[index]
        return shares

    def _copy(self, target: Array, source: Array) -> None:
        (memory.copy_async if self._device.is_gpu else np.copyto)(target, source)

    def _parts(self, is_first: bool, is_last: bool) -> list[Action]:
        """A batch's work: the part that Ctrl-C may cut short, and the part that must be done whole."""
        role, state = (is_first, is_last), self.state
        differentiate = functools.partial(state.differentiate, *role)
        if self._device.is_gpu:
            whole = functools.partial(_overlapped, differentiate, state.update if is_last else _nothing)
            return [_nothing, self._replay(role, whole)]
        return [self._replay(role, differentiate), self._replay("update", state.update) if is_last else _nothing]

    def _replay(self, key: Hashable, action: Action) -> Action:
        _, graph = self._graphs.get(key, lambda: action)
        return graph.replay
