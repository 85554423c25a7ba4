"""What a decoder is asked for."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from workbench._checks import integer, real

_LEAST_PENALTY = 1e-3


class Sampling(NamedTuple):
    temperature: float = 0.0
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float = 1.0


class Request(NamedTuple):
    prompts: Sequence[np.ndarray]
    new_tokens: int
    seeds: np.ndarray
    sampling: Sampling

    @property
    def positions(self) -> int:
        return max(map(len, self.prompts)) + self.new_tokens


def checked_sampling(
    temperature: float | None, top_k: int | None, top_p: float | None, min_p: float | None, repetition_penalty: float
) -> Sampling:
    if temperature is None:
        temperature = 0.0 if top_k is None and top_p is None and min_p is None else 1.0
    return Sampling(
        real("temperature", temperature, 0),
        None if top_k is None else integer("top_k", top_k, 1),
        None if top_p is None else real("top_p", top_p, 0, 1),
        None if min_p is None else real("min_p", min_p, 0, 1),
        real("repetition_penalty", repetition_penalty, _LEAST_PENALTY, 1 / _LEAST_PENALTY),
    )
