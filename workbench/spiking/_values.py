"""Checking the numbers that a network is given: its neurons' parameters, rates, weights and delays."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from workbench._checks import FLOAT32_MAX
from workbench.spiking import _limits as limits
from workbench.spiking._drawing import Drawn
from workbench.spiking.distributions import Normal, Uniform
from workbench_kernels.spiking import model as models
from workbench_kernels.spiking.model import Model
from workbench_kernels.spiking.models import BUILT_IN, AltAILIF
from workbench_kernels.spiking.wiring import HALF_STEP

MAX_DELAY = 1023
DELAY = limits.Range(1, MAX_DELAY, np.int16)
# In a step. An input line's count must stay under limits.MAX_REPEATS, which is 23 standard deviations away.
MAX_INPUT_MEAN, MAX_BACKGROUND_MEAN = 500, 10_000
_FLOAT64_ROUNDING = 1e-15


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
        checked[name] = by_trial(label, numbers(model, name, label, drawn(label, value, shape[-1], *stream)), shape)
    return checked


def by_trial(label: str, array: np.ndarray, shape: tuple[int, ...], each: str = "neuron") -> np.ndarray:
    """`shape` is [n], or [trial, n] in a batch, where a value that is the same for all trials stays [n]."""
    if array.ndim == len(shape) == 2 and array.shape in (shape, (shape[0], 1)):
        return np.broadcast_to(array, shape)
    return limits.spread(label, array, shape[-1], each)


def route(model: type, label: str, to: Any, *, is_graded: bool = False) -> tuple[int, int]:
    """The numbers of the model's inputs that get the positive values and the negative ones."""
    names = models.input_names(model)
    if to is not None:
        number = limits.named(to, {name: i for i, name in enumerate(names)}, f"input of {model.__name__}.step")
        return number, number
    if len(names) == 1 or (len(names) == 2 and not is_graded):
        return 0, len(names) - 1
    raise TypeError(
        f"{label} needs to=, which names an input of {model.__name__}.step: {', '.join(names) or 'it has none'}"
    )


def for_each_neuron(name: str, value: Any, size: int, seed: int) -> np.ndarray:
    """From one number, one for each, or a distribution."""
    return limits.spread(name, reals(name, drawn(name, value, size, seed)), size, "neuron")


def drawn(name: str, value: Any, size: int, seed: int, *place: int | str) -> Any:
    if not isinstance(value, Normal | Uniform):
        return value
    return Drawn.of(value, seed, name, *place).values(0, size, np.float64)


def rates(name: str, value: Any, shape: tuple[int, ...], dt_ms: float, most_per_step: int, seed: int) -> np.ndarray:
    rates_hz, highest = (
        by_trial(name, reals(name, drawn(name, value, shape[-1], seed)), shape),
        most_per_step / dt_ms * 1000,
    )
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
    names = model.read_constants
    if model.prepare is None or not all(each.size for each in given.values()):
        return dict.fromkeys(names, np.zeros(())) | given

    def prepare(element: Any) -> dict[str, Any]:
        element.prepare(dt_ms)
        if missing := [name for name in names if not hasattr(element, name)]:
            raise AttributeError(f"{model.name} reads self.{missing[0]}, which {model.name}.prepare did not set")
        return {name: getattr(element, name) for name in names}

    found = on_each(model.cls, given, prepare)
    return given | {name: reals(f"{name}, which {model.name}.prepare sets for {label},", found[name]) for name in found}


def on_each(model: type, given: Mapping[str, np.ndarray], method: Callable[[Any], dict[str, Any]]) -> dict[str, Any]:
    """What a method on the host gives for the neurons or synapses that have these attributes."""

    def call(attributes: dict[str, Any]) -> dict[str, Any]:
        element: Any = object.__new__(model)
        vars(element).update(attributes)
        with np.errstate(all="ignore"):
            return method(element)

    shape = np.broadcast_shapes(*(each.shape for each in given.values()))
    try:
        return call({name: each.copy() if each.ndim else float(each) for name, each in given.items()})
    except (TypeError, ValueError):
        if not shape:
            raise
    # It uses `math` or an `if`, which take one number at a time. A fault of its own is raised again below.
    table = np.stack([np.broadcast_to(each, shape).ravel() for each in given.values()], axis=1)
    rows, row_of = np.unique(table, axis=0, return_inverse=True)
    results = [call(dict(zip(given, row, strict=True))) for row in rows.tolist()]
    return {name: np.array([each[name] for each in results])[row_of.reshape(shape)] for name in results[0]}


def check_rounding(model: Model, label: str, constants: Mapping[str, np.ndarray]) -> None:
    """A factor of decay that float32 cannot tell from its neighbours would give another time constant."""
    for name in model.read_constants if model.dtype == np.float32 and model.cls not in BUILT_IN else ():
        exact = limits.compact(np.atleast_1d(constants[name]))
        distance = np.abs(exact - 1)
        is_wrong = (np.abs(exact.astype(np.float32) - exact) > 0.01 * distance) & (distance > _FLOAT64_ROUNDING)
        # Among values on both sides of 1, one that is so near it is a coincidence.
        if is_wrong.any() and not exact.min() < 0.99 < 1.01 < exact.max():
            kind = models.NEURON if models.is_model(model.cls) else models.SYNAPSE
            raise ValueError(
                f"{name}, which {model.name}.prepare sets for {label}, is {exact[is_wrong][0]:.12g}, and float32 would "
                f'change its distance from 1 by over 1%; use @spiking.{kind}_model(dtype="float64")'
            )


def check_sensible(model: type, parameters: Mapping[str, np.ndarray], dt_ms: float) -> None:
    """The built-in models' own checks of their parameters."""
    if hasattr(model, "_check_parameters") and all(each.size for each in parameters.values()):
        element: Any = object.__new__(model)
        vars(element).update({name: _shrunk(each) for name, each in parameters.items()})
        with np.errstate(all="ignore"):
            element._check_parameters(dt_ms)


def _shrunk(values: np.ndarray) -> np.ndarray:
    """One number, if that is all there is."""
    return np.asarray(values.flat[0]) if values.size and not any(values.strides) else values
