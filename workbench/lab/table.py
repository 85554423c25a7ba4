"""Rows on their way to a DataFrame."""

from typing import Any

_CHUNK_ROWS = 20_000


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
            self._chunks = [pd.concat(self._chunks, ignore_index=True)]
        return self._chunks[0].copy() if self._chunks else pd.DataFrame()

    def _convert(self) -> None:
        import pandas as pd

        if self._pending:
            self._chunks.append(pd.DataFrame(self._pending))
            self._pending = []
