"""Training text as token ids, and the windows that are cut from it."""

import hashlib
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from workbench import _files

MAX_FILE_BYTES = 1 << 30
IGNORED = -100
_LONGEST_PATH = 4096
# A mistyped path must not be trained on as if it were the text.
_LIKE_A_PATH = re.compile(
    r"""\S{1,255}\.[A-Za-z]{2,4} | .{1,255}\.(txt|TXT|md)  # ends like a file's name
      | \S{0,255}[/\\]\S{0,255}                            # one word, with a separator
      | (~|\.{0,2}|[A-Za-z]:)[/\\].{1,255}\.\w{2,8}        # begins and ends like a path
    """,
    re.VERBOSE,
)


def read(text: Any) -> Any:
    """The contents of the file that `text` names, or else `text` itself."""
    if isinstance(text, os.PathLike) or (isinstance(text, str) and _exists(text)):
        path = Path(text).expanduser()
        if path.is_dir():
            raise IsADirectoryError(f"text must be one file, but {path} is a folder")
        return _files.read_text(path, MAX_FILE_BYTES)
    if isinstance(text, str) and _LIKE_A_PATH.fullmatch(text):
        raise FileNotFoundError(f"text looks like a path, but there is no file {text!r}")
    return text.removeprefix("\ufeff") if isinstance(text, str) else text


def _exists(text: str) -> bool:
    # Unlike Path.exists, this answers False for a name that the system refuses.
    return len(text) < _LONGEST_PATH and "\n" not in text and os.path.exists(os.path.expanduser(text))  # noqa: PTH110, PTH111


class Corpus:
    """The first part of the tokens is trained on, and the last `validation` of them is held out."""

    def __init__(self, tokens: np.ndarray, context: int, validation: float) -> None:
        self.digest = hashlib.sha256(tokens.astype("<i4", copy=False).data).hexdigest()
        split = int(len(tokens) * (1 - validation))
        self.training, self.validation, self._context = tokens[:split], tokens[split:], context
        if split <= context:
            raise ValueError(
                f"text is too short for context={context}: training needs at least {context + 1:,} tokens, and it has "
                f"{split:,} ({len(tokens):,} with those for validation). Give a longer text or a smaller context"
            )
        if validation and len(self.validation) < 2:
            raise ValueError(
                f"text is too short for validation={validation}: that share of its {len(tokens):,} tokens is fewer "
                "than 2. Give a longer text, a larger share, or validation=0"
            )

    def draw(self, seed: int, step: int, ids: np.ndarray, targets: np.ndarray) -> None:
        """Fill [batch, context] arrays with windows that depend on nothing but the seed and the step."""
        windows = np.lib.stride_tricks.sliding_window_view(self.training, self._context + 1)
        # NumPy promises the same raw bits in every version, but not the same `integers`.
        chosen = windows[np.random.PCG64([seed, step]).random_raw(len(ids)) % np.uint64(len(windows))]
        ids[...], targets[...] = chosen[:, :-1], chosen[:, 1:]

    def validation_batches(self, batch: int, most: int | None) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Windows that predict each held-out token once, or `most` batches of them, evenly spread."""
        starts = np.arange(0, len(self.validation) - 1, self._context)
        if most is not None and len(starts) > most * batch:
            starts = starts[np.linspace(0, len(starts) - 1, most * batch).astype(int)]
        for first in range(0, len(starts), batch):
            ids = np.zeros((batch, self._context), np.int32)
            targets = np.full_like(ids, IGNORED)
            for row, start in enumerate(starts[first : first + batch]):
                window = self.validation[start : start + self._context + 1]
                ids[row, : len(window) - 1], targets[row, : len(window) - 1] = window[:-1], window[1:]
            yield ids, targets
