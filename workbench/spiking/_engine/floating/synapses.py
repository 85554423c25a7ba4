"""Drawing and packing the synapses of a network of neuron models on its device, and reading plastic ones back."""

import math
from typing import Any, cast

import numpy as np

from workbench.launch import kernel
from workbench.spiking import _limits as limits
from workbench.spiking import _values as values
from workbench.spiking._drawing import Drawn
from workbench.spiking._engine.circuit import Circuit
from workbench.spiking._engine.floating.layout import Delays, Tiling
from workbench.spiking._engine.simulation import Learned
from workbench.spiking._engine.store import Store
from workbench.spiking._parts import Projection
from workbench_kernels.spiking.floating import packing, stdp
from workbench_kernels.spiking.floating.packing import Packed, Piece
from workbench_kernels.spiking.floating.stdp import Plastic
from workbench_kernels.spiking.floating.tables import STATIC, Synapses

widen_range = kernel(packing.widen_range, boundscheck=False)
count_synapses = kernel(packing.count, boundscheck=False)
place_synapses = kernel(packing.place, boundscheck=False)
restart_plastic = kernel(packing.restart_plastic, boundscheck=False)

MAX_SYNAPSES = 2**32 - 2**12  # the margin is for threads that look past the end of the last segment
_PIECE_SYNAPSES = 1 << 22
_SUM_BITS = 62
_LEAST_WEIGHT_BITS = 12
_SAMPLED_WEIGHTS = 4096


class SynapseTables:
    """The projections of a circuit, in three stages: surveyed, then packed by `pack`, and then run."""

    def __init__(self, circuit: Circuit, store: Store) -> None:
        self._circuit, self._store = circuit, store
        self._projections = circuit.projections
        self.rules = list(dict.fromkeys(each.plasticity for each in self._projections if each.plasticity))
        if len(self.rules) > stdp.MAX_RULES:
            raise ValueError(f"a network can have {stdp.MAX_RULES} different STDP rules, got {len(self.rules):,}")
        if circuit.synapses > MAX_SYNAPSES:
            raise ValueError(f"a network of models holds at most {MAX_SYNAPSES:,} synapses, got {circuit.synapses:,}")
        self.spans: dict[Projection, slice] = {}  # among the plastic synapses
        self.plastic_count = 0
        for each in self._of_kind(is_plastic=True):
            self.spans[each] = slice(self.plastic_count, self.plastic_count + len(each))
            self.plastic_count += len(each)
        incoming: dict[str, list[Projection]] = {name: [] for name in circuit.populations}
        backgrounds: dict[str, list[np.ndarray]] = {name: [] for name in circuit.populations}
        for each in self._projections:
            incoming[each.post].append(each)
        for source in circuit.network._poisson_sources:
            if source.weights is not None and source.weights.size:
                backgrounds[source.target].append(source.weights)
        self.quanta = {name: self._quantum(name, incoming[name], backgrounds[name]) for name in circuit.populations}

    def needed_bytes(self, trials: int) -> int:
        return 8 * self._circuit.synapses + self.plastic_count * (8 + 16 * trials)

    def delays(self, *, is_plastic: bool) -> Delays:
        chosen = self._of_kind(is_plastic)
        is_used = np.zeros(values.MAX_DELAY + 1, bool)
        for each in chosen:
            given = each.given_delays
            is_used[self._drawn_delays(each, given) if isinstance(given, Drawn) else limits.compact(given)] = True
        return Delays(np.flatnonzero(is_used).tolist(), sum(map(len, chosen)))

    def pack(self, tiling: Tiling, trials: int) -> tuple[Synapses, Plastic]:
        store, dt_ms = self._store, self._circuit.network.dt_ms or 0
        static = self._packed(tiling, is_plastic=False)
        self._plastic = packed = self._packed(tiling, is_plastic=True)
        rules = [(-dt_ms / r.tau_pre, -dt_ms / r.tau_post, r.a_pre, r.a_post, r.w_min, r.w_max) for r in self.rules]
        self.plastic = Plastic(
            rules=store.upload(np.reshape(rules, (-1, 6)), np.float32),
            starts=packed.starts,
            synapses=store.zeros((trials, self.plastic_count, 4), np.uint32),
            incoming_starts=packed.incoming_starts,
            incoming=packed.incoming,
            post_traces=store.zeros((trials, len(self.rules), tiling.cells, 2), np.uint32),
        )
        store.finish_building(self._circuit.synapses)
        return Synapses(store.upload(tiling.visits), static.starts, static.words), self.plastic

    def forget(self) -> None:
        """Go back to the first weights."""
        words, synapses = self._plastic.words, self.plastic.synapses
        self._store.clear(self.plastic.post_traces)
        if self._store.gpu is None:
            packing.restart_plastic_on_cpu(cast(np.ndarray, words), cast(np.ndarray, synapses))
        elif self.plastic_count:
            restart_plastic.launch(words, synapses, over=len(synapses) * self.plastic_count)

    def weights(self, projection: Projection) -> np.ndarray:
        """[B, M], for a plastic projection."""
        positions = self._store.read(self._plastic.positions[self.spans[projection]])
        return self._store.read(self.plastic.synapses)[:, positions, stdp.WEIGHT].view(np.float32)

    def learned(self) -> Learned | None:
        if not self.plastic_count:
            return None
        read = self._store.read
        synapses = read(self.plastic.synapses)[:, read(self._plastic.positions), : stdp.LABEL]
        return Learned(synapses, read(self.plastic.post_traces)[:, :, : self._circuit.neurons].copy())

    def set_learned(self, learned: Learned) -> None:
        synapses = self._store.read(self.plastic.synapses).copy()
        synapses[:, self._store.read(self._plastic.positions), : stdp.LABEL] = learned.synapses
        self._store.write(self.plastic.synapses, synapses)
        post_traces = np.zeros(self.plastic.post_traces.shape, np.uint32)
        post_traces[:, :, : self._circuit.neurons] = learned.post_traces
        self._store.write(self.plastic.post_traces, post_traces)

    def _of_kind(self, is_plastic: bool) -> list[Projection]:
        return [each for each in self._projections if (each.plasticity is not None) == is_plastic]

    def _quantum(self, population: str, incoming: list[Projection], backgrounds: list[np.ndarray]) -> float:
        """The power of two in which a population's weights are summed, chosen so that no sum can overflow."""
        network, most, typical = self._circuit.network, 0.0, []
        for each in incoming:
            largest, usual = _magnitudes(each)
            typical.append((f"the weights of {each.label}", usual))
            most += largest * len(each) * (limits.MAX_REPEATS if each.pre in network.inputs else 1)
        for weights in backgrounds:
            largest = np.abs(limits.compact(weights)).max()
            typical.append(("the weights of its background", largest))
            most += largest * 2 * values.MAX_BACKGROUND_MEAN
        quantum = 2.0 ** max(math.frexp(most)[1] - _SUM_BITS, np.finfo(np.float32).minexp)
        for what, weight in typical:
            if 0 < weight < quantum * 2**_LEAST_WEIGHT_BITS:
                raise OverflowError(
                    f"the weights onto {population!r} could add up to {most:.3g} in a step. A 64-bit accumulator "
                    f"would either overflow, or lose {what}, which are near {weight:.3g}; check the weights' units"
                )
        return quantum

    def _drawn_delays(self, projection: Projection, given: Drawn) -> slice:
        """From the shortest to the longest."""
        store = self._store
        extremes = store.upload([2**30, -(2**30)], np.int32)
        for first, count in projection.pieces(_PIECE_SYNAPSES):
            delays = self._column(given, first, count)
            if store.gpu is None:
                extremes[:] = min(extremes[0], delays.min()), max(extremes[1], delays.max())
            else:
                widen_range.launch_async(delays, extremes, over=count)
        shortest, longest = store.read(extremes).tolist()
        values.check_delays(projection.label, shortest, longest, self._circuit.network.dt_ms or 0)
        return slice(shortest, longest + 1)

    def _packed(self, tiling: Tiling, *, is_plastic: bool) -> Packed:
        store, chosen = self._store, self._of_kind(is_plastic)
        size, grouping = sum(map(len, chosen)), tiling.layout.plastic if is_plastic else tiling.layout.static
        packed = Packed(
            starts=store.zeros(tiling.segments(grouping) + 1, np.uint32),
            words=store.zeros((size, 2), np.uint32),
            incoming_starts=store.zeros(tiling.cells + 1, np.uint32),
            incoming=store.zeros(size if is_plastic else 0, np.uint32),
            positions=store.zeros(size if is_plastic else 0, np.uint32),
        )
        if chosen:
            places = store.upload(tiling.plastic_places if is_plastic else tiling.static_places)
            self._for_each_piece(count_synapses, packing.count_on_cpu, tiling, chosen, places, packed)
            store.accumulate(packed.starts)
            store.accumulate(packed.incoming_starts)
            self._for_each_piece(place_synapses, packing.place_on_cpu, tiling, chosen, places, packed)
        return packed

    def _for_each_piece(
        self, on_gpu: Any, on_cpu: Any, tiling: Tiling, chosen: list[Projection], places: Any, packed: Packed
    ) -> None:
        for projection in chosen:
            for first, count in projection.pieces(_PIECE_SYNAPSES):
                piece = self._piece(projection, first, count, places)
                if self._store.gpu is None:
                    on_cpu(tiling.layout, piece, packed)
                else:
                    on_gpu.launch_async(tiling.layout, piece, packed, over=count)

    def _piece(self, projection: Projection, first: int, count: int, places: Any) -> Piece:
        spans, rule = self._circuit.spans, projection.plasticity
        sources, targets = projection.pairs.part(first, count, self._store.gpu)
        return Piece(
            sources,
            targets,
            weights=self._column(projection.given_weights, first, count),
            delays=self._column(projection.given_delays, first, count),
            places=places,
            first_source=np.int32(spans[projection.pre].start),
            first_target=np.int32(spans[projection.post].start),
            quantum=np.float32(self.quanta[projection.post]),
            rule=np.int32(STATIC if rule is None else self.rules.index(rule)),
            first_number=np.int64(0 if rule is None else self.spans[projection].start + first),
        )

    def _column(self, given: Drawn | np.ndarray, first: int, count: int) -> Any:
        if not isinstance(given, Drawn):
            if self._store.gpu is None or limits.compact(given).size > 1:
                return self._store.upload(given[first : first + count], np.float32)
            given = Drawn.constant(given[0])
        return given.values(first, count, np.float32, self._store.gpu)


def _magnitudes(projection: Projection) -> tuple[float, float]:
    """The largest |weight| that a projection can have, and a typical one."""
    given, rule = projection.given_weights, projection.plasticity
    if isinstance(given, Drawn):
        largest = typical = max(abs(float(given.distribution.low)), abs(float(given.distribution.high)))
    else:
        weights = limits.compact(given)
        sample = np.abs(weights[:: max(1, weights.size // _SAMPLED_WEIGHTS)])
        largest = max(float(weights.max()), -float(weights.min()))
        # A long tail towards zero, as from a Gaussian of the distance, weighs nothing beside the rest.
        typical = float(np.quantile(sample[sample > 0], 0.99, method="lower")) if sample.any() else 0
    return (largest if rule is None else max(largest, abs(rule.w_min), abs(rule.w_max))), typical
