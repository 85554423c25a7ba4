"""The tables from which Poisson inputs and backgrounds are drawn."""

import collections
from collections.abc import Mapping

import numpy as np

from workbench.spiking import _limits as limits
from workbench.spiking._engine.circuit import Circuit
from workbench.spiking._engine.store import Store
from workbench_kernels.spiking import random
from workbench_kernels.spiking.floating import cpu, tables

_DRAWN_COUNTS = 1 << 22  # on the host at a time


class PoissonTables:
    def __init__(self, circuit: Circuit, store: Store, cells: int, batch: int | None) -> None:
        self._circuit, self._store, self.sources = circuit, store, circuit.network._poisson_sources
        self.numbers, self._batch = circuit.network._poisson_numbers, batch
        seen: collections.Counter[str] = collections.Counter()
        self._layers = []  # each source's number among those of its target
        for each in self.sources:
            self._layers.append(seen[each.target])
            seen[each.target] += 1
        depth = max(seen.values(), default=0)
        keys, settings = np.zeros((depth, cells), np.uint64), np.zeros((1, depth, 6, cells), np.float32)
        for each, layer in zip(self.sources, self._layers, strict=True):
            span = circuit.spans[each.target]
            keys[layer, span] = random.bits(each.key, np.arange(span.stop - span.start))
            settings[0, layer, tables.INPUT, span] = np.where(
                0 if each.weights is None else each.weights < 0, *each.inputs[::-1]
            )
        self._keys, self._settings = keys, settings
        self.tables = tables.Poisson(store.upload(keys), store.upload(settings))
        self.rates_hz: list[np.ndarray] = []

    def is_poisson(self, name: str) -> bool:
        return name in self.numbers and name in self._circuit.lines

    def rescale(self, quanta: Mapping[str, float]) -> None:
        for each, layer in zip(self.sources, self._layers, strict=True):
            weights = 1 if each.weights is None else each.weights / quanta[each.target]
            self._settings[:, layer, tables.WEIGHT, self._circuit.spans[each.target]] = weights
        self._store.write(self.tables.settings, self._settings)

    def change(self, name: str, given: Mapping[str, object]) -> None:
        if set(given) - {"rate_hz"}:
            raise TypeError(f"{name!r} is a Poisson source, of which only rate_hz can be set; got {', '.join(given)}")
        number, rates = self.numbers[name], list(self.rates_hz)
        value, target = given.get("rate_hz", rates[number]), self.sources[number].target
        rates[number] = self._circuit.network._rates(f"rate_hz of {name!r}", target, value, self._batch)
        self.set_rates(rates)

    def set_rates(self, rates_hz: list[np.ndarray]) -> None:
        if (
            len(self._settings) == 1
            and (trials := max((len(each) for each in rates_hz if each.ndim == 2), default=1)) > 1
        ):
            self._settings = self._settings.repeat(trials, axis=0)
            self.tables = self.tables._replace(settings=self._store.upload(self._settings))
        for source, layer, rates in zip(self.sources, self._layers, rates_hz, strict=True):
            total = limits.compact(rates) * (self._circuit.network.dt_ms or 0) / 1000
            count, span = np.ceil(total / random.LARGEST_POISSON_MEAN), self._circuit.spans[source.target]
            mean, settings = total / np.maximum(count, 1), self._settings[:, layer, :, span].swapaxes(0, 1)
            settings[tables.PARTS], settings[tables.MEAN] = count, mean
            settings[tables.CHANCE_OF_NONE], settings[tables.CHANCE_OF_SOME] = np.exp(-mean), -np.expm1(-mean)
        self._store.write(self.tables.settings, self._settings)
        self.rates_hz = rates_hz

    def spikes(self, name: str, trials: int, steps: range) -> np.ndarray:
        """Rows of [trial, step, line]. They are a function of the step and the line, so the host draws them again."""
        span, poisson = self._circuit.lines[name], tables.Poisson._make([self._keys, self._settings])
        lines, found = span.stop - span.start, [np.empty((0, 3), np.int64)]
        for trial in range(trials if lines else 0):
            for first in steps[:: max(1, _DRAWN_COUNTS // lines)]:
                counts = np.empty((min(max(1, _DRAWN_COUNTS // lines), steps.stop - first), lines), np.int32)
                cpu.draw_line_counts(poisson, span.start, trial, first, counts)
                step, line = counts.nonzero()
                found.append(
                    np.column_stack([np.full(step.size, trial), first + step, line]).repeat(counts[step, line], 0)
                )
        return np.concatenate(found)
