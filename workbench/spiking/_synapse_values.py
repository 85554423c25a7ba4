"""The parameters and state of a projection's synapses, which may be too many to hold on the host at once."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from workbench import _checks as checks
from workbench.spiking import _values as values
from workbench.spiking._drawing import Drawn
from workbench_kernels.spiking.model import WEIGHT, Model

PIECE_SYNAPSES = 1 << 22

# Each is a recipe, or an array [M] or [B, M] whose last axis may also have the length 1 or be broadcast.
Given = Mapping[str, Any]


def shrunk(value: Any) -> Any:
    """With one element in place of a last axis that only repeats it."""
    if isinstance(value, Drawn):
        return value
    array = np.atleast_1d(value)
    return array[..., :1] if array.strides[-1] == 0 else array


def varies(given: Given) -> bool:
    return any(isinstance(each, Drawn) or shrunk(each).shape[-1] > 1 for each in given.values())


def pieces(given: Given, size: int) -> Iterator[tuple[slice, dict[str, np.ndarray]]]:
    """The values of some synapses at a time. All come in one piece if they are alike."""
    length = PIECE_SYNAPSES if varies(given) else max(size, 1)
    for first in range(0, size, length):
        part = slice(first, min(first + length, size))
        yield part, {name: piece(each, part) for name, each in given.items()}


def piece(value: Any, part: slice) -> np.ndarray:
    if isinstance(value, Drawn):
        return value.values(part.start, part.stop - part.start, np.float64)
    array = shrunk(value)
    if array.shape[-1] > 1:
        return array[..., part]
    return array.reshape(()) if array.size == 1 else array


def parameters_of(model: Model, given: Given) -> Given:
    return {name: given[name] for name in model.parameters}


def check_sensible(model: Model, label: str, given: Given, size: int, dt_ms: float) -> None:
    """As `values.check_sensible`, and it also runs `prepare`."""
    for _, part in pieces(parameters_of(model, given), size):
        values.check_rounding(model, label, values.prepared(model, label, part, dt_ms))
    if not hasattr(model.cls, "_check_parameters"):
        return

    def check(tried: Given) -> None:
        for _, part in pieces(tried, size):
            values.check_sensible(model.cls, part, dt_ms)

    if isinstance(weights := given[WEIGHT], Drawn):
        with contextlib.suppress(ValueError):  # if the least and the greatest possible weights pass, none is drawn
            return check({**given, WEIGHT: np.array([[weights.distribution.low], [weights.distribution.high]])})
    return check(given)


def stated_limit(model: Model, given: Given, size: int, dt_ms: float) -> float | None:
    """What the model's own `limit` says, if it has one."""
    if not hasattr(model.cls, "limit"):
        return None
    found = 0.0
    for _, part in pieces(parameters_of(model, given), size):
        constants = values.prepared(model.also_read(model.constants), model.name, part, dt_ms)
        limits = values.on_each(model.cls, constants, lambda synapse: {"limit": synapse.limit()})["limit"]
        found = max(found, checks.real(f"what {model.name}.limit returns", float(np.max(limits)), 0))
    return found
