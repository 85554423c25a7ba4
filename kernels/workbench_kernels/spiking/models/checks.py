"""What the built-in models share on the host. Each value is one number, or an array with one for each element.

A model's `prepare` refuses what cannot be computed. Its `_check_parameters` refuses what would give nonsense, and is
left out when a checkpoint is read, so that whatever was once saved still opens.
"""

import numpy as np
from numpy.typing import ArrayLike

# A t_ref of a whole number of steps may come out a little above it, above all if it was a float32.
_ROUNDING = 1e-6


def require_positive(**values: float) -> None:
    for name, value in values.items():
        if np.min(value) <= 0:
            raise ValueError(f"{name} must be positive, got {np.min(value):g}")


def require_reset_below(name: str, threshold: ArrayLike, V_reset: float) -> None:
    resets, thresholds = np.broadcast_arrays(V_reset, threshold)
    if (wrong := resets >= thresholds).any():
        raise ValueError(f"V_reset must be below {name}, got {resets[wrong][0]:g} and {thresholds[wrong][0]:g}")


def require_within_bounds(model: str, weight: ArrayLike, low: ArrayLike, high: ArrayLike) -> None:
    """A weight that started outside its bounds would jump to one of them at its first event."""
    weights, lows, highs = np.broadcast_arrays(*(np.asarray(each, np.float32) for each in (weight, low, high)))
    if (wrong := lows > highs).any():
        raise ValueError(f"w_min must be at most w_max, got {lows[wrong][0]:g} and {highs[wrong][0]:g}")
    if (wrong := (weights < lows) | (weights > highs)).any():
        raise ValueError(
            f"the weight {weights[wrong][0]:g} is outside its {model}'s bounds of {lows[wrong][0]:g} to "
            f"{highs[wrong][0]:g}. The bounds have signs, so those of negative weights are negative; Normal takes "
            "low= and high="
        )


def require_stable(dt: float, time_constants: dict[str, ArrayLike]) -> None:
    for name, value in time_constants.items():
        if np.min(value) < dt * (1 - _ROUNDING):
            raise ValueError(
                f"{name} is {np.min(value):g} ms, and Euler's method overshoots in a longer step, such as "
                f"dt_ms={dt:g}; use a shorter dt_ms"
            )


def whole_steps(t_ref: float, dt: float) -> float:
    """Rounded up, as in NEST."""
    if np.min(t_ref) < 0:
        raise ValueError(f"t_ref must be at least 0, got {np.min(t_ref):g}")
    return np.ceil(t_ref / dt * (1 - _ROUNDING))
