"""The checked parts of a network."""

import functools
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from workbench.spiking import _drawing as drawing
from workbench.spiking import _limits as limits
from workbench.spiking._drawing import Drawn
from workbench.spiking.plasticity import STDP
from workbench_kernels.spiking.models.altai_lif import AltAILIF
from workbench_kernels.spiking.wiring import Wiring

SYNAPSE_COLUMNS = ("sources", "targets", "weights", "delays", "inhibitory")


@dataclass(frozen=True, eq=False)
class Population:
    size: int
    parameters: dict[str, np.ndarray] = field(repr=False)  # with the initial state; read-only, one value a neuron
    model: type = AltAILIF


@dataclass(frozen=True, eq=False)
class Projection:
    """Synapses onto integer neurons: five read-only arrays, with one value a synapse."""

    pre: str
    post: str
    sources: np.ndarray = field(repr=False)
    targets: np.ndarray = field(repr=False)
    weights: np.ndarray = field(repr=False)
    delays: np.ndarray = field(repr=False)
    inhibitory: np.ndarray = field(repr=False)
    name: str | None = None

    def __len__(self) -> int:
        return self.sources.size

    @functools.cached_property
    def longest_delay(self) -> int:
        return int(limits.compact(self.delays).max())

    @functools.cached_property
    def largest_weight(self) -> int:
        weights = limits.compact(self.weights)
        return max(int(weights.max()), -int(weights.min()))


@dataclass(frozen=True, eq=False)
class FloatProjection:
    """Synapses onto model neurons. What a rule or a distribution gives stays a recipe, and is drawn when read."""

    pre: str
    post: str
    size: int
    given_pairs: Wiring | tuple[np.ndarray, np.ndarray] = field(repr=False)
    given_weights: Drawn | np.ndarray = field(repr=False)
    given_delays: Drawn | np.ndarray = field(repr=False)
    plasticity: STDP | None = None
    name: str | None = None

    def __len__(self) -> int:
        return self.size

    def pairs(self) -> tuple[np.ndarray, np.ndarray]:
        given = self.given_pairs
        return drawing.pairs(given, 0, self.size) if isinstance(given, Wiring) else given

    @property
    def sources(self) -> np.ndarray:
        return self.pairs()[0]

    @property
    def targets(self) -> np.ndarray:
        return self.pairs()[1]

    @property
    def weights(self) -> np.ndarray:
        given = self.given_weights
        return given.values(0, self.size, np.float32) if isinstance(given, Drawn) else given

    @property
    def delays(self) -> np.ndarray:
        """In steps."""
        given = self.given_delays
        return given.values(0, self.size, np.float32).astype(np.int32) if isinstance(given, Drawn) else given

    @property
    def label(self) -> str:
        return f"{self.pre!r} -> {self.post!r}"


class Noise(NamedTuple):
    """Poisson spikes: a population's background, or with no `weights` the spikes of an input."""

    target: str
    key: int
    rates_hz: np.ndarray
    weights: np.ndarray | None
    name: str | None


class Parts(NamedTuple):
    inputs: dict[str, int]
    populations: dict[str, Population]
    projections: list[Projection]
    dt_ms: float | None
    seed: int | None
