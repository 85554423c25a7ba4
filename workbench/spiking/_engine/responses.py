"""How a user's model responds to a few inputs. A checkpoint holds no code, so this is how it knows the model again.

The model runs here as plain Python in float64, which needs no compiling. Each step starts from the stored result of
the one before, so a difference in rounding cannot grow, and the same equations written in another way still pass.
"""

import types
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from workbench.spiking import _values as values
from workbench_kernels.spiking.model import CURRENT, Model

ELEMENTS, _STEPS = 24, 64
_TOLERANCE = 1e-6  # relative; the results are stored in float32
POST = "post."  # before the names of what a synapse reads of its target

# The parameters and state of the model's populations, or of the first synapses of its projections. None is empty.
Groups = Sequence[Mapping[str, np.ndarray]]


def record(model: Model, groups: Groups, dt_ms: float) -> np.ndarray:
    """[step, element, the state variables and then the result]. NaN says that there is nothing to compare."""
    results = _respond(model, groups, dt_ms, None)
    is_repeatable = np.array_equal(results, _respond(model, groups, dt_ms, results), equal_nan=True)
    return results if is_repeatable else np.full_like(results, np.nan)


def check(model: Model, groups: Groups, dt_ms: float, stored: np.ndarray) -> None:
    results = _respond(model, groups, dt_ms, stored)
    differs = ~np.isnan(stored) & ~np.isclose(results, stored, rtol=_TOLERANCE, atol=1e-12)
    if differs.any():
        place = tuple(np.argwhere(differs)[0])
        name = [*sorted(model.states), "its result"][place[2]]
        raise ValueError(
            f"it was saved with another {model.name}. From the same state and input, one step of that gave "
            f"{name} = {stored[place]:.7g}, and yours gives {results[place]:.7g}; pass the model as it was then"
        )


def _respond(model: Model, groups: Groups, dt_ms: float, stored: np.ndarray | None) -> np.ndarray:
    # Weights may be in any unit, so the inputs span six decades. NumPy promises never to change RandomState's numbers.
    inputs = np.random.RandomState(0).random_sample((_STEPS, ELEMENTS, model.shape.inputs + 1)) ** 3
    inputs *= np.logspace(-3, 3, ELEMENTS)[:, None]
    inputs[..., 1 : model.shape.inputs : 2] *= -0.3
    draws = np.random.RandomState(1).random_sample((_STEPS, ELEMENTS))
    names = sorted(model.states)
    results = np.empty((_STEPS, ELEMENTS, len(names) + 1), np.float32)
    starts = results if stored is None else stored.reshape(results.shape)
    for element in range(ELEMENTS):
        group = groups[element % len(groups)]
        first = {key: np.asarray(each.flat[each.size * element // ELEMENTS]) for key, each in _whole(group).items()}
        first |= values.prepared(model, "a checkpoint", first, dt_ms)
        state = initial = {key: float(each) for key, each in first.items()}
        for step in range(_STEPS):
            given = state | dict.fromkeys(model.times, step * dt_ms) | _noises(model, draws[step, element])
            with np.errstate(all="ignore"):
                results[step, element] = _step(model, given, names, inputs[step, element].tolist(), dt_ms)
            if not np.isfinite(results[step, element]).all():
                results[step, element] = np.nan
            after = starts[step, element, :-1]
            state = initial if np.isnan(after).any() else initial | dict(zip(names, after.tolist(), strict=True))
    return results


def _whole(group: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    return dict(zip(group, np.broadcast_arrays(*group.values()), strict=True))


def _noises(model: Model, draw: float) -> dict[str, float]:
    """Values that depend on all the numbers of each distribution."""
    return {
        name: mean + deviation * draw + (high - low) * (draw - 0.5) / 8
        for name, (_, _, mean, deviation, low, high) in model.shape.noises
    }


def _step(model: Model, state: dict[str, float], names: list[str], inputs: list[float], dt_ms: float) -> Any:
    """A synapse has a spike arrive, and then its target spikes. The last input is a current, or the time between."""
    element: Any = object.__new__(model.cls)
    vars(element).update(state)
    try:
        if "step" in model.methods:
            if CURRENT in model.parameters:
                vars(element)[CURRENT] += inputs[-1]
            result: Any = bool(element.step(*inputs[:-1], dt_ms))
        else:
            post = types.SimpleNamespace(**{k.removeprefix(POST): v for k, v in state.items() if k.startswith(POST)})
            results = {}
            for name in (each for each in ("on_pre", "on_post") if each in model.methods):
                if "advance" in model.methods:
                    element.advance(inputs[-1])
                results[name] = getattr(element, name)(post)
            result = results["on_pre"] or 0
        return [*(float(getattr(element, name)) for name in names), float(result)]
    except Exception:  # Python raises where compiled code gives an infinity, and such inputs may be far out of range.
        return np.nan
