"""A user's own activation in the MLP: checking it, and recognising it again when a saved model is opened."""

from typing import NamedTuple

import numpy as np

from workbench import tensor
from workbench._checks import describe
from workbench.device import Device

Activation = tensor.Elementwise
# A saved model holds no code, so an activation is known by its values here. Renaming or tidying it then does no harm.
_PROBES = np.array([-9.0, -3.1, -1.2, -0.3, 0.0, 0.2, 0.9, 2.3, 5.0, 11.0])
_TOLERANCE = 1e-4  # devices differ in the last bits of exp and tanh
# transformers stores only a name. Its GELUs differ by up to 5e-4, and any of them serves for another.
_NAMED_TOLERANCE = 1e-3
_GELU = _PROBES / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (_PROBES + 0.044715 * _PROBES**3)))
_NAMED_VALUES = {
    **dict.fromkeys(("gelu", "gelu_new", "gelu_fast", "gelu_pytorch_tanh"), _GELU),
    "relu": np.maximum(_PROBES, 0),
    "relu2": np.maximum(_PROBES, 0) ** 2,
    "mish": _PROBES * np.tanh(np.logaddexp(0, _PROBES)),
}


class SavedActivation(NamedTuple):
    """What a saved model says of an activation that is not SiLU."""

    name: str
    values: tuple[float, ...] = ()  # at the probes; none if transformers saved the model


def checked(activation: Activation | None) -> Activation | None:
    """None stands for SiLU."""
    if activation is None or activation is tensor.silu:
        return None
    if not isinstance(activation, tensor.Elementwise):
        raise TypeError(f"activation must be a function decorated with @tensor.elementwise, got {describe(activation)}")
    if activation.arrays != 1:
        raise TypeError(f"activation must take one array, but {activation.name} takes {activation.arrays}")
    return activation


def as_saved(activation: Activation | None, device: Device) -> SavedActivation | None:
    return None if activation is None else SavedActivation(activation.name, tuple(_values(activation, device).tolist()))


def differs(saved: SavedActivation | None, activation: Activation | None, device: Device) -> bool:
    """Whether a model is known to have been saved with another activation than this one."""
    if saved is None or activation is None:
        return saved is not None or activation is not None
    wanted, tolerance = (
        (saved.values, _TOLERANCE) if saved.values else (_NAMED_VALUES.get(saved.name), _NAMED_TOLERANCE)
    )
    if wanted is None:
        return False
    return len(wanted) != len(_PROBES) or not np.allclose(wanted, _values(activation, device), tolerance, tolerance)


def _values(activation: Activation, device: Device) -> np.ndarray:
    return np.nan_to_num(tensor.to_numpy(activation(tensor.array(_PROBES, "float32", device))))
