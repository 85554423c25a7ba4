"""The synapses that have a model, on their device. The kernels' `floating.plastic` has the layout."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from workbench.launch import kernel
from workbench.spiking import _synapse_values as synapse_values
from workbench.spiking import _values as values
from workbench.spiking._drawing import Drawn
from workbench.spiking._engine.circuit import Circuit
from workbench.spiking._engine.floating import words
from workbench.spiking._engine.floating.layout import Tiling
from workbench.spiking._engine.floating.scales import Scales
from workbench.spiking._engine.floating.synapses import Packer, Part
from workbench.spiking._engine.simulation import LAST_EVENT, Changes
from workbench.spiking._engine.store import Store
from workbench.spiking._parts import Projection
from workbench_kernels.arithmetic import round_up
from workbench_kernels.spiking import model as models
from workbench_kernels.spiking.floating import packing, plastic
from workbench_kernels.spiking.floating.plastic import Plastic
from workbench_kernels.spiking.model import Model

write_column = kernel(packing.write_column, boundscheck=False)
read_column = kernel(packing.read_column, boundscheck=False)


class PlasticTables:
    def __init__(self, circuit: Circuit, store: Store, trials: int) -> None:
        self._circuit, self._store, self._trials = circuit, store, trials
        chosen = [each for each in circuit.network.projections if each.plasticity is not None]
        if len(chosen) > plastic.MAX_PROJECTIONS:
            raise ValueError(f"at most {plastic.MAX_PROJECTIONS:,} projections can have a model, got {len(chosen):,}")
        described = {cls: models.describe(cls) for cls in dict.fromkeys(type(each.plasticity) for each in chosen)}
        self.models: dict[Projection, Model] = {each: described[type(each.plasticity)] for each in chosen}
        self._numbers = {each: number for number, each in enumerate(chosen)}
        self._spans: dict[Projection, slice] = {}  # among these synapses, in the order in which they were connected
        self.count = 0
        for each in chosen:
            self._spans[each] = slice(self.count, self.count + len(each))
            self.count += len(each)
        shapes = [each.shape for each in described.values()]
        self._width = round_up(plastic.FIRST_STATE + max((each.own_width for each in shapes), default=0), plastic.QUAD)
        self._constants_width = max([1, *(each.width - each.own_width for each in shapes)])
        self._located: dict[Projection, tuple[np.ndarray, np.ndarray]] = {}

    def needed_bytes(self) -> int:
        return self.count * (16 + 4 * self._width * self._trials)

    def pack(self, packer: Packer, tiling: Tiling, kinds: Mapping[Projection, int]) -> None:
        parts = [
            Part(each, number, has_on_post="on_post" in self.models[each].methods, first_number=self._spans[each].start)
            for each, number in self._numbers.items()
        ]
        incoming, segments = (
            sum(len(e.projection) for e in parts if e.has_on_post),
            tiling.segments(tiling.layout.plastic),
        )
        self._packed = packer.blank(segments, (1, self.count, 1), tiling.cells, incoming, self.count)
        self._words = self._store.zeros((self._trials, self.count, self._width), np.uint32)
        packer.sort(tiling.layout, parts if self.count else [], tiling.plastic_places, self._packed)
        self._about = np.zeros((len(parts), 6), np.uint32)
        for each, number in self._numbers.items():
            self._about[number, : plastic.SCALE] = kinds[each], *np.multiply(each.inputs, tiling.layout.tile_size)
        self._constants = np.zeros((self._trials, len(parts), self._constants_width), np.uint32)
        self.tables = Plastic(
            projections=self._store.upload(self._about),
            constants=self._store.upload(self._constants.view(np.float32)),
            own_constants=self._store.zeros((self._trials, 0, self._constants_width), np.float32),
            starts=self._packed.starts,
            labels=self._packed.words.reshape(self.count),  # type: ignore[attr-defined]
            synapses=self._words.view(np.float32),
            incoming_starts=self._packed.incoming_starts,
            incoming=self._packed.incoming,
        )

    def rescale(self, scales: Scales) -> None:
        for each, limit in scales.limits.items():
            if each in self.models:
                numbers = np.array([1 / scales.quanta[each.post], limit], np.float32)
                self._about[self._numbers[each], plastic.SCALE : plastic.VARIES] = numbers.view(np.uint32)
        self._store.write(self.tables.projections, self._about)

    def restore(self, saved: Changes) -> None:
        """What is not given goes back to the network's own values."""
        for each, model in self.models.items():
            given = each.values | {LAST_EVENT: 0} | saved.get(each, {})
            self.write_states(each, {name: given[name] for name in (*model.states, LAST_EVENT)})
            for first, count in each.pieces(synapse_values.PIECE_SYNAPSES):
                part = slice(first, first + count)
                for name, keys in words.noise_keys(model, self._circuit.network.seed, each.place, part).items():
                    self._write(self._words, each, part, self._column(each, name), words.split(keys, np.uint64))
        self.write_parameters({each: each.values | saved.get(each, {}) for each in self.models})

    def write_states(self, projection: Projection, given: Mapping[str, Any]) -> None:
        for name, value in given.items():
            column, dtype = self._column(projection, name), self._dtype(projection, name)
            if isinstance(value, Drawn):
                for first, count in projection.pieces(synapse_values.PIECE_SYNAPSES):
                    drawn = (
                        value.values(first, count, dtype.type, self._store.gpu).view(np.uint32).reshape(1, count, -1)
                    )
                    self._write(self._words, projection, slice(first, first + count), column, drawn)
                continue
            for part, piece in synapse_values.pieces({name: value}, len(projection)):
                self._write(self._words, projection, part, column, words.split(piece[name], dtype))

    def write_parameters(self, given: Changes) -> None:
        """All of those of each of these projections."""
        for projection, known in given.items():
            model, number, shape = self.models[projection], self._numbers[projection], self.models[projection].shape
            parameters = synapse_values.parameters_of(model, known)
            varies = self._about[number, plastic.VARIES] = synapse_values.varies(parameters)
            if varies and not self.tables.own_constants.size:
                size = self._trials, self.count, self._constants_width
                self._store.require(self.needed_bytes() + 4 * int(np.prod(size)), "the synapses and their parameters")
                self.tables = self.tables._replace(own_constants=self._store.zeros(size, np.float32))
            for part, piece in synapse_values.pieces(parameters, len(projection)):
                constants = values.prepared(model, projection.label, piece, self._circuit.network.dt_ms or 0)
                for name in constants.keys() & model.words.keys():
                    column, split = model.words[name] - shape.own_width, words.split(constants[name], model.dtype)
                    if varies:
                        self._write(self.tables.own_constants.view(np.uint32), projection, part, column, split)  # type: ignore[attr-defined]
                    else:
                        self._constants[:, number, column : column + split.shape[2]] = split[:, 0]
        self._store.write(self.tables.constants, self._constants.view(np.float32))
        self._store.write(self.tables.projections, self._about)

    def read(self, projection: Projection, name: str) -> np.ndarray:
        """[B, M], of a state variable or LAST_EVENT."""
        column, dtype = self._column(projection, name), self._dtype(projection, name)
        table, positions = self._words, self._packed.positions[self._spans[projection]]
        if self._store.gpu is None:
            return words.joined(table[:, positions, column : column + dtype.itemsize // 4], dtype)
        found = self._store.zeros((self._trials, len(projection), dtype.itemsize // 4), np.uint32)
        if found.size:
            read_column.launch_async(table, positions, column, found, over=self._trials * len(projection))
        return words.joined(self._store.read(found), dtype)

    def locate(self, projection: Projection, name: str, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The cells that some synapses end on, and the words of a trial's table at which their variable starts."""
        if projection not in self._located:
            positions = self._store.read(self._packed.positions[self._spans[projection]])
            self._located[projection] = projection.targets + self._circuit.spans[projection.post].start, positions
        cells, positions = self._located[projection]
        return cells[indices], positions[indices].astype(np.int64) * self._width + self._column(projection, name)

    def _column(self, projection: Projection, name: str) -> int:
        return plastic.LAST_EVENT if name == LAST_EVENT else plastic.FIRST_STATE + self.models[projection].words[name]

    def _dtype(self, projection: Projection, name: str) -> np.dtype:
        return np.dtype(np.uint32) if name == LAST_EVENT else self.models[projection].dtype

    def _write(self, table: Any, projection: Projection, part: slice, column: int, split: Any) -> None:
        positions = self._packed.positions[self._spans[projection]][part]
        if self._store.gpu is None:
            table[:, positions, column : column + split.shape[2]] = split
        else:
            on_gpu = self._store.upload(split) if isinstance(split, np.ndarray) else split
            write_column.launch_async(table, positions, column, on_gpu, over=self._trials * len(positions))
