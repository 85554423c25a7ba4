"""A model's values as the 32-bit words in which the kernels keep them."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from workbench.spiking._drawing import stream_key
from workbench_kernels.spiking import random
from workbench_kernels.spiking.model import Model


def split(values: Any, dtype: Any) -> np.ndarray:
    """[B or 1, n or 1, the words of a value]."""
    return np.ascontiguousarray(np.atleast_2d(values), dtype)[..., None].view(np.uint32)


def joined(words: np.ndarray, dtype: Any) -> np.ndarray:
    """The values whose words run along the last axis."""
    return np.ascontiguousarray(words).view(dtype)[..., 0]


def noise_keys(model: Model, network_seed: int, place: Iterable[str | int], part: slice) -> dict[str, np.ndarray]:
    """For each noise, the key of the stream of each of these neurons or synapses."""
    keys = {}
    for name, noise in model.noises.items():
        key = stream_key(None, "noise", network_seed if noise.seed is None else int(noise.seed), *place, name)
        keys[name] = random.bits(key, np.arange(part.start, part.stop))
    return keys
