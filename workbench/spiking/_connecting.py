"""From the arguments of `Network.connect` to a checked projection."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np

from workbench.spiking import _drawing as drawing
from workbench.spiking import _limits as limits
from workbench.spiking import _seeds as seeds
from workbench.spiking import _values as values
from workbench.spiking._drawing import Drawn
from workbench.spiking._parts import SYNAPSE_COLUMNS, FloatProjection, Projection
from workbench.spiking.distributions import Normal, Uniform
from workbench.spiking.plasticity import STDP
from workbench.spiking.rules import Rule, SparseMatrix
from workbench_kernels.spiking.wiring import Wiring

_CHECKED_DRAWS = 1 << 16  # of a distribution of delays, at once; the simulator checks them all


class Request(NamedTuple):
    pre: str
    post: str
    shape: tuple[int, int]
    rule: Rule | None
    sources: Any
    targets: Any
    weights: Any
    delays: Any
    delays_ms: Any
    inhibitory: Any
    plasticity: STDP | None
    name: str | None
    dt_ms: float | None
    seed: int | None
    earlier: int  # how many projections already join these two ends

    def label(self, column: str) -> str:
        return f"{column} of {self.pre!r} -> {self.post!r}"

    def rule_key(self) -> int:
        own = getattr(self.rule, "seed", None)
        return seeds.key(own, type(self.rule).__name__, self.seed, self.pre, self.post, self.earlier)


def integer_projection(request: Request) -> Projection:
    """With KNP's limits."""
    if request.plasticity is not None or any(isinstance(each, Normal | Uniform) for each in request):
        raise ValueError(
            f"{request.post!r} has AltAILIF neurons, whose synapses are fixed whole numbers. Plasticity, Normal and "
            "Uniform need a model such as spiking.LIF, in a Network(dt_ms=...)"
        )
    (sources, targets), delays = _listed_pairs(request), request.delays
    if request.delays_ms is not None and request.dt_ms is not None:
        label = request.label("delays_ms")
        delays_ms = _for_each_synapse(label, request.delays_ms, request, (sources, targets))
        delays = values.in_steps(label, delays_ms, request.dt_ms, limits.MAX_DELAY)
    given = 0 if (weights := _weights(request)) is None else weights, delays, request.inhibitory
    columns = []
    for column, value, allowed in zip(
        SYNAPSE_COLUMNS[2:], given, (limits.WEIGHT, limits.DELAY, limits.FLAG), strict=True
    ):
        array = _for_each_synapse(request.label(column), value, request, (sources, targets))
        columns.append(limits.one_or_each(request.label(column), array, allowed, sources.size, "synapse"))
    return Projection(request.pre, request.post, sources, targets, *columns, name=request.name)  # type: ignore[arg-type, misc]


def float_projection(request: Request) -> FloatProjection:
    assert request.dt_ms is not None
    recipe = request.rule and request.rule._recipe(*request.shape, request.pre == request.post, request.rule_key())
    pairs, size = recipe or ((listed := _listed_pairs(request)), listed[0].size)

    def column(name: str, value: Any) -> Any:
        if isinstance(value, Normal | Uniform):
            return Drawn.of(value, request.seed, request.label(name), request.earlier)
        needs_pairs = callable(value) or limits.as_array(request.label(name), value).ndim == 2
        both = drawing.pairs(pairs, 0, size) if needs_pairs and isinstance(pairs, Wiring) else pairs
        return _for_each_synapse(request.label(name), value, request, both)

    def each(name: str, array: np.ndarray) -> np.ndarray:
        return limits.spread(request.label(name), array, size, "synapse")

    weights = column("weights", 0 if (given := _weights(request)) is None else given)
    if not isinstance(weights, Drawn):
        weights = each("weights", values.reals(request.label("weights"), weights, np.float32))
    inhibitory = limits.integers(request.label("inhibitory"), column("inhibitory", request.inhibitory), limits.FLAG)
    weights = _signed(weights, each("inhibitory", inhibitory))

    name, step = ("delays", 1.0) if request.delays_ms is None else ("delays_ms", request.dt_ms)
    delays = column(name, request.delays if request.delays_ms is None else request.delays_ms)
    if isinstance(delays, Drawn):
        delays = delays._replace(step=step)
        if (sample := delays.values(0, min(size, _CHECKED_DRAWS), np.float32)).size:
            values.check_delays(request.label(name), sample.min(), sample.max(), request.dt_ms)
    else:
        if request.delays_ms is not None:
            delays = values.in_steps(request.label(name), delays, step, values.MAX_DELAY)
        delays = each(name, limits.integers(request.label(name), delays, values.DELAY))
    return FloatProjection(request.pre, request.post, size, pairs, weights, delays, request.plasticity, request.name)


def _weights(request: Request) -> Any:
    return (
        request.rule.weights if request.weights is None and isinstance(request.rule, SparseMatrix) else request.weights
    )


def _signed(weights: Drawn | np.ndarray, inhibitory: np.ndarray) -> Drawn | np.ndarray:
    flags = limits.compact(inhibitory)
    if not flags.any():
        return weights
    if isinstance(weights, Drawn):
        if flags.all():
            return weights.negated()
        weights = weights.values(0, inhibitory.size, np.float32)
    magnitudes = limits.compact(np.asarray(weights))
    return np.broadcast_to(np.where(flags, -magnitudes, magnitudes), inhibitory.shape)


def _listed_pairs(request: Request) -> tuple[np.ndarray, np.ndarray]:
    given, rule = (request.sources, request.targets), request.rule
    if rule is not None:
        if request.seed is not None and isinstance(getattr(rule, "seed", None), seeds.NotGiven):
            rule = dataclasses.replace(rule, seed=request.rule_key())  # type: ignore[type-var]
        given = rule.pairs(*request.shape, recurrent=request.pre == request.post)
    labels = request.label("sources"), request.label("targets")
    ends = [limits.as_array(label, each) for label, each in zip(labels, given, strict=True)]
    for label, each in zip(labels, ends, strict=True):
        limits.refuse_mask(label, each, "np.flatnonzero gives those of a mask")
    count = _count(request, ends)
    if count > limits.MAX_SYNAPSES:
        raise ValueError(f"a projection holds at most {limits.MAX_SYNAPSES:,} synapses, got {count:,}")
    pre, post = min(request.shape[0], limits.MAX_POPULATION), request.shape[1]
    return (
        limits.one_or_each(labels[0], ends[0], limits.indices_of(pre), count, "synapse"),
        limits.one_or_each(labels[1], ends[1], limits.indices_of(post), count, "synapse"),
    )


def _count(request: Request, ends: list[Any]) -> int:
    """The length of the first column that is a list."""
    others = {name: getattr(request, name) for name in ("weights", "delays", "delays_ms", "inhibitory")}
    for name, value in ({"sources": ends[0], "targets": ends[1]} | others).items():
        is_array = not (value is None or callable(value) or isinstance(value, Normal | Uniform))
        if is_array and (array := limits.as_array(request.label(name), value)).ndim == 1:
            return len(array)
    return 1


def _for_each_synapse(label: str, value: Any, request: Request, pairs: Any) -> Any:
    array = limits.as_array(label, value(*pairs) if callable(value) else value)
    if array.ndim != 2:
        return array
    if array.shape != request.shape:
        raise ValueError(
            f"{label}, as a matrix, must have the shape [pre, post] = {list(request.shape)}, got {list(array.shape)}"
        )
    return limits.on_host(label, array)[pairs[0], pairs[1]]
