"""Rows on their way to a DataFrame."""

import math
from typing import Any

_CHUNK_ROWS = 20_000
_LARGEST_EXACT_INTEGER = 2**53  # in a float, which is what pandas makes of whole numbers with gaps between them


class Table:
    """Collects rows as dicts and turns them into columns a chunk at a time, so that no call handles a million dicts."""

    def __init__(self) -> None:
        self._chunks: list[Any] = []
        self._pending: list[dict[str, Any]] = []

    def append(self, row: dict[str, Any]) -> None:
        self._pending.append(row)
        if len(self._pending) >= _CHUNK_ROWS:
            self._convert()

    def frame(self) -> Any:
        """All rows so far, as a DataFrame that the caller may change."""
        import pandas as pd

        self._convert()
        if len(self._chunks) > 1:
            joined = pd.concat(self._chunks, ignore_index=True)
            for name in _maybe_rounded(joined):
                if not any(name in chunk and chunk[name].dtype.kind in "iu" for chunk in self._chunks):
                    continue
                parts = [chunk[name].tolist() if name in chunk else [math.nan] * len(chunk) for chunk in self._chunks]
                _restore(joined, name, [value for part in parts for value in part])
            self._chunks = [joined]
        return self._chunks[0].copy() if self._chunks else pd.DataFrame()

    def _convert(self) -> None:
        import pandas as pd

        if self._pending:
            chunk = pd.DataFrame(self._pending)
            for name in _maybe_rounded(chunk):
                _restore(chunk, name, [row.get(name, math.nan) for row in self._pending])
            self._chunks.append(chunk)
            self._pending = []


def _maybe_rounded(frame: Any) -> list[str]:
    floats = ((name, column.to_numpy()) for name, column in frame.items() if column.dtype.kind == "f")
    return [name for name, values in floats if (abs(values) >= _LARGEST_EXACT_INTEGER).any()]


def _restore(frame: Any, name: str, values: list[Any]) -> None:
    """Keep the last digits of a 64-bit nonce or seed that only some rows have."""
    import pandas as pd

    if not any(type(value) is float and abs(value) >= _LARGEST_EXACT_INTEGER for value in values):
        frame[name] = pd.Series(values, dtype=object)
