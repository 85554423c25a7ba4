"""A user's own activation as the MLP's gate: checking it, and recognising it again when a saved model is opened."""

from typing import NamedTuple

import numpy as np

from workbench import tensor
from workbench._checks import describe
from workbench.device import Device

Activation = tensor.Elementwise
# A saved model holds no code, so an activation is known by its values here. Renaming or tidying it then does no harm.
_PROBES = -9.0, -3.1, -1.2, -0.3, 0.0, 0.2, 0.9, 2.3, 5.0, 11.0
_TOLERANCE = 1e-4  # devices differ in the last bits of exp and tanh


class Gate(NamedTuple):
    """What a saved model says of an activation that is not SiLU."""

    name: str
    values: tuple[float, ...] = ()  # at the probes; unknown if transformers saved the model


def checked(activation: Activation | None) -> Activation | None:
    """None stands for SiLU."""
    if activation is None or activation is tensor.silu:
        return None
    if not isinstance(activation, tensor.Elementwise):
        raise TypeError(f"activation must be a function decorated with @tensor.elementwise, got {describe(activation)}")
    if activation.arrays != 1:
        raise TypeError(f"activation must take one array, but {activation.name} takes {activation.arrays}")
    return activation


def require_derivative(activation: Activation | None) -> None:
    if activation is not None and activation.derivative is None:
        raise TypeError(f"training needs the derivative of {activation.name}: @tensor.elementwise(derivative=...)")


def gate_of(activation: Activation | None, device: Device) -> Gate | None:
    if activation is None:
        return None
    values = tensor.to_numpy(activation(tensor.array(_PROBES, "float32", device)))
    return Gate(activation.name, tuple(np.nan_to_num(values).tolist()))


def differs(saved: Gate | None, activation: Activation | None, device: Device) -> bool:
    """Whether a model is known to have been saved with another activation than this one."""
    if saved is None or (given := gate_of(activation, device)) is None:
        return saved is not None or activation is not None
    is_comparable = len(saved.values) == len(given.values)
    return is_comparable and not np.allclose(saved.values, given.values, _TOLERANCE, _TOLERANCE)
