"""The description of a network: checked as it is built, kept on the host, and independent of any device."""

import collections
import copy
from collections.abc import Iterable, Mapping
from types import MappingProxyType
from typing import Any

import numpy as np

from workbench import _checks as checks
from workbench._files import PathLike
from workbench._tracebacks import short_traceback
from workbench.spiking import _connecting as connecting
from workbench.spiking import _limits as limits
from workbench.spiking import _values as values
from workbench.spiking._drawing import stream_key
from workbench.spiking._knp import writing
from workbench.spiking._parts import Parts, PoissonSource, Population, Projection
from workbench.spiking.rules import Rule, SparseMatrix
from workbench_kernels.spiking import model as models
from workbench_kernels.spiking.models import BUILT_IN, AltAILIF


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

    def __init__(self, *, dt_ms: float | None = None, seed: int | None = 0) -> None:
        self._dt_ms = None if dt_ms is None else checks.positive("dt_ms", dt_ms)
        self._seed = limits.seed(seed) or 0
        self._inputs: dict[str, int] = {}
        self._populations: dict[str, Population] = {}
        self._projections: list[Projection] = []
        self._poisson_sources: list[PoissonSource] = []
        # Indices into the two lists, so that adding to a network takes no longer as it grows.
        self._projection_numbers: dict[str, int] = {}
        self._poisson_numbers: dict[str, int] = {}
        self._projections_between: collections.Counter[tuple[str, str]] = collections.Counter()
        self._backgrounds_of: collections.Counter[str] = collections.Counter()

    @property
    def dt_ms(self) -> float | None:
        """The length of a step, if it was given."""
        return self._dt_ms

    @property
    def seed(self) -> int:
        """Where random numbers come from."""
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
    def projections(self) -> tuple[Projection, ...]:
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
        vars(twin).update({name: copy.copy(value) for name, value in vars(self).items()})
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
            rates = values.rates(f"rate_hz of {name!r}", rate_hz, (size,), dt_ms, values.MAX_INPUT_MEAN, self._seed)
            key = stream_key(limits.seed(seed), "input", self._seed, name)
            self._add_poisson_source(PoissonSource(name, key, rates, None, name))
        self._inputs[name] = size

    @short_traceback
    def population(self, name: str, size: int, *, model: type = AltAILIF, **parameters: Any) -> None:
        """Add `size` neurons of a `model`, such as `LIF` or your own `neuron_model`.

        The other keywords are the model's parameters and initial state, which its docstring lists. Each is one value
        for all, one for each neuron, or (not for AltAILIF) a distribution.
        """
        self._set_population(name, self._new_population(name, size, model, parameters))

    def update(self, population: str, **parameters: Any) -> None:
        """Change some of a population's `parameters` and keep its connections. Existing simulators do not notice."""
        old = limits.named(population, self._populations, "population")
        self._set_population(population, self._changed(population, old, parameters))

    def background(
        self,
        population: str,
        *,
        rate_hz: Any,
        weight: Any,
        seed: int | None = None,
        name: str | None = None,
        to: str | None = None,
    ) -> None:
        """Give each neuron of a population its own Poisson spikes, which are drawn on the device.

        `rate_hz` is the total rate onto one neuron. It and `weight` are each one value, one for each neuron, or a
        distribution. With a `name`, `Simulator.set_state(name, rate_hz=...)` changes the rate between runs. `to` is as
        for `connect`.
        """
        size = limits.named(population, self._populations, "population").size
        if name is not None:
            self._check_new(name)
        number = self._backgrounds_of[population]
        label = f"background {number} of {population!r}" if number else f"the background of {population!r}"
        rates = self._rates(f"rate_hz of {label}", population, rate_hz)
        weights = values.for_each_neuron(f"weight of {label}", weight, size, self._seed)
        key = stream_key(limits.seed(seed), "background", self._seed, label)
        inputs = values.route(self._populations[population].model, label, to)
        self._add_poisson_source(PoissonSource(population, key, rates, weights, name, to, inputs))

    @short_traceback
    def connect(
        self,
        pre: str,
        post: str,
        *,
        sources: Any = None,
        targets: Any = None,
        weights: Any = None,
        delays: Any = None,
        inhibitory: Any = False,
        rule: Rule | None = None,
        delays_ms: Any = None,
        plasticity: Any = None,
        name: str | None = None,
        to: str | None = None,
        sends: str | None = None,
        limit: float | None = None,
    ) -> None:
        """Add synapses from `pre`, an input or a population, to the population `post`.

        Args:
            sources: With `targets`, the two ends of each synapse. Give either these or a `rule`.
            rule: What chooses the pairs, such as `FixedInDegree(100)` or `AllToAll()`.
            weights: One value for all, one for each synapse, a [pre, post] matrix, a function from the arrays of
                sources and targets to one of those, or (not for AltAILIF) a distribution. Only a `SparseMatrix` brings
                its own.
            delays: In steps, given in the same ways. The default is one step.
            delays_ms: The delays in ms instead, which are rounded to the nearest step.
            inhibitory: Which weights count with the opposite sign.
            plasticity: An instance of a synapse model, such as `STDP(...)` or one of your own `synapse_model`.
            name: For reading, setting and recording these synapses in a `Simulator`.
            to: The input of the target's `step` that gets the values. Without it, a single input gets them all, and of
                two the first gets the positive ones and the second the negative ones.
            sends: A state variable of `pre`. The synapses are then graded: in every step, they deliver their weight
                times that variable, and spikes do nothing.
            limit: The largest magnitude that a synapse with a model delivers, or that the variable in `sends` has.
                The default is what the model states, or else 1,000 times the largest weight.
        """
        site = self._site(pre, post)
        if weights is None and isinstance(rule, SparseMatrix):
            weights = rule.weights
        if weights is None:
            raise TypeError(f"connect needs weights= for {pre!r} -> {post!r}")
        if delays_ms is not None and (self._dt_ms is None or delays is not None):
            raise TypeError("delays_ms needs a Network(dt_ms=...), and takes the place of delays, which is in steps")
        if name is not None and (not isinstance(name, str) or name in self._projection_numbers):
            raise ValueError(f"a projection's name must be a string that no other projection has, got {name!r}")
        timing = {"delays": 1 if delays is None else delays} if delays_ms is None else {"delays_ms": delays_ms}
        columns = {"weights": weights, **timing, "inhibitory": inhibitory}
        pairs = connecting.chosen_pairs(site, rule, sources, targets, columns)
        projection = connecting.projection(site, pairs, columns, connecting.Options(plasticity, name, to, sends, limit))
        connecting.check_model(site, projection)
        self._add_projection(projection)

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
        if not name or name in self._inputs or name in self._populations or name in self._poisson_numbers:
            raise ValueError(f"name must be new and not empty; {name!r} is {'already taken' if name else 'empty'}")

    def _check_model(self, model: Any) -> None:
        if model is AltAILIF:
            if self._poisson_sources or (self._populations and not self._is_integer):
                raise ValueError(
                    "AltAILIF, which is the default model, cannot share a network with other models or with Poisson "
                    "sources; pass one such as model=spiking.LIF"
                )
        elif models.is_model(model):
            self._dt_for_models(model.__name__)
        else:
            raise ValueError(
                f"the neuron model {model!r} is not supported; model must be a class such as spiking.AltAILIF or "
                "spiking.LIF, or one decorated with @spiking.neuron_model"
            )

    def _dt_for_models(self, what: str, advice: str = "") -> float:
        if self._dt_ms is None:
            raise ValueError(f"{what} needs the length of a step, as in spiking.Network(dt_ms=0.1){advice}")
        if self._is_integer:
            raise ValueError(f"{what} cannot share a network with AltAILIF neurons{advice}")
        return self._dt_ms

    def _size(self, name: str) -> int:
        if not (isinstance(name, str) and (name in self._inputs or name in self._populations)):
            limits.named(name, {**self._inputs, **self._populations}, "input or population")
        return self._inputs[name] if name in self._inputs else self._populations[name].size

    def _rates(self, label: str, target: str, rate_hz: Any, batch: int | None = None) -> np.ndarray:
        """Checked, for an existing input or for a population's background."""
        most = values.MAX_INPUT_MEAN if target in self._inputs else values.MAX_BACKGROUND_MEAN
        shape = (self._size(target),) if batch is None else (batch, self._size(target))
        return values.rates(label, rate_hz, shape, self._dt_for_models("a background"), most, self._seed)

    def _projection(self, which: Any) -> Projection:
        """By its name or its number."""
        if checks.is_integer(which):
            return self._projections[checks.integer("projection", which, 0, len(self._projections) - 1)]
        return self._projections[limits.named(which, self._projection_numbers, "projection")]

    def _owner(self, name: Any, variables: Iterable[str]) -> Any:
        """The projection that a name or a number means, or else the name.

        A projection may be called as a population or a Poisson source is, and then the variables decide.
        """
        if not (checks.is_integer(name) or (isinstance(name, str) and name in self._projection_numbers)):
            if self._projection_numbers and not (
                isinstance(name, str) and (name in self._populations or name in self._poisson_numbers)
            ):
                limits.named(name, {**self._populations, **self._projection_numbers}, "population or projection")
            return name
        projection, own = (
            self._projection(name),
            self._populations[name].parameters if name in self._populations else {},
        )
        if not any(each in own or (each == "rate_hz" and name in self._poisson_numbers) for each in variables):
            return projection
        if all(each in projection.values for each in variables):
            raise ValueError(
                f"a population and a projection are both named {name!r} and have these variables; rename one"
            )
        return name

    def _site(self, pre: str, post: str) -> connecting.Site:
        shape = self._size(pre), limits.named(post, self._populations, "population").size
        earlier = self._projections_between[pre, post]
        ends = self._populations[pre].model if pre in self._populations else None, self._populations[post].model
        return connecting.Site(pre, post, shape, earlier, self._is_integer, self._dt_ms, self._seed, *ends)

    def _new_population(self, name: str, size: int, model: type, parameters: Mapping[str, Any]) -> Population:
        self._check_new(name)
        size = checks.integer(f"size of population {name!r}", size, 0, limits.MAX_POPULATION)
        self._check_model(model)
        given = {**models.defaults(model), **parameters}
        if missing := [key for key, value in given.items() if value is None]:
            raise TypeError(f"{model.__name__} has no default for {missing[0]}, so population {name!r} needs a value")
        return self._changed(name, Population(size, {}, model), given)

    def _changed(self, name: str, old: Population, given: Mapping[str, Any]) -> Population:
        parameters = old.parameters | values.parameters(old.model, name, (old.size,), given, self._seed)
        if old.model is not AltAILIF:
            values.prepared(models.describe(old.model), repr(name), parameters, self._dt_ms or 0)
        return Population(old.size, parameters, old.model)

    def _set_population(self, name: str, population: Population) -> None:
        values.check_sensible(population.model, population.parameters, self._dt_ms or 0)
        if population.model not in BUILT_IN:
            model = models.describe(population.model)
            values.check_rounding(
                model, repr(name), values.prepared(model, repr(name), population.parameters, self._dt_ms or 0)
            )
        self._populations[name] = population

    def _add_projection(self, projection: Projection) -> None:
        if projection.name is not None:
            self._projection_numbers[projection.name] = len(self._projections)
        self._projections_between[projection.pre, projection.post] += 1
        self._projections.append(projection)

    def _add_poisson_source(self, source: PoissonSource) -> None:
        if source.name is not None:
            self._poisson_numbers[source.name] = len(self._poisson_sources)
        self._backgrounds_of[source.target] += 1
        self._poisson_sources.append(source)
