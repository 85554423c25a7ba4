"""Checks of the token ids that users give."""

from typing import Any

import numpy as np

from workbench import tensor
from workbench._runtime import arrays
from workbench.lm.config import Config
from workbench.lm.tokenizer import Tokenizer


def token_ids(name: str, given: Any, tokenizer: Tokenizer, config: Config, *, batched: bool = False) -> np.ndarray:
    """Text or ids as checked int32 ids on the host."""
    wanted = f"{name} must be text or integer token ids of shape [T]{' or [B, T]' * batched}"
    if isinstance(given, str):
        ids = tokenizer.encode(given)
    else:
        try:
            ids = np.asarray(given) if arrays.as_array(given) is None else tensor.to_numpy(given)
        except ValueError:
            raise ValueError(f"{wanted}, got rows of different lengths") from None
    if ids.size and ids.dtype.kind not in "iu":
        raise TypeError(f"{wanted}, got {type(given).__name__}" + f" of {ids.dtype}" * bool(ids.ndim))
    if not 1 <= ids.ndim <= 1 + batched:
        raise ValueError(f"{wanted}, got shape {ids.shape}")
    for extreme in (ids.min(), ids.max()) if ids.size else ():
        if not 0 <= extreme < config.vocab_size:
            raise ValueError(f"{name} holds token {extreme}, but the vocabulary is 0 to {config.vocab_size - 1}")
    return ids.astype(np.int32, order="C")


def require_positions(config: Config, what: str, count: int) -> None:
    if count > (limit := config.max_position_embeddings):
        raise ValueError(f"{what} is {count:,}, but the model's max_position_embeddings is {limit:,}")
