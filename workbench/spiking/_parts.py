"""The checked parts of a network. Their arrays are read-only."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from workbench.spiking._drawing import Drawn, Pairs
from workbench_kernels.spiking.model import WEIGHT


@dataclass(frozen=True, eq=False)
class Population:
    size: int
    parameters: dict[str, np.ndarray] = field(repr=False)  # with the initial state; one value for each neuron
    model: type


@dataclass(frozen=True, eq=False)
class Projection:
    """The synapses of one `connect`. What a rule or a distribution gives stays a recipe, and is drawn when read."""

    pre: str
    post: str
    pairs: Pairs = field(repr=False)
    given_weights: Drawn | np.ndarray = field(repr=False)
    given_delays: Drawn | np.ndarray = field(repr=False)
    # KNP's files keep this flag apart from the weight. With any other model, the weight already has its sign.
    inhibitory: np.ndarray = field(repr=False)
    plasticity: Any  # None, or an instance of a synapse model whose values are numbers, read-only arrays or recipes
    name: str | None
    to: str | None
    sends: str | None
    limit: float | None
    inputs: tuple[int, int] = field(repr=False)  # those of the target's that get positive values and negative ones
    earlier: int = field(repr=False)  # how many projections already joined these two ends

    def __len__(self) -> int:
        return self.pairs.size

    @property
    def sources(self) -> np.ndarray:
        return self.pairs.listed().sources

    @property
    def targets(self) -> np.ndarray:
        return self.pairs.listed().targets

    @property
    def weights(self) -> np.ndarray:
        given = self.given_weights
        return given.values(0, len(self), np.float32) if isinstance(given, Drawn) else given

    @property
    def delays(self) -> np.ndarray:
        """In steps."""
        given = self.given_delays
        return given.values(0, len(self), np.float32).astype(np.int32) if isinstance(given, Drawn) else given

    @property
    def label(self) -> str:
        return f"{self.pre!r} -> {self.post!r}"

    @property
    def values(self) -> dict[str, Any]:
        """The weights, with the parameters and the other state variables of the model."""
        return {WEIGHT: self.given_weights, **({} if self.plasticity is None else vars(self.plasticity))}

    @property
    def place(self) -> tuple[str | int, ...]:
        """What sets its random streams apart from others."""
        return (self.pre, self.post, self.earlier) if self.name is None else ("projection", self.name)

    def pieces(self, most: int) -> list[tuple[int, int]]:
        """The first synapse and the length of each piece, for working through a large projection."""
        return [(first, min(most, len(self) - first)) for first in range(0, len(self), most)]


class PoissonSource(NamedTuple):
    """A population's background or, with no `weights`, the spikes of an input."""

    target: str
    key: int
    rates_hz: np.ndarray
    weights: np.ndarray | None
    name: str | None
    to: str | None = None
    inputs: tuple[int, int] = (0, 0)  # as in a projection


class Parts(NamedTuple):
    inputs: dict[str, int]
    populations: dict[str, Population]
    projections: list[Projection]
    dt_ms: float | None
    seed: int
