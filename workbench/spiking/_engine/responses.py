"""How a user's model responds to a few inputs. A checkpoint holds no code, so this is how it knows the model again.

The model runs here as plain Python in float64, which needs no compiling. Each step starts from the stored result of
the one before, so a difference in rounding cannot grow, and the same equations written in another way still pass.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from workbench.spiking import _values as values
from workbench_kernels.spiking.model import CURRENT, Model

_NEURONS, _STEPS = 24, 64
_TOLERANCE = 1e-6  # relative; the results are stored in float32

Populations = Sequence[Mapping[str, np.ndarray]]  # the parameters and state of the model's populations, none empty


def record(model: Model, populations: Populations, dt_ms: float) -> np.ndarray:
    """[step, neuron, the state variables and then whether it fired]. NaN says that there is nothing to compare."""
    results = _respond(model, populations, dt_ms, None)
    is_repeatable = np.array_equal(results, _respond(model, populations, dt_ms, results), equal_nan=True)
    return results if is_repeatable else np.full_like(results, np.nan)


def check(model: Model, populations: Populations, dt_ms: float, stored: np.ndarray) -> None:
    results = _respond(model, populations, dt_ms, stored)
    differs = ~np.isnan(stored) & ~np.isclose(results, stored, rtol=_TOLERANCE, atol=1e-12)
    if differs.any():
        place = tuple(np.argwhere(differs)[0])
        name = [*sorted(model.states), "spikes"][place[2]]
        raise ValueError(
            f"it was saved with another {model.name}. From the same state and input, one step of that gave "
            f"{name} = {stored[place]:.7g}, and yours gives {results[place]:.7g}; pass the model as it was then"
        )


def _respond(model: Model, populations: Populations, dt_ms: float, stored: np.ndarray | None) -> np.ndarray:
    # Weights may be in any unit, so the inputs span six decades. NumPy promises never to change RandomState's numbers.
    inputs = np.random.RandomState(0).random_sample((_STEPS, _NEURONS, 3)) ** 3 * [1, -0.3, 1]
    inputs *= np.logspace(-3, 3, _NEURONS)[:, None]
    names = sorted(model.states)
    results = np.empty((_STEPS, _NEURONS, len(names) + 1), np.float32)
    starts = results if stored is None else stored.reshape(results.shape)
    for neuron in range(_NEURONS):
        population = populations[neuron % len(populations)]
        first = {key: np.asarray(each.flat[each.size * neuron // _NEURONS]) for key, each in _whole(population).items()}
        first |= values.prepared(model, "a checkpoint", first, dt_ms)
        state = initial = {key: float(each) for key, each in first.items()}
        for step in range(_STEPS):
            with np.errstate(all="ignore"):
                results[step, neuron] = _step(model, state, names, inputs[step, neuron].tolist(), dt_ms)
            if not np.isfinite(results[step, neuron]).all():
                results[step, neuron] = np.nan
            after = starts[step, neuron, :-1]
            state = initial if np.isnan(after).any() else initial | dict(zip(names, after.tolist(), strict=True))
    return results


def _whole(population: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    return dict(zip(population, np.broadcast_arrays(*population.values()), strict=True))


def _step(model: Model, state: dict[str, float], names: list[str], inputs: list[float], dt_ms: float) -> Any:
    excitation, inhibition, current = inputs
    neuron: Any = object.__new__(model.cls)
    vars(neuron).update(state)
    if CURRENT in model.parameters:
        vars(neuron)[CURRENT] += current
    try:
        fires = model.step(neuron, excitation, inhibition, dt_ms)
        return [*(float(getattr(neuron, name)) for name in names), bool(fires)]
    except Exception:  # Python raises where compiled code gives an infinity, and such inputs may be far out of range.
        return np.nan
