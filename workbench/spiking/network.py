"""The description of a network: checked as it is built, kept on the host, and independent of any device."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

import numpy as np

from workbench import _checks as checks
from workbench._files import PathLike
from workbench.spiking import _limits as limits
from workbench.spiking._knp import writing
from workbench.spiking._parts import SYNAPSE_COLUMNS, Parts, Population, Projection
from workbench.spiking.rules import Rule, SparseMatrix


class Network:
    """Populations of integer neurons, inputs, and the projections between them. Every array is copied."""

    def __init__(self) -> None:
        self._inputs: dict[str, int] = {}
        self._populations: dict[str, Population] = {}
        self._projections: list[Projection] = []

    @property
    def inputs(self) -> Mapping[str, int]:
        """The number of lines of each input."""
        return MappingProxyType(self._inputs)

    @property
    def populations(self) -> Mapping[str, Population]:
        return MappingProxyType(self._populations)

    @property
    def projections(self) -> tuple[Projection, ...]:
        return tuple(self._projections)

    def __repr__(self) -> str:
        sizes = {name: each.size for name, each in self._populations.items()}
        return f"<Network: inputs {self._inputs}, populations {sizes}, {sum(map(len, self._projections)):,} synapses>"

    def __copy__(self) -> "Network":
        """Shares the arrays, which never change."""
        twin = object.__new__(type(self))
        twin.__dict__.update(self.__dict__)
        twin._inputs, twin._populations = dict(self._inputs), dict(self._populations)
        twin._projections = list(self._projections)
        return twin

    def input(self, name: str, size: int) -> None:
        """Add `size` numbered lines, on which `Simulator.run` takes spikes."""
        self._check_new(name)
        self._inputs[name] = checks.integer(f"size of input {name!r}", size, 0, limits.MAX_INDEX)

    def population(
        self,
        name: str,
        size: int,
        *,
        threshold: Any = 1,
        negative_threshold: Any = 30_000,
        leak: Any = 0,
        reset_value: Any = 0,
        potential: Any = 0,
        is_diff: Any = False,
        is_reset: Any = True,
        leak_rev: Any = True,
        saturate: Any = True,
        do_not_save: Any = False,
        activity_time: Any = 0,
        pre_impact_potential: Any = 0,
        additional_threshold: Any = 0,
        model: str = "AltAILIF",
    ) -> None:
        """Add `size` neurons. Each parameter is one value for all, or one for each neuron.

        `leak` is added at every step, so decay is negative. `negative_threshold` is a magnitude. KNP's learning rules
        use `additional_threshold`, which must be 0 here.
        """
        given = locals()
        self._check_new(name)
        _check_model(model, limits.NEURON_MODELS, "neuron")
        size = checks.integer(f"size of population {name!r}", size, 0, limits.MAX_POPULATION)
        limits.integers(f"additional_threshold of {name!r}", additional_threshold, limits.Range(0, 0, np.int8))
        self._populations[name] = Population(
            size, _checked(name, size, {key: given[key] for key in limits.NEURON_RANGES})
        )

    def update(self, population: str, **parameters: Any) -> None:
        """Change some of a population's parameters and keep its connections. Existing simulators do not notice."""
        old = limits.named(population, self._populations, "population")
        if unknown := [key for key in parameters if key not in limits.NEURON_RANGES]:
            raise TypeError(f"{unknown[0]!r} is not a neuron's parameter; they are {', '.join(limits.NEURON_RANGES)}")
        self._populations[population] = Population(
            old.size, old.parameters | _checked(population, old.size, parameters)
        )

    def connect(
        self,
        pre: str,
        post: str,
        *,
        sources: Any = None,
        targets: Any = None,
        weights: Any = None,
        delays: Any = 1,
        inhibitory: Any = False,
        rule: Rule | None = None,
        model: str = "DeltaSynapse",
    ) -> None:
        """Add synapses from an input or a population to a population: by `sources` and `targets`, or by a `rule`.

        `weights` (0 unless given), `delays` and `inhibitory` are each one value for all, one for each synapse, a
        [pre, post] matrix, or a function from the arrays of sources and targets to one of those.
        """
        _check_model(model, limits.SYNAPSE_MODELS, "synapse")
        sizes = self._inputs | {name: each.size for name, each in self._populations.items()}
        shape = (
            limits.named(pre, sizes, "input or population"),
            limits.named(post, self._populations, "population").size,
        )
        if rule is not None:
            if not isinstance(rule, Rule):
                raise TypeError(f"rule must be like spiking.FixedInDegree(100) or spiking.AllToAll(), got {rule!r}")
            if sources is not None or targets is not None:
                raise TypeError("connect takes either rule= or sources= and targets=, not both")
            sources, targets = rule.pairs(*shape, recurrent=pre == post)
            if weights is None and isinstance(rule, SparseMatrix):
                weights = rule.weights
        elif sources is None or targets is None:
            raise TypeError("connect needs both sources= and targets=, or a rule= such as spiking.AllToAll()")

        names = [f"{column} of {pre!r} -> {post!r}" for column in SYNAPSE_COLUMNS]
        given = sources, targets, 0 if weights is None else weights, delays, inhibitory
        values = [
            value if callable(value) and name not in names[:2] else limits.as_array(name, value)
            for name, value in zip(names, given, strict=True)
        ]
        for name, value in zip(names[:2], values, strict=False):
            limits.refuse_mask(name, value, "np.flatnonzero gives those of a mask")
        count = next((len(value) for value in values if not callable(value) and value.ndim == 1), 1)
        if count > limits.MAX_SYNAPSES:
            raise ValueError(f"a projection holds at most {limits.MAX_SYNAPSES:,} synapses, got {count:,}")
        ranges = limits.indices_of(min(shape[0], limits.MAX_POPULATION)), limits.indices_of(shape[1])
        columns: list[np.ndarray] = []
        for name, value, allowed in zip(
            names, values, (*ranges, limits.WEIGHT, limits.DELAY, limits.FLAG), strict=True
        ):
            if len(columns) >= 2:
                value = _for_each_synapse(name, value, columns[0], columns[1], shape)
            columns.append(limits.one_or_each(name, value, allowed, count, "synapse"))
        self._projections.append(Projection(pre, post, *columns))

    def save(self, folder: PathLike) -> None:
        """Write KNP's network files, and a `workbench.json` with what they cannot hold."""
        writing.save(Parts(self._inputs, self._populations, self._projections), folder)

    def _check_new(self, name: Any) -> None:
        if not isinstance(name, str):
            raise TypeError(f"name must be a string, got {name!r}")
        if not name or name in self._inputs or name in self._populations:
            raise ValueError(f"name must be new and not empty; {name!r} is {'already taken' if name else 'empty'}")


def _check_model(model: Any, supported: tuple[str, ...], kind: str) -> None:
    if model not in supported:
        raise ValueError(f"the {kind} model {model!r} is not supported; model must be {' or '.join(supported)}")


def _checked(name: str, size: int, parameters: Mapping[str, Any]) -> dict[str, np.ndarray]:
    return {
        key: limits.one_or_each(f"{key} of {name!r}", value, limits.NEURON_RANGES[key], size, "neuron")
        for key, value in parameters.items()
    }


def _for_each_synapse(name: str, value: Any, sources: np.ndarray, targets: np.ndarray, shape: tuple[int, int]) -> Any:
    array = limits.as_array(name, value(sources, targets)) if callable(value) else value
    if array.ndim != 2:
        return array
    if array.shape != shape:
        raise ValueError(
            f"{name}, as a matrix, must have the shape [pre, post] = {list(shape)}, got {list(array.shape)}"
        )
    return limits.on_host(name, array)[sources, targets]
