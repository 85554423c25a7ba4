"""Turning numbers into input spikes. A value is a line's rate, in spikes a step, from 0 to 1."""

from collections.abc import Callable
from typing import Any

import numpy as np

from workbench.spiking import _limits as limits

_BLOCK = 1 << 22  # line-steps decided at a time


def poisson_spikes(rates: Any, steps: int, *, seed: int = 0, first_step: int = 0) -> np.ndarray:
    """At each step, each line spikes with its rate as the probability.

    Rates of [line] give rows of [step, line], and rates of [trial, line] give rows of [trial, step, line]. With one
    seed, the spikes of a step are the same however a run is cut up by `first_step`.
    """
    seed = limits.whole_number("seed", seed, 0, 2**64 - 1)

    def decide(rates: np.ndarray, steps: np.ndarray) -> np.ndarray:
        bits = np.random.PCG64(seed).advance(int(steps[0]) * rates.size)
        return np.random.Generator(bits).random((steps.size, *rates.shape)) < rates

    return _encode(rates, steps, first_step, decide)


def rate_coded_spikes(rates: Any, steps: int, *, first_step: int = 0) -> np.ndarray:
    """Evenly spaced spikes: after n steps a line has had n * rate of them, rounded. Shapes as in `poisson_spikes`."""

    def decide(rates: np.ndarray, steps: np.ndarray) -> np.ndarray:
        sent = np.floor(np.multiply.outer(np.append(steps, steps[-1] + 1), rates) + 0.5)
        return sent[1:] > sent[:-1]

    return _encode(rates, steps, first_step, decide)


def _encode(given: Any, steps: int, first_step: int, decide: Callable[..., np.ndarray]) -> np.ndarray:
    rates = limits.on_host("rates", given).astype(float)
    if rates.ndim not in (1, 2):
        raise ValueError(f"rates must have the shape [line] or [trial, line], got {list(rates.shape)}")
    if not (fits := (rates >= 0) & (rates <= 1)).all():
        raise ValueError(
            f"rates must be from 0 to 1 spike a step (10 Hz at 1 ms a step is 0.01), got {rates[~fits][0]}"
        )
    first = limits.whole_number("first_step", first_step, 0, limits.MAX_STEP)
    end = first + limits.whole_number("steps", steps, 0, limits.MAX_INDEX)
    parts, stride = [np.empty((0, rates.ndim + 1), np.int64)], max(1, _BLOCK // max(1, rates.size))
    for start in range(first, end, stride):
        step, *trial, line = np.nonzero(decide(rates, np.arange(start, min(start + stride, end))))
        parts.append(np.column_stack([*trial, start + step, line]))
    rows = np.concatenate(parts)
    return rows if rates.ndim == 1 else rows[rows[:, 0].argsort(kind="stable")]
