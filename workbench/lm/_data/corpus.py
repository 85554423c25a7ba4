"""Data as token ids, and the windows that are cut from it.

A batch is a pair of int32 arrays [rows, context]: the ids that the model reads, and the targets that it should predict.
"""

import hashlib
import itertools
from collections.abc import Iterator
from typing import Self

import numpy as np

from workbench.lm._data.tokens import Tokens
from workbench.lm._ids import IGNORED, require_in_vocabulary

Batch = tuple[np.ndarray, np.ndarray]
Example = tuple[np.ndarray, np.ndarray]  # token ids, and whether each is a target
# A longer stream is known by this many chunks spread along it, so that nothing has to read all of it.
_CHUNK, _MOST_CHUNKS_HASHED = 1 << 16, 1 << 11


def _fill(ids: np.ndarray, targets: np.ndarray, window: np.ndarray, is_target: np.ndarray | bool = True) -> None:
    """One row of a batch, padded at its end. Attention is causal, so the padding changes nothing before it."""
    length = len(window) - 1
    ids[:length], ids[length:] = window[:-1], 0
    targets[:length], targets[length:] = np.where(is_target, window[1:].astype(np.int32), IGNORED), IGNORED


def _spread(count: int, most: int | None) -> range | np.ndarray:
    return range(count) if most is None or count <= most else np.linspace(0, count - 1, most).astype(np.int64)


class Stream:
    """One long sequence, in which a window may start anywhere. It is the given `part` of `tokens`, or all."""

    def __init__(self, name: str, tokens: Tokens, vocab_size: int, part: range | None = None) -> None:
        self.name, self._tokens, self._vocab_size = name, tokens, vocab_size
        self._part = range(len(tokens)) if part is None else part
        self.longest = len(self._part) - 1

    def digest(self, *, whole: bool = False) -> str:
        starts, hashed = range(0, len(self._part), _CHUNK), hashlib.sha256()
        chosen = _spread(len(starts), None if whole else _MOST_CHUNKS_HASHED)
        if len(chosen) < len(starts):
            hashed.update(len(self._part).to_bytes(8))
        for index in chosen:
            hashed.update(self._read(starts[index], _CHUNK).astype("<i4").data)
        return hashed.hexdigest()

    def split(self, share: float, context: int) -> tuple[Self, Self | None]:
        """The part to train on, and the last `share`."""
        count = len(self._part)
        split = int(count * (1 - share))
        if split <= context:
            raise ValueError(
                f"{self.name} is too short for context={context}: training needs at least {context + 1:,} tokens, and "
                f"it has {split:,} ({count:,} with those for validation). Give a longer text or a smaller context"
            )
        if share and count - split < 2:
            raise ValueError(
                f"{self.name} is too short for validation={share}: that share of its {count:,} tokens is fewer than "
                "2. Give a longer text, a larger share, or validation=0"
            )
        parts = self._part[:split], self._part[split:]
        first, last = (type(self)(self.name, self._tokens, self._vocab_size, part) for part in parts)
        return first, last if share else None

    def targets_per_window(self, context: int) -> float:
        return context

    def draw(self, seed: int, step: int, rows: int, context: int) -> Batch:
        """Windows that depend on nothing but the seed and the step."""
        # NumPy promises the same raw bits in every version, but not the same `integers`.
        starts = np.random.PCG64([seed, step]).random_raw(rows) % np.uint64(len(self._part) - context)
        chosen = self._tokens.read([self._part[each] for each in starts.tolist()], context + 1)
        require_in_vocabulary(self.name, chosen, self._vocab_size)
        return chosen[:, :-1].astype(np.int32), chosen[:, 1:].astype(np.int32)

    def window_count(self, context: int) -> int:
        return len(range(0, self.longest, context))

    def fill(self, index: int, ids: np.ndarray, targets: np.ndarray) -> None:
        """One of the windows that together predict each token once."""
        _fill(ids, targets, self._read(index * len(ids), len(ids) + 1))

    def _read(self, start: int, count: int) -> np.ndarray:
        part = self._part[start : start + count]
        ids: np.ndarray = self._tokens.read([part.start], len(part))[0]
        require_in_vocabulary(self.name, ids, self._vocab_size)
        return ids


class Examples:
    """Separate sequences, such as conversations, of which only some tokens may be targets.

    A window holds one example, from its beginning; a longer example goes on in further windows. Example i is
    `tokens[bounds[i]:bounds[i + 1]]`.
    """

    def __init__(self, name: str, tokens: np.ndarray, is_target: np.ndarray, bounds: np.ndarray, digest: str) -> None:
        self.name, self._tokens, self._is_target, self._bounds, self._digest = name, tokens, is_target, bounds, digest
        self.longest = int(np.diff(bounds).max()) - 1
        self._windows_by_context: dict[int, np.ndarray] = {}
        self._last_order: tuple[tuple[int, ...], np.ndarray] | None = None

    def digest(self, *, whole: bool = False) -> str:
        return self._digest

    def split(self, share: float, context: int) -> tuple[Self, Self | None]:
        """The examples to train on, and the last `share` of them."""
        if not share:
            return self, None
        count = len(self._bounds) - 1
        split = min(int(count * (1 - share)), count - 1)
        if not split:
            raise ValueError(
                f"{self.name} has too few examples ({count}) for validation={share}; give more, or validation=0"
            )
        first, last = (
            type(self)(self.name, self._tokens, self._is_target, bounds, self._digest)
            for bounds in (self._bounds[: split + 1], self._bounds[split:])
        )
        return first, last

    def targets_per_window(self, context: int) -> float:
        return np.count_nonzero(self._is_target[self._bounds[0] : self._bounds[-1]]) / self.window_count(context)

    def draw(self, seed: int, step: int, rows: int, context: int) -> Batch:
        """The next windows of a sequence of epochs, each of which takes every window once, in its own order."""
        ids, targets = np.empty((2, rows, context), np.int32)
        count = self.window_count(context)
        for row in range(rows):
            epoch, place = divmod((step - 1) * rows + row, count)
            self.fill(self._order(seed, epoch, count)[place], ids[row], targets[row])
        return ids, targets

    def window_count(self, context: int) -> int:
        return len(self._windows(context))

    def fill(self, index: int, ids: np.ndarray, targets: np.ndarray) -> None:
        """One of the windows that together predict each target once."""
        start, stop = self._windows(len(ids))[index]
        _fill(ids, targets, self._tokens[start:stop], self._is_target[start + 1 : stop])

    def _windows(self, context: int) -> np.ndarray:
        """The start and stop of each window that has a target."""
        if context not in self._windows_by_context:
            spans = (
                (start, min(start + context + 1, stop))
                for first, stop in itertools.pairwise(map(int, self._bounds))
                for start in range(first, stop - 1, context)
            )
            kept = ((start, stop) for start, stop in spans if self._is_target[start + 1 : stop].any())
            self._windows_by_context[context] = np.fromiter(kept, np.dtype((np.int64, 2)))
        return self._windows_by_context[context]

    def _order(self, seed: int, epoch: int, count: int) -> np.ndarray:
        if self._last_order is None or self._last_order[0] != (seed, epoch, count):
            order = np.argsort(np.random.PCG64([seed, epoch]).random_raw(count), kind="stable")
            self._last_order = (seed, epoch, count), order
        return self._last_order[1]


Corpus = Stream | Examples


def batches(corpus: Corpus, rows: int, context: int, most: int | None = None) -> Iterator[Batch]:
    """Batches that predict each target once, or `most` batches of windows that are spread evenly."""
    windows = _spread(corpus.window_count(context), None if most is None else most * rows)
    for first in range(0, len(windows), rows):
        ids, targets = np.zeros((rows, context), np.int32), np.full((rows, context), IGNORED, np.int32)
        for row, index in enumerate(windows[first : first + rows]):
            corpus.fill(index, ids[row], targets[row])
        yield ids, targets
