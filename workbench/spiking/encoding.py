"""Turning numbers into input spikes. A value is a line's rate, in spikes a step, from 0 to 1."""

from collections.abc import Callable
from typing import Any

import numpy as np

from workbench import _checks
from workbench.device import resolve
from workbench.spiking import _limits as limits

_BLOCK = 1 << 22  # line-steps decided at a time


def poisson_spikes(rates: Any, steps: int, *, seed: int | None = None, first_step: int = 0) -> np.ndarray:
    """Random input spikes: at each step, each line spikes with its rate as the probability.

    Args:
        rates: Spikes per step, from 0 to 1, of shape [line] or [trial, line].
        steps: How many steps to draw.
        seed: The same seed gives the same spikes. Without one, each call draws fresh numbers.
        first_step: The number of the first step. With a seed, a step's spikes are the same however a run is cut up.

    Returns:
        Rows of [step, line], or of [trial, step, line].

    >>> spiking.poisson_spikes([0.0, 1.0], steps=2, seed=1).tolist()
    [[0, 1], [1, 1]]
    """
    stream = np.random.SeedSequence(limits.seed(seed))

    def decide(rates: np.ndarray, steps: np.ndarray) -> np.ndarray:
        bits = np.random.PCG64(stream).advance(int(steps[0]) * rates.size)
        return np.random.Generator(bits).random((steps.size, *rates.shape)) < rates

    return _encode(rates, _steps(first_step, steps), decide)


def rate_coded_spikes(rates: Any, steps: int, *, first_step: int = 0) -> np.ndarray:
    """Evenly spaced spikes: after n steps a line has had n * rate of them, rounded.

    The arguments and the result are as for `poisson_spikes`.

    >>> spiking.rate_coded_spikes([0.25], steps=8).tolist()
    [[1, 0], [5, 0]]
    """

    def decide(rates: np.ndarray, steps: np.ndarray) -> np.ndarray:
        sent = np.floor(np.multiply.outer(np.append(steps, steps[-1] + 1), rates) + 0.5)
        return sent[1:] > sent[:-1]

    return _encode(rates, _steps(first_step, steps), decide)


def _steps(first_step: int, count: int) -> range:
    first = _checks.integer("first_step", first_step, 0, limits.MAX_STEP)
    return range(first, first + _checks.integer("steps", count, 0, limits.MAX_INDEX))


def _encode(given: Any, steps: range, decide: Callable[..., np.ndarray]) -> np.ndarray:
    rates = limits.on_host("rates", given).astype(float)
    if rates.ndim not in (1, 2):
        raise ValueError(f"rates must have the shape [line] or [trial, line], got {list(rates.shape)}")
    if not (fits := (rates >= 0) & (rates <= 1)).all():
        raise ValueError(
            f"rates must be from 0 to 1 spike a step (10 Hz at 1 ms a step is 0.01), got {rates[~fits][0]}"
        )
    expected, cpu = rates.sum() * len(steps), resolve("cpu")
    needed_bytes = 2 * expected * 8 * (rates.ndim + 1)  # the parts, and then the whole
    if 0 < cpu.memory_bytes < needed_bytes:
        raise ValueError(
            f"these rates give about {expected:,.0f} spikes, which need {needed_bytes / 2**30:,.0f} GiB; the host has "
            f"{cpu.memory_bytes / 2**30:,.0f}. Draw fewer steps at a time, with first_step="
        )
    parts, stride = [np.empty((0, rates.ndim + 1), np.int64)], max(1, _BLOCK // max(1, rates.size))
    for start in steps[::stride]:
        step, *trial, line = np.nonzero(decide(rates, np.arange(start, min(start + stride, steps.stop))))
        parts.append(np.column_stack([*trial, start + step, line]))
    rows = np.concatenate(parts)
    return rows if rates.ndim == 1 else rows[rows[:, 0].argsort(kind="stable")]
