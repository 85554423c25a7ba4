"""The scale of each population's fixed-point sums, which is chosen so that none of them can overflow."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from workbench.spiking import _limits as limits
from workbench.spiking import _synapse_values as synapse_values
from workbench.spiking import _values as values
from workbench.spiking._drawing import Drawn
from workbench.spiking._engine.circuit import Circuit
from workbench.spiking._engine.simulation import Changes
from workbench.spiking._parts import Projection
from workbench_kernels.spiking.model import WEIGHT, Model

_SUM_BITS = 62
_LEAST_WEIGHT_BITS = 12
_SAMPLED_WEIGHTS = 4096
_DEFAULT_LIMIT = 1000  # times the largest initial weight


class Scales(NamedTuple):
    quanta: dict[str, float]  # the power of two in which each population's inputs are summed
    limits: dict[Projection, float]  # the most that one synapse delivers


def choose(circuit: Circuit, models: Mapping[Projection, Model], changes: Changes) -> Scales:
    network, found = circuit.network, {}
    most = dict.fromkeys(circuit.populations, 0.0)
    typical: dict[str, list[tuple[str, float]]] = {name: [] for name in circuit.populations}
    for each in circuit.projections:
        given = each.values | changes.get(each, {})
        largest, usual = _magnitudes(given[WEIGHT])
        if each.sends is not None and each.limit is not None:
            largest, usual = largest * each.limit, usual * min(each.limit, 1)
        elif each.plasticity is not None and each.limit is not None:
            largest = each.limit
        elif each.plasticity is not None:
            stated = synapse_values.stated_limit(models[each], given, len(each), network.dt_ms or 0)
            largest, usual = (_DEFAULT_LIMIT * largest, usual) if stated is None else (stated, stated)
        found[each] = largest
        typical[each.post].append((f"the weights of {each.label}", usual))
        most[each.post] += largest * len(each) * (limits.MAX_REPEATS if each.pre in network.inputs else 1)
    for source in network._poisson_sources:
        if source.weights is not None and source.weights.size:
            largest = float(np.abs(limits.compact(source.weights)).max())
            typical[source.target].append(("the weights of its background", largest))
            most[source.target] += largest * 2 * values.MAX_BACKGROUND_MEAN
    return Scales({name: _quantum(name, most[name], typical[name]) for name in most}, found)


def _quantum(population: str, most: float, typical: list[tuple[str, float]]) -> float:
    quantum = 2.0 ** max(math.frexp(most)[1] - _SUM_BITS, np.finfo(np.float32).minexp)
    for what, weight in typical:
        if 0 < weight < quantum * 2**_LEAST_WEIGHT_BITS:
            raise OverflowError(
                f"the weights onto {population!r} could add up to {most:.3g} in a step. A 64-bit accumulator would "
                f"either overflow, or lose {what}, which are near {weight:.3g}; check their units, and any limit="
            )
    return quantum


def _magnitudes(given: Drawn | np.ndarray) -> tuple[float, float]:
    """The largest |weight|, and a typical one."""
    if isinstance(given, Drawn):
        largest = max(abs(float(given.distribution.low)), abs(float(given.distribution.high)))
        return largest, largest
    weights = limits.compact(given)
    sample = np.abs(weights[:: max(1, weights.size // _SAMPLED_WEIGHTS)])
    # A long tail towards zero, as from a Gaussian of the distance, weighs nothing beside the rest.
    typical = float(np.quantile(sample[sample > 0], 0.99, method="lower")) if sample.any() else 0
    return max(float(weights.max()), -float(weights.min())), typical
