"""The spikes of recent steps, which wait out their delays. The kernels' `floating.tables` has the layout."""

import numpy as np

from workbench.spiking._engine.floating.layout import Tiling
from workbench.spiking._engine.store import Store
from workbench_kernels.spiking.floating import tables

# A GPU's logs get room for every cell to fire in every step, if that takes less than this or than the synapses do.
_FREE_BYTES = 16 << 20


class SpikeHistory:
    def __init__(self, tiling: Tiling, trials: int, synapses: int, store: Store) -> None:
        self._store, self._slots, tiles = store, tiling.slots, int(tiling.layout.tiles)
        self._tile_size, self._longest = int(tiling.layout.tile_size), int(tiling.layout.longest_delay)
        affordable = max(_FREE_BYTES, 8 * synapses) // (16 * trials * tiles)
        self._least_room = 0 if store.gpu is None else min(affordable, self._slots * self._tile_size)
        self.lists = store.zeros((trials, self._slots, tiles), np.uint64)
        self.crowded, self.tile_clocks = store.zeros(1, np.int32), store.zeros((trials, tiles), np.int64)
        self.entries = store.zeros((trials, tiles, 0), np.uint64)

    def make_room(self) -> bool:
        """Double the logs if the loop stopped for lack of room, and say whether it did."""
        store = self._store
        is_ample = store.gpu is not None and self.entries.shape[2] >= self._slots * self._tile_size
        if is_ample or not store.read(self.crowded)[0]:
            return False
        # A position wraps round at the log's length, so it finds its entry in either copy.
        self.entries = store.upload(np.tile(store.read(self.entries), 2))
        store.write(self.lists, store.read(self.lists) & ~np.uint64(tables.IS_LAST))
        store.clear(self.crowded)
        return True

    def read(self, step: int) -> np.ndarray:
        """Rows of [trial, step, cell, count] for the spikes that may be in flight before `step`."""
        steps = np.arange(max(0, step - self._longest), step)
        starts, lengths = tables.read_list(self._store.read(self.lists)[:, steps % self._slots])
        lists, place = _items(lengths.ravel())
        trial, age, tile = np.unravel_index(lists, lengths.shape)
        positions = (starts[trial, age, tile] + place) % self.entries.shape[2]
        local, count = tables.read_entry(self._store.read(self.entries)[trial, tile, positions])
        return np.column_stack([trial, steps[age], tile * self._tile_size + local, count])

    def write(self, step: int, spikes: np.ndarray) -> None:
        """Replace the history by these rows, which are as from `read`."""
        store, spikes = self._store, spikes[spikes[:, 1] >= step - self._longest]
        trial, sent, cell, count = spikes[np.lexsort(spikes.T[2::-1])].T
        tile, local = np.divmod(cell, self._tile_size)
        # Here the lists run from the oldest step to the newest, and a roll puts each in its slot.
        first = step - self._slots
        lists = np.ravel_multi_index((trial, sent - first, tile), self.lists.shape)
        lengths = np.bincount(lists, minlength=self.lists.size).reshape(self.lists.shape)
        starts = lengths.cumsum(axis=1) - lengths
        needed = max(self._least_room, int(lengths.sum(axis=1).max()) + 2 * self._tile_size)
        self.entries = store.zeros((*self.entries.shape[:2], 1 << needed.bit_length()), np.uint64)
        if lists.size:
            entries, positions = (
                np.zeros(self.entries.shape, np.uint64),
                starts.flat[lists] + _items(lengths.ravel())[1],
            )
            entries[trial, tile, positions] = tables.spike_entry(sent, local, count)
            store.write(self.entries, entries)
        words = tables.list_word(np.arange(first, step)[:, None], starts, lengths)
        store.write(self.lists, np.roll(words, first, axis=1))
        store.clear(self.crowded)
        store.clear(self.tile_clocks)


def _items(lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For lists of these lengths, the list of each item and its place there."""
    lists = np.arange(lengths.size).repeat(lengths)
    return lists, np.arange(lists.size) - (lengths.cumsum(dtype=np.int64) - lengths)[lists]
