"""The graded synapses and their signals, on their device. The kernels' `floating.graded` has the layout."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from workbench._checks import FLOAT32_MAX
from workbench.spiking import _limits as limits
from workbench.spiking import _values as values
from workbench.spiking._engine.circuit import Circuit
from workbench.spiking._engine.floating.layout import Delays, Tiling
from workbench.spiking._engine.floating.synapses import MAX_SYNAPSES, Packer, Part
from workbench.spiking._engine.store import Store
from workbench.spiking._parts import Projection
from workbench_kernels.spiking.floating import graded, tables
from workbench_kernels.spiking.floating.graded import BUNDLE, PLANES, Graded
from workbench_kernels.spiking.model import Model


class GradedTables:
    def __init__(self, circuit: Circuit, store: Store) -> None:
        self._circuit, self._store = circuit, store
        self.projections = [each for each in circuit.projections if each.sends is not None]
        # For each population and variable that is sent, its signals and the projection with the lowest limit.
        self._spans: dict[tuple[str, Any], slice] = {}
        self.strictest: dict[tuple[str, Any], Projection] = {}
        self.signals = 0
        for each in self.projections:
            key, size = (each.pre, each.sends), circuit.network.populations[each.pre].size
            if key not in self._spans:
                self._spans[key], self.signals = slice(self.signals, self.signals + size), self.signals + size
            self.strictest[key] = min(self.strictest.get(key, each), each, key=lambda one: one.limit or 0)

    def allocate(self, tiling: Tiling, delays: Delays, trials: int, models: Mapping[str, Model]) -> None:
        self._longest = max(delays.used, default=0)
        shape = trials, self._longest + tiling.least_age, self.signals
        self._store.require(4 * int(np.prod(shape)), f"the variables sent in {shape[1]:,} steps")
        if shape[1] * shape[2] > limits.MAX_INDEX:
            raise ValueError(f"{self.signals:,} variables are too many to send with delays of {self._longest:,} steps")
        senders, first_suspect = np.zeros((len(self._spans), 7), np.uint32), tiling.layout.suspects - len(self._spans)
        for number, ((name, variable), span) in enumerate(self._spans.items()):
            model, limit = models[name], np.float32(self.strictest[name, variable].limit or FLOAT32_MAX)
            cells, row = self._circuit.spans[name], tables.FIRST_FIELD + model.words[variable]
            senders[number, : graded.LIMIT] = (
                cells.start,
                cells.stop - cells.start,
                span.start,
                row,
                model.dtype == float,
            )
            senders[number, graded.LIMIT :] = limit.view(np.uint32), first_suspect + number
        self._senders, self._sent = self._store.upload(senders), self._store.zeros(shape, np.float32)

    def pack(
        self, packer: Packer, tiling: Tiling, quanta: Mapping[str, float], weights: Mapping[Projection, Any]
    ) -> Graded:
        store, layout = self._store, tiling.layout
        parts = [
            Part(each, tables.GRADED, weights[each], quanta[each.post], self._spans[each.pre, each.sends].start)
            for each in self.projections
        ]
        rows = (self._longest - np.arange(values.MAX_DELAY + 1)).clip(0) * self.signals
        inputs, size = int(layout.inputs), int(layout.tile_size)
        packed = packer.blank(tiling.cells * inputs if parts else 0, (PLANES, 0, 4))
        packer.count(layout, parts, rows, packed)
        bundles = (store.read(packed.starts).astype(np.int64) + BUNDLE - 1) // BUNDLE
        ends = bundles.cumsum()
        if ends[-1] * BUNDLE > MAX_SYNAPSES:
            raise ValueError(f"a network holds at most {MAX_SYNAPSES:,} graded synapses, got {ends[-1] * BUNDLE:,}")
        store.write(packed.starts, ends * BUNDLE)
        packed = packed._replace(words=store.zeros((PLANES, int(ends[-1]), 4), np.uint32))
        packer.place(layout, parts, rows, packed)
        cell, own_input = np.divmod(np.arange(bundles.size), inputs)
        places, starts = (own_input * size + cell % size).repeat(bundles), (ends - bundles)[:: size * inputs]
        index = store.upload(starts, np.uint32), store.upload(places, np.uint32)
        return Graded(np.int32(self._longest), self._senders, self._sent, *index, packed.words)

    def check(self, population: str, given: Mapping[str, np.ndarray]) -> None:
        for variable, value in given.items():
            sender = self.strictest.get((population, variable))
            if sender is not None and (largest := np.float32(np.abs(value).max())) > np.float32(sender.limit):
                raise ValueError(
                    f"{variable} of {population!r} has the magnitude {largest:g}, and {sender.label} sends it with "
                    f"limit={sender.limit:g}"
                )

    def set_signals(self, step: int, population: str, given: Mapping[str, np.ndarray]) -> None:
        """Values that are set before a step count as those of the step before, and before step 0 as those of all."""
        if chosen := [name for name in given if (population, name) in self._spans]:
            sent = self._store.read(self._sent).copy()
            slots = [(step - 1) % sent.shape[1]] if step else slice(None)
            for name in chosen:
                sent[:, slots, self._spans[population, name]] = np.atleast_2d(given[name])[:, None]
            self._store.write(self._sent, sent)

    def read(self, step: int) -> np.ndarray:
        """[B, steps, S], up to the step before this one."""
        return self._store.read(self._sent)[:, self._slots(step)]

    def write(self, step: int, signals: np.ndarray) -> None:
        sent = np.zeros(self._sent.shape, np.float32)
        if signals.shape != sent[:, self._slots(step)].shape:
            raise ValueError("the checkpoint's graded signals do not fit its network")
        sent[:, self._slots(step)] = signals
        self._store.write(self._sent, sent)

    def _slots(self, step: int) -> np.ndarray:
        return np.arange(step - self._longest, step) % self._sent.shape[1]
