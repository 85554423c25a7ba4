"""The description of a network: checked as it is built, kept on the host, and independent of any device."""

import dataclasses
import warnings
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

from workbench import _checks as checks
from workbench._files import PathLike
from workbench.spiking import _connecting as connecting
from workbench.spiking import _limits as limits
from workbench.spiking import _seeds as seeds
from workbench.spiking import _values as values
from workbench.spiking._knp import writing
from workbench.spiking._parts import FloatProjection, Noise, Parts, Population, Projection
from workbench.spiking._seeds import NotGiven
from workbench.spiking.plasticity import STDP
from workbench.spiking.rules import Rule, SparseMatrix
from workbench_kernels.spiking import model as models
from workbench_kernels.spiking.models.altai_lif import AltAILIF

_ZERO, _ONE, _OFF, _ON, _FLOOR = NotGiven(0), NotGiven(1), NotGiven(False), NotGiven(True), NotGiven(30_000)


class Network:
    """Populations of neurons, inputs, and the projections between them. Every array is copied.

    Args:
        dt_ms: The length of a step. Neuron models such as `LIF` need it. KNP's integer neuron counts only in steps.
        seed: Each rule, distribution and Poisson source without a seed of its own gets a separate stream from this one.

    >>> net = spiking.Network(dt_ms=0.1, seed=1)
    >>> net.population("e", 100, model=spiking.LIF, v=spiking.Uniform(-70, -55))
    >>> net.background("e", rate_hz=8000, weight=30)
    >>> net.connect("e", "e", rule=spiking.FixedInDegree(10), weights=20, delays_ms=1.5)
    >>> net
    <Network: inputs {}, populations {'e': 100}, 1,000 synapses>
    """

    # Networks that an earlier version pickled lack these.
    _dt_ms: float | None = None
    _seed: int | None = None
    _noise: tuple[Noise, ...] = ()
    _unseeded: tuple[tuple[Rule, tuple[int, int]], ...] = ()

    def __init__(self, *, dt_ms: float | None = None, seed: int | None = None) -> None:
        self._dt_ms = None if dt_ms is None else checks.positive("dt_ms", dt_ms)
        self._seed = seeds.checked(0 if seed is None and dt_ms is not None else seed)
        self._inputs: dict[str, int] = {}
        self._populations: dict[str, Population] = {}
        self._projections: list[Any] = []

    @property
    def dt_ms(self) -> float | None:
        """The length of a step, if it was given."""
        return self._dt_ms

    @property
    def seed(self) -> int | None:
        """Where random numbers come from. It is 0 by default in a network with `dt_ms`."""
        return self._seed

    @property
    def inputs(self) -> Mapping[str, int]:
        """The number of lines of each input."""
        return MappingProxyType(self._inputs)

    @property
    def populations(self) -> Mapping[str, Population]:
        """Each population's `size`, `model` and `parameters`, which have one value for each neuron."""
        return MappingProxyType(self._populations)

    @property
    def projections(self) -> tuple[Projection | FloatProjection, ...]:
        """In the order of `connect`. Each has `pre`, `post`, `name`, `sources`, `targets`, `weights` and `delays`."""
        return tuple(self._projections)

    @property
    def _is_integer(self) -> bool:
        first = next(iter(self._populations.values()), None)
        return self._dt_ms is None if first is None else first.model is AltAILIF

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

    def input(self, name: str, size: int, *, rate_hz: Any = None, seed: int | None = None) -> None:
        """Add `size` numbered lines, on which `Simulator.run` takes spikes.

        With `rate_hz` (one rate, one for each line, or a distribution), the lines instead carry Poisson spikes, which
        are drawn on the device from `seed` or else from the network's.
        """
        self._check_new(name)
        most = limits.MAX_INDEX if rate_hz is None else limits.MAX_POPULATION
        size = checks.integer(f"size of input {name!r}", size, 0, most)
        if rate_hz is not None:
            dt_ms = self._dt_for_models("a Poisson input", "; spiking.poisson_spikes makes input for AltAILIF")
            rates = values.rates(f"rate_hz of {name!r}", rate_hz, size, dt_ms, values.MAX_INPUT_MEAN, self._seed)
            self._noise += (Noise(name, seeds.key(seed, "input", self._seed, name), rates, None, name),)
        self._inputs[name] = size

    def population(
        self,
        name: str,
        size: int,
        *,
        threshold: Any = _ONE,
        negative_threshold: Any = _FLOOR,
        leak: Any = _ZERO,
        reset_value: Any = _ZERO,
        potential: Any = _ZERO,
        is_diff: Any = _OFF,
        is_reset: Any = _ON,
        leak_rev: Any = _ON,
        saturate: Any = _ON,
        do_not_save: Any = _OFF,
        activity_time: Any = _ZERO,
        pre_impact_potential: Any = _ZERO,
        additional_threshold: Any = _ZERO,
        model: str | type = "AltAILIF",
        **parameters: Any,
    ) -> None:
        """Add `size` neurons of a `model`: `LIF`, `ConductanceLIF`, `Izhikevich`, `AdEx` or your own `neuron_model`.

        The other keywords are the model's parameters and initial state. Each is one value for all, one for each neuron,
        or a distribution. Those listed in the signature belong to the default model, which `AltAILIF` describes.
        """
        named = {
            key: value for key, value in locals().items() if key in (*limits.NEURON_RANGES, "additional_threshold")
        }
        self._check_new(name)
        size = checks.integer(f"size of population {name!r}", size, 0, limits.MAX_POPULATION)
        chosen = self._model(model)
        if chosen is AltAILIF:
            label = f"additional_threshold of {name!r}"
            limits.integers(label, named.pop("additional_threshold"), limits.Range(0, 0, bool))
            given = named | parameters
        else:
            found = models.describe(chosen)
            given = found.parameters | found.states | parameters
            given |= {key: value for key, value in named.items() if not isinstance(value, NotGiven)}
            if missing := [key for key, value in given.items() if value is None]:
                raise TypeError(f"{found.name} has no default for {missing[0]}, so population {name!r} needs a value")
        self._populations[name] = self._changed(name, Population(size, {}, chosen), given)

    def update(self, population: str, **parameters: Any) -> None:
        """Change some of a population's `parameters` and keep its connections. Existing simulators do not notice."""
        old = limits.named(population, self._populations, "population")
        self._populations[population] = self._changed(population, old, parameters)

    def background(
        self, population: str, *, rate_hz: Any, weight: Any, seed: int | None = None, name: str | None = None
    ) -> None:
        """Give each neuron of a population its own Poisson spikes, which are drawn on the device.

        `rate_hz` is the total rate onto one neuron. It and `weight` are each one value, one for each neuron, or a
        distribution. With a `name`, `Simulator.set_state(name, rate_hz=...)` changes the rate between runs.
        """
        size = limits.named(population, self._populations, "population").size
        dt_ms = self._dt_for_models("a background")
        if name is not None:
            self._check_new(name)
        number = sum(each.target == population for each in self._noise)
        label = f"background {number} of {population!r}" if number else f"the background of {population!r}"
        rates = values.rates(f"rate_hz of {label}", rate_hz, size, dt_ms, values.MAX_BACKGROUND_MEAN, self._seed)
        weights = values.for_each_neuron(f"weight of {label}", weight, size, self._seed)
        self._noise += (Noise(population, seeds.key(seed, "background", self._seed, label), rates, weights, name),)

    def connect(
        self,
        pre: str,
        post: str,
        *,
        sources: Any = None,
        targets: Any = None,
        weights: Any = None,
        delays: Any = _ONE,
        inhibitory: Any = False,
        rule: Rule | None = None,
        model: str = "DeltaSynapse",
        delays_ms: Any = None,
        plasticity: STDP | None = None,
        name: str | None = None,
    ) -> None:
        """Add synapses from `pre`, an input or a population, to the population `post`.

        Args:
            sources: With `targets`, the two ends of each synapse. Give either these or a `rule`.
            rule: What chooses the pairs, such as `FixedInDegree(100)` or `AllToAll()`.
            weights: One value for all, one for each synapse, a [pre, post] matrix, a function from the arrays of
                sources and targets to one of those, or (not for AltAILIF) a distribution.
            delays: In steps, given in the same ways.
            delays_ms: The delays in ms instead, which are rounded to the nearest step.
            inhibitory: Which weights count with the opposite sign.
            model: KNP's name for the synapse. There is only the one.
            plasticity: An `STDP`, by which these weights learn.
            name: For reading the synapses back with `Simulator.synapses`.
        """
        if model not in limits.SYNAPSE_MODELS:
            raise ValueError(f"the synapse model {model!r} is not supported; model must be {limits.SYNAPSE_MODELS[0]}")
        sizes = self._inputs | {key: each.size for key, each in self._populations.items()}
        shape = (
            limits.named(pre, sizes, "input or population"),
            limits.named(post, self._populations, "population").size,
        )
        _check_pairs(rule, sources, targets)
        if delays_ms is not None and (self._dt_ms is None or not isinstance(delays, NotGiven)):
            raise TypeError("delays_ms needs a Network(dt_ms=...), and takes the place of delays, which is in steps")
        if not isinstance(plasticity, STDP | None):
            raise TypeError(f"plasticity must be a spiking.STDP or None, got {checks.describe(plasticity)}")
        if name is not None and (not isinstance(name, str) or any(each.name == name for each in self._projections)):
            raise ValueError(f"a projection's name must be a string that no other projection has, got {name!r}")
        earlier = sum((each.pre, each.post) == (pre, post) for each in self._projections)
        columns = sources, targets, weights, delays, delays_ms, inhibitory
        request = connecting.Request(
            pre, post, shape, rule, *columns, plasticity, name, self._dt_ms, self._seed, earlier
        )
        made = connecting.integer_projection(request) if self._is_integer else connecting.float_projection(request)
        if weights is None and len(made) and not isinstance(rule, SparseMatrix):
            warnings.warn(f"{pre!r} -> {post!r} was given no weights, so they are 0; pass weights=", stacklevel=2)
        if rule is not None and self._seed is None and isinstance(getattr(rule, "seed", None), NotGiven):
            self._note_unseeded(rule, shape, f"{pre!r} -> {post!r}")
        self._projections.append(made)

    def save(self, folder: PathLike) -> None:
        """Write KNP's network files into `folder`, and a `workbench.json` with what they cannot hold.

        They hold only AltAILIF. `Simulator.save` keeps a network of any model, together with its state.
        """
        if not self._is_integer:
            found = ", ".join(dict.fromkeys(each.model.__name__ for each in self._populations.values())) or "other"
            raise ValueError(
                f"KNP's format holds only AltAILIF, and this network has {found} neurons. Use sim.save, as in "
                "spiking.Simulator(net).save(path), and get it back as spiking.Simulator.resume(path).network"
            )
        writing.save(Parts(self._inputs, self._populations, self._projections, self._dt_ms, self._seed), folder)

    def _check_new(self, name: Any) -> None:
        if not isinstance(name, str):
            raise TypeError(f"name must be a string, got {name!r}")
        if not name or name in self._inputs or name in self._populations or any(e.name == name for e in self._noise):
            raise ValueError(f"name must be new and not empty; {name!r} is {'already taken' if name else 'empty'}")

    def _model(self, model: Any) -> type:
        if model is AltAILIF or (isinstance(model, str) and model in limits.NEURON_MODELS):
            if self._noise or (self._populations and not self._is_integer):
                raise ValueError(
                    "AltAILIF, which is the default model, cannot share a network with other models or with Poisson "
                    "sources; pass one such as model=spiking.LIF"
                )
            return AltAILIF
        if not models.is_model(model):
            raise ValueError(
                f"the neuron model {model!r} is not supported; model must be AltAILIF, one such as spiking.LIF, or a "
                "class decorated with @spiking.neuron_model"
            )
        self._dt_for_models(model.__name__)
        return model

    def _dt_for_models(self, what: str, advice: str = "") -> float:
        if self._dt_ms is None:
            raise ValueError(f"{what} needs the length of a step, as in spiking.Network(dt_ms=0.1){advice}")
        if self._is_integer:
            raise ValueError(f"{what} cannot share a network with AltAILIF neurons{advice}")
        return self._dt_ms

    def _changed(self, name: str, old: Population, given: Mapping[str, Any]) -> Population:
        if old.model is AltAILIF:
            if unknown := [key for key in given if key not in limits.NEURON_RANGES]:
                raise TypeError(
                    f"{unknown[0]!r} is not a neuron's parameter; they are {', '.join(limits.NEURON_RANGES)}. "
                    "Other parameters need another model=, such as spiking.LIF"
                )
            new = {
                key: limits.one_or_each(f"{key} of {name!r}", value, limits.NEURON_RANGES[key], old.size, "neuron")
                for key, value in given.items()
            }
        else:
            model = models.describe(old.model)
            values.refuse_unknown(model, given)
            new = {
                key: values.for_each_neuron(f"{key} of {name!r}", value, old.size, self._seed)
                for key, value in given.items()
            }
            values.prepared(model, repr(name), old.parameters | new, self._dt_for_models(model.name))
        return dataclasses.replace(old, parameters=old.parameters | new)

    def _note_unseeded(self, rule: Rule, shape: tuple[int, int], label: str) -> None:
        if any(other == rule or (type(other), size) == (type(rule), shape) for other, size in self._unseeded):
            warnings.warn(
                f"{label} draws the same random numbers as an earlier {type(rule).__name__}, since neither has a seed. "
                "Give the network one, as in spiking.Network(seed=0), and each rule gets a stream of its own",
                stacklevel=3,
            )
        self._unseeded += ((rule, shape),)


def _check_pairs(rule: Any, sources: Any, targets: Any) -> None:
    if rule is None:
        if sources is None or targets is None:
            raise TypeError("connect needs both sources= and targets=, or a rule= such as spiking.AllToAll()")
    elif not isinstance(rule, Rule):
        raise TypeError(f"rule must be like spiking.FixedInDegree(100) or spiking.AllToAll(), got {rule!r}")
    elif sources is not None or targets is not None:
        raise TypeError("connect takes either rule= or sources= and targets=, not both")
