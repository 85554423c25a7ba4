"""A run's rows: reading them back, checking them, and turning them into a DataFrame."""

import codecs
import json
import math
import os
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from workbench.lab._storage.record import METRICS, Record
from workbench.lab.definition import Row

if TYPE_CHECKING:
    from pandas import DataFrame

_BLOCK_BYTES = 1 << 20
_CHUNK_ROWS = 20_000
_LARGEST_EXACT_INTEGER = 2**53  # in a float, which is what pandas makes of whole numbers with gaps between them


class RowReader:
    """Yields each row of a run, or None for a line that is not one. After the last, `damage` says what is wrong."""

    def __init__(self, run_folder: Path, record: Record) -> None:
        self.damage: str | None = None
        self._path, self._record = run_folder / METRICS, record

    def __iter__(self) -> Iterator[Row | None]:
        checkpoints = [each.rows for listed in self._record.artifacts.values() for each in listed if each.is_checkpoint]
        written = max([self._record.rows or 0, *checkpoints])  # a killed run of version 2 has only the latter
        count = unreadable = crc32 = 0
        for lines in self._blocks():
            crc32 = zlib.crc32(b"".join(map(bytes.strip, lines[: max(0, written - count)])), crc32)
            count += len(lines)
            rows = _parse(b"[%b]" % b",".join(lines))  # five times quicker than line by line
            if rows is None or len(rows) != len(lines):
                rows = map(_parse, lines)
            for row in rows:
                unreadable += not isinstance(row, dict)
                yield row if isinstance(row, dict) else None
        is_closed = self._record.last is not None
        if unreadable:
            self.damage = f"{self._path} has {unreadable:,} damaged line(s)"
        elif count < written or (count > written and is_closed):
            self.damage = f"{self._path} holds {count:,} rows, but the run wrote {written:,}"
        elif self._record.metrics_crc32 not in (None, crc32):
            self.damage = f"{self._path} is damaged or was changed: it does not match its checksum"

    def _blocks(self) -> Iterator[list[bytes]]:
        """A last line that was cut short is a row that never arrived."""
        if not self._path.parent.exists():
            raise FileNotFoundError(f"{self._path.parent} has been moved or deleted")
        if not self._path.is_file():
            return
        with self._path.open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            if file.read(len(codecs.BOM_UTF8)) != codecs.BOM_UTF8:
                file.seek(0)
            while file.tell() < size and (block := file.readlines(_BLOCK_BYTES)):  # a live run's file keeps growing
                lines = [line for line in block if not line.isspace()]
                if lines and not lines[-1].endswith(b"\n") and _parse(lines[-1]) is None:
                    yield lines[:-1]
                    return
                yield lines


def _parse(text: bytes) -> Any:
    try:
        return json.loads(text.decode())
    except (ValueError, RecursionError):
        return None


class Table:
    """Collects rows as dicts and turns them into columns a chunk at a time, so that no call handles a million dicts."""

    def __init__(self) -> None:
        self._chunks: list[DataFrame] = []
        self._pending: list[Row] = []

    def append(self, row: Row) -> None:
        self._pending.append(row)
        if len(self._pending) >= _CHUNK_ROWS:
            self._convert()

    def frame(self) -> "DataFrame":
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


def axes_of(metrics: "DataFrame") -> tuple[str, Any, list[str]]:
    """The name and values of the x-axis, which is the first of several numeric columns, and the others' names."""
    numeric = list(metrics.select_dtypes(["number", "bool"]))
    if len(numeric) > 1 and numeric[0] == metrics.columns[0]:
        return numeric[0], metrics[numeric[0]], numeric[1:]
    return "row", metrics.index, numeric


def _maybe_rounded(frame: "DataFrame") -> list[str]:
    floats = ((name, column.to_numpy()) for name, column in frame.items() if column.dtype.kind == "f")
    return [name for name, values in floats if (abs(values) >= _LARGEST_EXACT_INTEGER).any()]


def _restore(frame: "DataFrame", name: str, values: list[Any]) -> None:
    """Keep the last digits of a 64-bit nonce or seed that only some rows have."""
    import pandas as pd

    if not any(type(value) is float and abs(value) >= _LARGEST_EXACT_INTEGER for value in values):
        frame[name] = pd.Series(values, dtype=object)
