"""Connection rules, which choose the pairs of neurons that `Network.connect` joins."""

import numbers
from abc import ABC, abstractmethod
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np

from workbench import _checks as checks
from workbench.spiking import _limits as limits

Pairs = tuple[np.ndarray, np.ndarray]

_BLOCK = 1 << 22  # random numbers drawn at a time


class Rule(ABC):
    @abstractmethod
    def pairs(self, pre: int, post: int, *, recurrent: bool) -> Pairs:
        """The sources and targets between ends of these sizes. `recurrent` says that both are one population."""


@dataclass(frozen=True)
class OneToOne(Rule):
    """Neuron i to neuron i."""

    def pairs(self, pre: int, post: int, *, recurrent: bool) -> Pairs:
        if pre != post:
            raise ValueError(f"OneToOne needs two ends of one size, got {pre:,} and {post:,}")
        return np.arange(pre), np.arange(post)


@dataclass(frozen=True, kw_only=True)
class AllToAll(Rule):
    """Every pair, by source and then target. Give `connect` a [pre, post] matrix as its weights."""

    self_connections: bool = True

    def pairs(self, pre: int, post: int, *, recurrent: bool) -> Pairs:
        skips = recurrent and not self.self_connections
        choices = max(post - skips, 0)
        _check_count(self, pre * choices)
        sources, picks = (
            np.arange(pre, dtype=np.int32).repeat(choices),
            np.tile(np.arange(choices, dtype=np.int32), pre),
        )
        return sources, _past_self(sources, picks, skips)


@dataclass(frozen=True)
class _FixedDegree(Rule):
    degree: int
    _: KW_ONLY
    seed: int = 0
    self_connections: bool = True

    def __post_init__(self) -> None:
        # As a Python integer, because a narrow NumPy one would overflow in the count of synapses.
        object.__setattr__(self, "degree", checks.integer("degree", self.degree, 0, limits.MAX_POPULATION))
        _generator(self.seed)

    def _partners(self, owners: int, others: int, recurrent: bool) -> Pairs:
        skips = recurrent and not self.self_connections
        choices, random = max(others - skips, 0), _generator(self.seed)
        if self.degree > choices:
            raise ValueError(f"{self} needs {self.degree:,} different partners for a neuron, but there are {choices:,}")
        _check_count(self, owners * self.degree)
        picks = np.empty((owners, self.degree), np.int32)
        for block in np.array_split(picks, picks.size // _BLOCK + 1):
            block[:] = _distinct(random, len(block), self.degree, choices)
        own = np.arange(owners, dtype=np.int32).repeat(self.degree)
        return own, _past_self(own, picks.ravel(), skips)


class FixedOutDegree(_FixedDegree):
    """Each source reaches `degree` different targets, chosen at random."""

    def pairs(self, pre: int, post: int, *, recurrent: bool) -> Pairs:
        return self._partners(pre, post, recurrent)


class FixedInDegree(_FixedDegree):
    """Each target hears `degree` different sources, chosen at random."""

    def pairs(self, pre: int, post: int, *, recurrent: bool) -> Pairs:
        targets, sources = self._partners(post, pre, recurrent)
        return sources, targets


@dataclass(frozen=True)
class FixedProbability(Rule):
    """Each pair is joined, independently, with this probability."""

    probability: float
    _: KW_ONLY
    seed: int = 0
    self_connections: bool = True

    def __post_init__(self) -> None:
        if not isinstance(self.probability, numbers.Real) or not 0 <= float(self.probability) <= 1:
            raise ValueError(f"probability must be a number from 0 to 1, got {self.probability!r}")
        object.__setattr__(self, "probability", float(self.probability))
        _generator(self.seed)

    def pairs(self, pre: int, post: int, *, recurrent: bool) -> Pairs:
        skips = recurrent and not self.self_connections
        choices, random = max(post - skips, 0), _generator(self.seed)
        candidates = pre * choices
        _check_count(self, int(candidates * self.probability))
        # The gaps between chosen pairs are geometric, so the work goes with the synapses and not with the pairs.
        draws, last = min(_BLOCK, int(1.1 * candidates * self.probability) + 16), -1
        sources, picks = [np.empty(0, np.int32)], [np.empty(0, np.int32)]
        while self.probability and candidates and last < candidates:
            chosen = last + np.minimum(random.geometric(self.probability, draws), candidates + 1).cumsum()
            last, (rows, columns) = chosen[-1], np.divmod(chosen[chosen < candidates], choices)
            sources.append(rows.astype(np.int32))
            picks.append(columns.astype(np.int32))
        own = np.concatenate(sources)
        return own, _past_self(own, np.concatenate(picks), skips)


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
    def weights(self) -> Any:
        return self._entries.data

    def pairs(self, pre: int, post: int, *, recurrent: bool) -> Pairs:
        if self._entries.shape != (pre, post):
            raise ValueError(f"matrix must have the shape [pre, post] = {[pre, post]}, got {list(self._entries.shape)}")
        return self._entries.row, self._entries.col


def _generator(seed: int) -> np.random.Generator:
    return np.random.default_rng(checks.integer("seed", seed, 0, 2**64 - 1))


def _check_count(rule: Rule, count: int) -> None:
    if count > limits.MAX_SYNAPSES:
        raise ValueError(f"{rule} would make {count:,} synapses; a projection holds at most {limits.MAX_SYNAPSES:,}")


def _past_self(own: np.ndarray, picks: np.ndarray, skips: bool) -> np.ndarray:
    """Indices among the other neurons, as indices among all."""
    return picks + (picks >= own) if skips else picks


def _distinct(random: np.random.Generator, rows: int, count: int, choices: int) -> np.ndarray:
    """Rows of `count` different numbers below `choices`, ascending."""
    if 4 * count >= choices:
        order = random.permuted(np.tile(np.arange(choices, dtype=np.int32), (rows, 1)), axis=1)
        return np.sort(order[:, :count])
    picks = np.sort(random.integers(choices, size=(rows, count), dtype=np.int32))
    while (repeated := picks[:, 1:] == picks[:, :-1]).any():
        picks[:, 1:][repeated] = random.integers(choices, size=repeated.sum())
        changed = repeated.any(axis=1)
        picks[changed] = np.sort(picks[changed])
    return picks
