"""Token ids on the host: checking those that users give, and padding them into batches."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from workbench import tensor
from workbench._runtime import arrays
from workbench.lm.config import Config
from workbench.lm.tokenizer import Tokenizer

IGNORED = -100  # a target that does not count, as in transformers
TextOrIds = Any  # a string, or integers in nested lists or in an array of any library


def token_ids(
    name: str, given: TextOrIds, tokenizer: Tokenizer, config: Config, *, batched: bool = False
) -> np.ndarray:
    """Text or ids as checked int32 ids on the host."""
    ids = tokenizer.encode(given) if isinstance(given, str) else _integers(name, given, batched)
    require_in_vocabulary(name, ids, config.vocab_size)
    return ids.astype(np.int32, order="C")


def checked_labels(given: TextOrIds, shape: tuple[int, ...], config: Config) -> np.ndarray:
    labels = _integers("labels", given, batched=True)
    if labels.shape != shape:
        raise ValueError(f"labels must have the shape of ids, {shape}, got {labels.shape}; they are shifted for you")
    require_in_vocabulary("labels", labels[labels != IGNORED], config.vocab_size)
    return labels.astype(np.int32, order="C")


def _integers(name: str, given: TextOrIds, batched: bool) -> np.ndarray:
    wanted = f"{name} must be text or integer token ids of shape {'[T] or [B, T]' if batched else '[T]'}"
    try:
        ids = np.asarray(given) if arrays.as_array(given) is None else tensor.to_numpy(given)
    except ValueError:
        raise ValueError(f"{wanted}, got rows of different lengths") from None
    if ids.size and ids.dtype.kind not in "iu":
        contents = f" of {ids.dtype}" if ids.ndim else ""
        raise TypeError(f"{wanted}, got {type(given).__name__}{contents}")
    if ids.ndim not in ((1, 2) if batched else (1,)):
        raise ValueError(f"{wanted}, got shape {ids.shape}")
    return ids


def require_in_vocabulary(name: str, ids: np.ndarray, vocab_size: int) -> None:
    for extreme in (ids.min(), ids.max()) if ids.size else ():
        if not 0 <= extreme < vocab_size:
            raise ValueError(f"{name} holds token {extreme}, but the vocabulary is 0 to {vocab_size - 1}")


def require_positions(config: Config, what: str, count: int) -> None:
    if count > (limit := config.max_position_embeddings):
        raise ValueError(f"{what} is {count:,}, but the model's max_position_embeddings is {limit:,}")


def similar_lengths(lengths: Sequence[int], max_rows: int) -> Iterator[list[int]]:
    """The numbers of the lengths above zero in groups, longest first. Padding at most doubles a group's rows."""
    group: list[int] = []
    real_rows = 0
    for number in sorted(np.flatnonzero(lengths).tolist(), key=lambda each: -lengths[each]):
        if group and (len(group) + 1) * lengths[group[0]] > min(max_rows, 2 * (real_rows + lengths[number])):
            yield group
            group, real_rows = [], 0
        group.append(number)
        real_rows += lengths[number]
    if group:
        yield group


def padded(rows: Sequence[np.ndarray]) -> np.ndarray:
    """Int32 [B, the longest T], with zeros at the ends."""
    ids = np.zeros((len(rows), max(map(len, rows))), np.int32)
    for target, row in zip(ids, rows, strict=True):
        target[: len(row)] = row
    return ids
