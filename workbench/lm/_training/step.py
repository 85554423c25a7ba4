"""One optimiser step. On a GPU it is one CUDA graph, and the host prepares later batches while it runs."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from workbench import launch, tensor
from workbench._checks import UINT64_MAX, integer, real
from workbench._runtime import memory
from workbench._threads import uninterrupted
from workbench.device import Device
from workbench.launch import Graph
from workbench.lm._training.corpus import Corpus
from workbench.lm._weights import Weights
from workbench.lm.transformer import Backpropagation, Dropout, require_room
from workbench.tensor import clipped_adamw_step

# The host queues this many steps before it reads their losses.
_STEPS_AHEAD = 16
# A clip of 0 is more likely meant as None than as no learning at all.
_LEAST_CLIP = 1e-6


@dataclass
class Settings:
    """The arguments of `Trainer` that a checkpoint keeps."""

    total_steps: int
    warmup_steps: int
    batch: int
    context: int
    lr: float
    dropout: float
    validation: float
    seed: int
    final_lr: float
    weight_decay: float
    betas: tuple[float, ...]
    clip: float | None

    def __post_init__(self) -> None:
        for name, least in (("total_steps", 1), ("warmup_steps", 0), ("batch", 1), ("context", 1)):
            setattr(self, name, integer(name, getattr(self, name), least))
        self.seed = integer("seed", self.seed, 0, UINT64_MAX)
        self.lr, self.weight_decay = real("lr", self.lr, 0), real("weight_decay", self.weight_decay, 0)
        self.final_lr = self.lr / 10 if self.final_lr is None else real("final_lr", self.final_lr, 0)
        self.dropout = real("dropout", self.dropout, 0, 1, below=True)
        self.validation = real("validation", self.validation, 0, 1, below=True)
        self.clip = None if self.clip is None else real("clip", self.clip, _LEAST_CLIP)
        if not isinstance(self.betas, tuple | list) or len(self.betas) != 2:
            raise TypeError(f"betas must be a pair such as (0.9, 0.99), got {self.betas!r}")
        self.betas = tuple(real("each of betas", each, 0, 1, below=True) for each in self.betas)

    def learning_rate(self, step: int) -> float:
        """For a step counted from 1: a straight rise, then half a cosine, and `final_lr` from `total_steps` on."""
        if step <= self.warmup_steps:
            return self.lr * step / self.warmup_steps
        decayed = min(1.0, (step - self.warmup_steps) / max(1, self.total_steps - self.warmup_steps))
        return self.final_lr + (self.lr - self.final_lr) * (1 + math.cos(math.pi * decayed)) / 2


class _Feed:
    """Everything that changes from step to step, as views of one int32 array, so that one copy uploads it."""

    _HEADER = 4

    def __init__(self, words: Any, tokens: int) -> None:
        self.words = words
        self.step, self.lr = words[0:1].reshape(()), words[1:2].view(np.float32).reshape(())
        self.ids, self.targets = words[self._HEADER :].reshape(2, -1)[:, :tokens]

    @classmethod
    def size(cls, tokens: int) -> int:
        return cls._HEADER + 2 * (tokens + -tokens % 4)


class Stepper:
    """The optimiser's state, the arrays that a step needs, and the step itself."""

    def __init__(self, weights: Weights, device: Device, settings: Settings, corpus: Corpus) -> None:
        self._weights, self._device, self._settings, self._corpus = weights, device, settings, corpus
        size, tokens = weights.flat.size, settings.batch * settings.context
        require_room(device, 16 * size, "choose a smaller model, as training takes 16 bytes or more a parameter")
        self._backpropagation = Backpropagation(weights, settings.batch, settings.context, device)
        self.master = (
            weights.flat if weights.flat.dtype == np.float32 else tensor.array(weights.flat, "float32", device)
        )
        self.m, self.v = (tensor.zeros(size, "float32", device) for _ in range(2))
        self.done = 0

        self._feed = _Feed(tensor.zeros(_Feed.size(tokens), "int32", device), tokens)
        self._report = tensor.zeros(8, "float32", device)
        self._loss, self._norm = self._report[0:1].reshape(()), self._report[4:5].reshape(())
        sites = 2 * weights.config.num_hidden_layers + 1
        seeds = np.random.SeedSequence(settings.seed).generate_state(sites, np.uint64).tolist()
        self._dropout = Dropout(settings.dropout, seeds, self._feed.step)

        self._graphs: list[Graph] = []
        if device.is_gpu:
            self._staged = [_Feed(row, tokens) for row in memory.pinned_empty((_STEPS_AHEAD, _Feed.size(tokens)), "i4")]
            self._reports = memory.pinned_empty((_STEPS_AHEAD, self._report.size), np.float32)

    def advance(self, most: int) -> np.ndarray:
        """Take from 1 to `most` steps. Returns a row for each: its loss, and its gradient's norm before clipping."""
        reports = self._advance_gpu(min(most, _STEPS_AHEAD)) if self._device.is_gpu else self._advance_cpu()
        return reports[:, ::4].astype(np.float64) / (1, self._backpropagation.gradient_scale)

    def total_loss(self, ids: np.ndarray, targets: np.ndarray) -> float:
        ids, targets = (tensor.array(each.reshape(-1), device=self._device) for each in (ids, targets))
        self._backpropagation.total_loss(ids, targets, self._loss)
        return float(tensor.to_numpy(self._loss))

    def _advance_cpu(self) -> np.ndarray:
        # A replay skips the checks of arguments, which would be half of a tiny model's step.
        self._graphs = self._graphs or [self._recorded(self._differentiate), self._recorded(self._update)]
        self._prepare(self._feed)
        self._graphs[0].replay()
        with uninterrupted():
            self._graphs[1].replay()
            self.done += 1
        return np.asarray(self._report[None])

    def _advance_gpu(self, count: int) -> np.ndarray:
        words, report = self._feed.words, self._report
        self._graphs = self._graphs or [self._recorded(self._differentiate, self._update)]
        # After Ctrl-C, uploads from the staging arrays may still be queued.
        launch.synchronize(words)
        for staged, result in zip(self._staged[:count], self._reports, strict=False):
            self._prepare(staged)
            with uninterrupted():
                _upload(staged.words, words)
                self._graphs[0].replay()
                _download(report, result)
                self.done += 1
        launch.synchronize(report)
        return self._reports[:count]

    def _recorded(self, *parts: Callable[[], None]) -> Graph:
        with launch.capture(self._device) as graph:
            for part in parts:
                part()
        return graph

    def _prepare(self, feed: _Feed) -> None:
        settings, step = self._settings, self.done + 1
        with np.errstate(over="ignore"):
            feed.step[...], feed.lr[...] = step, settings.learning_rate(step)
        shape = settings.batch, settings.context
        self._corpus.draw(settings.seed, step, feed.ids.reshape(shape), feed.targets.reshape(shape))

    def _differentiate(self) -> None:
        self._backpropagation(self._feed.ids, self._feed.targets, self._loss, self._dropout)
        tensor.gradient_norm(self._backpropagation.gradients.flat, out=self._norm)

    def _update(self) -> None:
        settings, weights, split = self._settings, self._weights.flat, self._weights.matrix_elements
        for part, decay in ((slice(split), settings.weight_decay), (slice(split, None), 0.0)):
            clipped_adamw_step(
                weights[part],
                self._backpropagation.gradients.flat[part],
                self.m[part],
                self.v[part],
                master=None if self.master is weights else self.master[part],
                norm=self._norm,
                limit=settings.clip or math.inf,
                grad_scale=1 / self._backpropagation.gradient_scale,
                step=self._feed.step,
                lr=self._feed.lr,
                betas=settings.betas,
                eps=1e-8,
                weight_decay=decay,
            )


def _upload(pinned: np.ndarray, target: Any) -> None:
    def queue(stream: Any) -> None:
        target.data.copy_from_host_async(pinned.ctypes.data, pinned.nbytes, stream)

    memory.ordered("a batch's upload", queue, writes=[target], reads=[pinned])


def _download(source: Any, pinned: np.ndarray) -> None:
    def queue(stream: Any) -> None:
        source.data.copy_to_host_async(pinned.ctypes.data, pinned.nbytes, stream)

    memory.ordered("a loss's download", queue, writes=[source, pinned])
