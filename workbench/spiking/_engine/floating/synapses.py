"""Drawing synapses on a device, and sorting them into the kernels' tables."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from workbench.launch import kernel
from workbench.spiking import _limits as limits
from workbench.spiking import _values as values
from workbench.spiking._drawing import Drawn
from workbench.spiking._engine.circuit import Circuit
from workbench.spiking._engine.floating.layout import Delays, Tiling
from workbench.spiking._engine.store import Store
from workbench.spiking._parts import Projection
from workbench_kernels.spiking.floating import packing
from workbench_kernels.spiking.floating.packing import Packed, Piece
from workbench_kernels.spiking.floating.tables import STATIC, Layout, Synapses

widen_range = kernel(packing.widen_range, boundscheck=False)
count_synapses = kernel(packing.count, boundscheck=False)
place_synapses = kernel(packing.place, boundscheck=False)

MAX_SYNAPSES = 2**32 - 2**12  # the margin is for threads that look past the end of the last segment
_PIECE_SYNAPSES = 1 << 22


class Part(NamedTuple):
    """A projection, with what a `Piece` says of it."""

    projection: Projection
    number: int
    weights: Drawn | np.ndarray = np.zeros(1)
    quantum: float = 1.0
    first_signal: int | None = None
    has_on_post: bool = False
    first_number: int = 0


class Packer:
    def __init__(self, circuit: Circuit, store: Store) -> None:
        self._circuit, self._store = circuit, store
        if circuit.synapses > MAX_SYNAPSES:
            raise ValueError(f"a network of models holds at most {MAX_SYNAPSES:,} synapses, got {circuit.synapses:,}")
        self.static = [each for each in circuit.projections if each.plasticity is None and each.sends is None]

    def delays(self, projections: Iterable[Projection]) -> Delays:
        chosen, is_used = list(filter(len, projections)), np.zeros(values.MAX_DELAY + 1, bool)
        for each in chosen:
            given = each.given_delays
            is_used[self._drawn_delays(each, given) if isinstance(given, Drawn) else limits.compact(given)] = True
        return Delays(np.flatnonzero(is_used).tolist(), sum(map(len, chosen)))

    def pack_static(self, tiling: Tiling, quanta: Mapping[str, float], weights: Mapping[Projection, Any]) -> Synapses:
        parts = [Part(each, STATIC, weights[each], quanta[each.post]) for each in self.static]
        packed = self.blank(tiling.segments(tiling.layout.static), (1, sum(map(len, self.static)), 2))
        self.sort(tiling.layout, parts, tiling.static_places, packed)
        return Synapses(self._store.upload(tiling.visits), packed.starts, packed.words[0])

    def blank(
        self, segments: int, words: tuple[int, ...], cells: int = 0, incoming: int = 0, placed: int = 0
    ) -> Packed:
        return Packed._make(
            self._store.zeros(each, np.uint32) for each in (segments + 1, words, cells + 1, (incoming, 2), placed)
        )

    def sort(self, layout: Layout, parts: list[Part], places: np.ndarray, packed: Packed) -> None:
        if parts:
            self.count(layout, parts, places, packed)
            self._store.accumulate(packed.starts)
            self._store.accumulate(packed.incoming_starts)
            self.place(layout, parts, places, packed)

    def count(self, layout: Layout, parts: list[Part], places: np.ndarray, packed: Packed) -> None:
        self._for_each_piece(count_synapses, packing.count_on_cpu, layout, parts, places, packed)

    def place(self, layout: Layout, parts: list[Part], places: np.ndarray, packed: Packed) -> None:
        self._for_each_piece(place_synapses, packing.place_on_cpu, layout, parts, places, packed)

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

    def _for_each_piece(
        self, on_gpu: Any, on_cpu: Any, layout: Layout, parts: list[Part], places: np.ndarray, packed: Packed
    ) -> None:
        uploaded = self._store.upload(places, np.int32)
        for part in parts:
            for first, count in part.projection.pieces(_PIECE_SYNAPSES):
                piece = self._piece(part, first, count, uploaded)
                if self._store.gpu is None:
                    on_cpu(layout, piece, packed)
                else:
                    on_gpu.launch_async(layout, piece, packed, over=count)

    def _piece(self, part: Part, first: int, count: int, places: Any) -> Piece:
        spans, projection = self._circuit.spans, part.projection
        sources, targets = projection.pairs.part(first, count, self._store.gpu)
        return Piece(
            sources,
            targets,
            weights=self._column(part.weights, first, count if part.number < 0 else 0),
            delays=self._column(projection.given_delays, first, count),
            places=places,
            first_source=np.int32(spans[projection.pre].start if part.first_signal is None else part.first_signal),
            first_target=np.int32(spans[projection.post].start),
            quantum=np.float32(part.quantum),
            positive_input=np.int32(projection.inputs[0]),
            negative_input=np.int32(projection.inputs[1]),
            projection=np.int32(part.number),
            has_on_post=np.bool_(part.has_on_post),
            first_number=np.int64(part.first_number + first),
        )

    def _column(self, given: Drawn | np.ndarray, first: int, count: int) -> Any:
        if not isinstance(given, Drawn):
            if self._store.gpu is None or limits.compact(given).size > 1 or not count:
                return self._store.upload(given[first : first + count], np.float32)
            given = Drawn.constant(given[0])
        return given.values(first, count, np.float32, self._store.gpu)
