"""What the built-in models' `prepare` methods share. Each value is one number, or an array with one for each neuron."""

import numpy as np

from workbench_kernels.spiking.wiring import HALF_STEP


def require_positive(**values: float) -> None:
    for name, value in values.items():
        if np.min(value) <= 0:
            raise ValueError(f"{name} must be positive, got {np.min(value):g}")


def whole_steps(t_ref: float, dt: float) -> float:
    if np.min(t_ref) < 0:
        raise ValueError(f"t_ref must be at least 0, got {np.min(t_ref):g}")
    return np.floor(t_ref / dt + HALF_STEP)
