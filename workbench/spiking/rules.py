"""Connection rules, which choose the pairs of neurons that `Network.connect` joins."""

import numbers
from abc import ABC, abstractmethod
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np

from workbench import _checks as checks
from workbench.spiking import _limits as limits
from workbench.spiking._drawing import DrawnPairs, ListedPairs, Pairs
from workbench_kernels.spiking import wiring
from workbench_kernels.spiking.wiring import Wiring


class Rule(ABC):
    seed: int | None = None

    @abstractmethod
    def pairs(self, pre: int, post: int, *, recurrent: bool, key: int) -> Pairs:
        """The pairs between ends of these sizes, which are one population if `recurrent`. `key` is a random stream."""


@dataclass(frozen=True)
class OneToOne(Rule):
    """Neuron i to neuron i."""

    def pairs(self, pre: int, post: int, *, recurrent: bool, key: int) -> Pairs:
        if pre != post:
            raise ValueError(f"OneToOne needs two ends of one size, got {pre:,} and {post:,}")
        return ListedPairs(np.arange(pre), np.arange(post))


@dataclass(frozen=True, kw_only=True)
class AllToAll(Rule):
    """Every pair, by source and then target. Give `connect` a [pre, post] matrix as its weights.

    Without `self_connections`, no neuron of a population that is joined to itself reaches itself.
    """

    self_connections: bool = True

    def pairs(self, pre: int, post: int, *, recurrent: bool, key: int) -> Pairs:
        skips_self = recurrent and not self.self_connections
        return recipe(wiring.ALL_TO_ALL, key, (pre, post), pre * max(post - skips_self, 0), skips_self)


@dataclass(frozen=True)
class _RandomRule(Rule):
    _: KW_ONLY
    seed: int | None = None
    self_connections: bool = True

    def __post_init__(self) -> None:
        limits.seed(self.seed)


@dataclass(frozen=True)
class FixedTotal(_RandomRule):
    """`total` synapses, whose sources and targets are drawn evenly and independently, so a pair may repeat.

    Without a `seed`, the rule gets a stream from the network's. `self_connections` is as in `AllToAll`.
    """

    total: int

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "total", checks.integer("total", self.total, 0, limits.MAX_SYNAPSES))

    def pairs(self, pre: int, post: int, *, recurrent: bool, key: int) -> Pairs:
        return recipe(wiring.FIXED_TOTAL, key, (pre, post), self.total, recurrent and not self.self_connections)


@dataclass(frozen=True)
class _FixedDegree(_RandomRule):
    degree: int

    def __post_init__(self) -> None:
        super().__post_init__()
        # As a Python integer, because a narrow NumPy one would overflow in the count of synapses.
        object.__setattr__(self, "degree", checks.integer("degree", self.degree, 0, limits.MAX_POPULATION))


class FixedOutDegree(_FixedDegree):
    """Each source reaches `degree` different targets, chosen at random.

    Without a `seed`, the rule gets a stream from the network's. `self_connections` is as in `AllToAll`.
    """

    def pairs(self, pre: int, post: int, *, recurrent: bool, key: int) -> Pairs:
        skips_self = recurrent and not self.self_connections
        return recipe(wiring.FIXED_OUT_DEGREE, key, (pre, post), pre * self.degree, skips_self, self.degree)


class FixedInDegree(_FixedDegree):
    """Each target has `degree` different sources, chosen at random.

    Without a `seed`, the rule gets a stream from the network's. `self_connections` is as in `AllToAll`.
    """

    def pairs(self, pre: int, post: int, *, recurrent: bool, key: int) -> Pairs:
        skips_self = recurrent and not self.self_connections
        return recipe(wiring.FIXED_IN_DEGREE, key, (pre, post), post * self.degree, skips_self, self.degree)


@dataclass(frozen=True)
class FixedProbability(_RandomRule):
    """Each pair is joined, independently, with this `probability`.

    Without a `seed`, the rule gets a stream from the network's. `self_connections` is as in `AllToAll`.
    """

    probability: float

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.probability, numbers.Real) or not 0 <= float(self.probability) <= 1:
            raise ValueError(f"probability must be a number from 0 to 1, got {self.probability!r}")
        object.__setattr__(self, "probability", float(self.probability))

    def pairs(self, pre: int, post: int, *, recurrent: bool, key: int) -> Pairs:
        """Each source gets a binomial number of different targets. NumPy promises never to change RandomState's."""
        skips_self = recurrent and not self.self_connections
        limits.check_synapse_count(int(pre * post * self.probability))
        degrees = np.random.RandomState(divmod(key, 2**32)).binomial(max(post - skips_self, 0), self.probability, pre)
        ends = degrees.cumsum(dtype=np.int64)
        return recipe(wiring.LISTED_OUT_DEGREES, key, (pre, post), int(ends[-1]) if pre else 0, skips_self, ends=ends)


class SparseMatrix(Rule):
    """A synapse for each stored entry of a SciPy sparse [pre, post] matrix. The entries are the default weights."""

    def __init__(self, matrix: Any) -> None:
        if not hasattr(matrix, "tocoo"):
            kind = type(matrix).__name__
            raise TypeError(
                f"matrix must be a SciPy sparse matrix, got {kind}; a dense one is the weights of AllToAll()"
            )
        self._entries = matrix.tocoo()

    @property
    def weights(self) -> np.ndarray:
        """The stored entries, in the order of the pairs."""
        return self._entries.data

    def pairs(self, pre: int, post: int, *, recurrent: bool, key: int) -> Pairs:
        if self._entries.shape != (pre, post):
            raise ValueError(f"matrix must have the shape [pre, post] = {[pre, post]}, got {list(self._entries.shape)}")
        return ListedPairs(self._entries.row, self._entries.col)


def recipe(
    kind: int, key: int, shape: tuple[int, int], size: int, skips_self: bool, degree: int = 0, ends: Any = ()
) -> DrawnPairs:
    """For a rule or a checkpoint. Kernels trust a recipe, so one that would draw outside its two ends is refused."""
    limits.check_synapse_count(size)
    owners, others = shape[::-1] if kind == wiring.FIXED_IN_DEGREE else shape
    choices, ends = max(0, others - bool(skips_self)), np.array(ends, np.int64)
    degrees = np.diff(ends, prepend=0)
    if (most := max(degree, int(degrees.max(initial=0)))) > choices:
        raise ValueError(f"the rule needs {most:,} different partners for a neuron, but there are {choices:,}")
    if size and not owners * choices:
        raise ValueError(f"the rule has no pair to choose between ends of {shape[0]:,} and {shape[1]:,} neurons")
    fits = {
        wiring.ALL_TO_ALL: size == owners * choices,
        wiring.FIXED_TOTAL: True,
        wiring.FIXED_OUT_DEGREE: size == owners * degree,
        wiring.FIXED_IN_DEGREE: size == owners * degree,
        wiring.LISTED_OUT_DEGREES: (ends.size, degrees.sum()) == (owners, size) and (degrees >= 0).all(),
    }
    if not fits.get(kind):
        raise ValueError("a projection's rule does not fit its populations")
    sizes = map(np.int64, (owners, choices, degree))
    return DrawnPairs(Wiring._make([np.int32(kind), np.uint64(key), *sizes, np.bool_(skips_self), ends]), size)
