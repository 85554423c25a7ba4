"""The checked parts of a network."""

import functools
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from workbench.spiking import _limits as limits


@dataclass(frozen=True, eq=False)
class Population:
    size: int
    parameters: dict[str, np.ndarray] = field(repr=False)  # read-only, one value a neuron


@dataclass(frozen=True, eq=False)
class Projection:
    """Five read-only arrays, with one value a synapse."""

    pre: str
    post: str
    sources: np.ndarray = field(repr=False)
    targets: np.ndarray = field(repr=False)
    weights: np.ndarray = field(repr=False)
    delays: np.ndarray = field(repr=False)
    inhibitory: np.ndarray = field(repr=False)

    def __len__(self) -> int:
        return self.sources.size

    @functools.cached_property
    def _longest_delay(self) -> int:
        return int(limits.compact(self.delays).max())

    @functools.cached_property
    def _largest_weight(self) -> int:
        weights = limits.compact(self.weights)
        return max(int(weights.max()), -int(weights.min()))


SYNAPSE_COLUMNS = ("sources", "targets", "weights", "delays", "inhibitory")


class Parts(NamedTuple):
    inputs: dict[str, int]
    populations: dict[str, Population]
    projections: list[Projection]
