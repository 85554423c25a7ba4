"""Checking the numbers that a network is given: its neurons' parameters, rates, weights and delays."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from workbench._checks import FLOAT32_MAX
from workbench.spiking import _limits as limits
from workbench.spiking._drawing import Drawn
from workbench.spiking.distributions import Normal, Uniform
from workbench_kernels.spiking import model as models
from workbench_kernels.spiking.model import Model
from workbench_kernels.spiking.models import AltAILIF
from workbench_kernels.spiking.wiring import HALF_STEP

MAX_DELAY = 1023
DELAY = limits.Range(1, MAX_DELAY, np.int16)
# In a step. An input line's count must stay under limits.MAX_REPEATS, which is 23 standard deviations away.
MAX_INPUT_MEAN, MAX_BACKGROUND_MEAN = 500, 10_000


def reals(name: str, value: Any, dtype: type = np.float64) -> np.ndarray:
    """A read-only copy on the host, of numbers that are finite in float32."""
    whole = limits.on_host(name, value)
    array = limits.compact(whole)
    if array.size and not -FLOAT32_MAX <= float(array.min()) <= float(array.max()) <= FLOAT32_MAX:
        position = np.unravel_index(np.argmin(np.abs(array.astype(float)) <= FLOAT32_MAX), array.shape)
        where = f" at index {', '.join(map(str, position))}" if position else ""
        raise ValueError(f"{name} must be finite in float32, got {array[position]}{where}")
    return np.broadcast_to(array.astype(dtype), whole.shape)


def numbers(model: type, parameter: str, label: str, value: Any) -> np.ndarray:
    """AltAILIF takes whole numbers within KNP's limits, and every other model takes real ones."""
    return limits.integers(label, value, limits.NEURON_RANGES[parameter]) if model is AltAILIF else reals(label, value)


def parameters(
    model: type, population: str, shape: tuple[int, ...], given: Mapping[str, Any], *stream: int
) -> dict[str, np.ndarray]:
    """Parameters and state variables, for `population`, `update` and `set_state` alike.

    `shape` is [neuron], or [trial, neuron] in a batch, where a value that is the same for all trials stays [neuron].
    `stream` is the network's seed, and in a simulator also the step.
    """
    known, checked = models.defaults(model), {}
    for name, value in given.items():
        if name not in known:
            advice = ". Other parameters need another model=, such as spiking.LIF" if model is AltAILIF else ""
            listed = ", ".join(known) or "none"
            raise TypeError(f"{model.__name__} has no parameter or state variable {name!r}; it has {listed}{advice}")
        label = f"{name} of {population!r}"
        array = numbers(model, name, label, _drawn(label, value, shape[-1], *stream))
        is_by_trial = array.ndim == len(shape) == 2 and array.shape in (shape, (shape[0], 1))
        checked[name] = (
            np.broadcast_to(array, shape) if is_by_trial else limits.spread(label, array, shape[-1], "neuron")
        )
    return checked


def for_each_neuron(name: str, value: Any, size: int, seed: int) -> np.ndarray:
    """From one number, one for each, or a distribution."""
    return limits.spread(name, reals(name, _drawn(name, value, size, seed)), size, "neuron")


def _drawn(name: str, value: Any, size: int, seed: int, *place: int) -> Any:
    if not isinstance(value, Normal | Uniform):
        return value
    return Drawn.of(value, seed, name, *place).values(0, size, np.float64)


def rates(name: str, value: Any, size: int, dt_ms: float, most_per_step: int, seed: int) -> np.ndarray:
    rates_hz, highest = for_each_neuron(name, value, size, seed), most_per_step / dt_ms * 1000
    distinct = limits.compact(rates_hz)
    if (outside := distinct[(distinct < 0) | (distinct > highest)]).size:
        raise ValueError(f"{name} must be from 0 to {highest:,.0f} Hz at dt_ms={dt_ms:g}, got {outside[0]:g}")
    return rates_hz


def in_steps(name: str, delays_ms: Any, dt_ms: float, longest: int) -> np.ndarray:
    whole = reals(name, delays_ms)
    steps = np.floor(limits.compact(whole) / dt_ms + HALF_STEP)
    if steps.size:
        check_delays(name, steps.min(), steps.max(), dt_ms, longest)
    return np.broadcast_to(steps, whole.shape)


def check_delays(name: str, shortest: float, longest: float, dt_ms: float, allowed: int = MAX_DELAY) -> None:
    if shortest < 1:
        raise ValueError(
            f"{name} has a delay that rounds to {shortest:.0f} steps, and a spike needs at least one step to arrive. "
            f"At dt_ms={dt_ms:g} the least delay is {dt_ms / 2:g} ms; a distribution takes that as low="
        )
    if longest > allowed:
        raise ValueError(
            f"{name} has a delay of {longest:,.0f} steps; the limit is {allowed:,}, which is {allowed * dt_ms:g} ms"
        )


def prepared(model: Model, label: str, parameters: Mapping[str, np.ndarray], dt_ms: float) -> dict[str, np.ndarray]:
    """The parameters, with the constants that the model's `prepare` works out from them. All broadcast together."""
    given = {name: _shrunk(parameters[name]) for name in model.parameters}
    if model.prepare is None or not all(each.size for each in given.values()):
        return dict.fromkeys(model.constants, np.zeros(())) | given
    shape = np.broadcast_shapes(*(each.shape for each in given.values()))
    try:
        found = _prepare(
            model, {name: each.copy() if each.ndim else float(each) for name, each in given.items()}, dt_ms
        )
    except (TypeError, ValueError):
        if not shape:
            raise
        # It uses `math` or an `if`, which take one number at a time. A fault of its own is raised again below.
        table = np.stack([np.broadcast_to(each, shape).ravel() for each in given.values()], axis=1)
        rows, row_of = np.unique(table, axis=0, return_inverse=True)
        results = [_prepare(model, dict(zip(given, row, strict=True)), dt_ms) for row in rows.tolist()]
        found = {name: np.array([each[name] for each in results])[row_of.reshape(shape)] for name in model.constants}
    return given | {name: reals(f"{name}, which {model.name}.prepare sets for {label},", found[name]) for name in found}


def check_sensible(model: type, parameters: Mapping[str, np.ndarray], dt_ms: float) -> None:
    """The built-in models' own checks of their parameters."""
    if hasattr(model, "_check_parameters") and all(each.size for each in parameters.values()):
        neuron: Any = object.__new__(model)
        vars(neuron).update({name: _shrunk(each) for name, each in parameters.items()})
        with np.errstate(all="ignore"):
            neuron._check_parameters(dt_ms)


def _shrunk(values: np.ndarray) -> np.ndarray:
    """One number, if that is all there is."""
    return np.asarray(values.flat[0]) if values.size and not any(values.strides) else values


def _prepare(model: Model, parameters: dict[str, Any], dt_ms: float) -> dict[str, Any]:
    neuron: Any = object.__new__(model.cls)
    vars(neuron).update(parameters)
    with np.errstate(all="ignore"):
        neuron.prepare(dt_ms)
    if missing := [name for name in model.constants if not hasattr(neuron, name)]:
        raise AttributeError(f"{model.name}.step reads self.{missing[0]}, which {model.name}.prepare did not set")
    return {name: getattr(neuron, name) for name in model.constants}
