"""A training run's settings, and its schedule of learning rates."""

import math
from dataclasses import dataclass

from workbench._checks import UINT64_MAX, integer, real

# A clip of 0 is more likely meant as None than as no learning at all.
_LEAST_CLIP = 1e-6
_MAX_ACCUMULATE = 1 << 16
_MOST_DEFAULT_WARMUP_STEPS = 100


def default_warmup_steps(total_steps: int) -> int:
    return min(_MOST_DEFAULT_WARMUP_STEPS, math.ceil(integer("total_steps", total_steps, 1) / 10))


@dataclass(kw_only=True)
class Settings:
    """The arguments of `Trainer` that a checkpoint keeps.

    A new setting needs a default that does what was done without it, so that older checkpoints go on as they were.
    """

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
    betas: tuple[float, float]
    clip: float | None
    accumulate: int = 1

    def __post_init__(self) -> None:
        for name, least in (("total_steps", 1), ("warmup_steps", 0), ("batch", 1), ("context", 1)):
            setattr(self, name, integer(name, getattr(self, name), least))
        self.accumulate = integer("accumulate", self.accumulate, 1, _MAX_ACCUMULATE)
        self.seed = integer("seed", self.seed, 0, UINT64_MAX)
        self.lr, self.weight_decay = real("lr", self.lr, 0), real("weight_decay", self.weight_decay, 0)
        self.final_lr = real("final_lr", self.final_lr, 0)
        self.dropout = real("dropout", self.dropout, 0, 1, below=True)
        self.validation = real("validation", self.validation, 0, 1, below=True)
        self.clip = None if self.clip is None else real("clip", self.clip, _LEAST_CLIP)
        if not isinstance(self.betas, tuple | list) or len(self.betas) != 2:
            raise TypeError(f"betas must be a pair such as (0.9, 0.99), got {self.betas!r}")
        first, second = (real("each of betas", each, 0, 1, below=True) for each in self.betas)
        self.betas = first, second

    def learning_rate(self, step: int) -> float:
        """For a step counted from 1: a straight rise, then half a cosine, and `final_lr` from `total_steps` on."""
        if step <= self.warmup_steps:
            return self.lr * step / self.warmup_steps
        decayed = min(1.0, (step - self.warmup_steps) / max(1, self.total_steps - self.warmup_steps))
        return self.final_lr + (self.lr - self.final_lr) * (1 + math.cos(math.pi * decayed)) / 2
