"""The spikes of recent steps, which wait out their delays. The kernels' `floating.tables` has the two layouts."""

from typing import Any

import numpy as np

from workbench.spiking._engine.floating.layout import Tiling
from workbench.spiking._engine.store import Store
from workbench_kernels.spiking.floating import cpu, tables


class SpikeHistory:
    def __init__(self, tiling: Tiling, trials: int, store: Store) -> None:
        self._store, self._slots = store, tiling.slots
        self._tile_size, self._longest = int(tiling.layout.tile_size), int(tiling.layout.longest_delay)
        self.lengths = store.zeros((trials, tiling.slots, int(tiling.layout.tiles)), np.uint64)
        self.entries: Any = (
            self._log(0) if store.gpu is None else store.zeros((trials, tiling.slots, tiling.cells), np.uint64)
        )

    def make_room(self, step: int) -> None:
        """The CPU's loop stops before a step whose spikes might not fit, and this lets it go on."""
        room = self.entries.shape[2]
        if self._store.gpu is None and cpu.is_crowded(self.lengths, room, step, self._longest, self._tile_size):
            # A position wraps round at the log's length, so it finds its entry in either copy.
            self.entries = np.tile(self.entries, 2)

    def read(self, step: int) -> np.ndarray:
        """Rows of [trial, step, cell, count] for the spikes that may be in flight before `step`."""
        steps = np.arange(max(0, step - self._longest), step)
        words = self._store.read(self.lengths)[:, steps % self._slots]
        lists, place = _items(words.astype(np.uint32).ravel())
        trial, age, tile = np.unravel_index(lists, words.shape)
        if self._store.gpu is None:
            start = (words[trial, age, tile] >> np.uint64(32)).astype(np.int64)
            entries = self.entries[trial, tile, (start + place) % self.entries.shape[2]]
        else:
            entries = self._store.read(self.entries)[trial, steps[age] % self._slots, tile * self._tile_size + place]
        local, count = tables.read_entry(entries)
        return np.column_stack([trial, steps[age], tile * self._tile_size + local, count])

    def write(self, step: int, spikes: np.ndarray) -> None:
        """Replace the history by these rows, which are as from `read`."""
        spikes = spikes[spikes[:, 1] >= step - self._longest]
        trial, sent, cell, count = spikes[np.lexsort(spikes.T[2::-1])].T
        tile, local = np.divmod(cell, self._tile_size)
        # Here the lists run from the oldest step to the newest, and a roll puts each in its slot.
        first = step - self._slots
        lists = np.ravel_multi_index((trial, sent - first, tile), self.lengths.shape)
        lengths = np.bincount(lists, minlength=self.lengths.size).reshape(self.lengths.shape)
        place, entries = _items(lengths.ravel())[1], tables.spike_entry(sent, local, count)
        if self._store.gpu is None:
            upper = lengths.cumsum(axis=1) - lengths
            self.entries = self._log(int(lengths.sum(axis=1).max()))
            self.entries[trial, tile, upper[trial, sent - first, tile] + place] = entries
        else:
            upper = np.arange(first, step)[:, None]
            self._store.clear(self.entries)
            if lists.size:
                whole = np.zeros(self.entries.shape, np.uint64)
                whole[trial, sent % self._slots, cell - local + place] = entries
                self._store.write(self.entries, whole)
        self._store.write(self.lengths, np.roll(tables.stamped(upper, lengths), first, axis=1))

    def _log(self, spikes: int) -> np.ndarray:
        trials, _, tiles = self.lengths.shape
        return np.zeros((trials, tiles, 1 << (spikes + 2 * self._tile_size).bit_length()), np.uint64)


def _items(lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For lists of these lengths, the list of each item and its place there."""
    lists = np.arange(lengths.size).repeat(lengths)
    return lists, np.arange(lists.size) - (lengths.cumsum(dtype=np.int64) - lengths)[lists]
