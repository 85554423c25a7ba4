"""Reading run.json and metrics.jsonl, of any version, and saying what is wrong with a damaged one."""

import codecs
import json
import os
import reprlib
import zlib
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path
from types import UnionType
from typing import Any

from workbench._files import read_text
from workbench.lab._storage import layout
from workbench.lab._storage.artifacts import Saved
from workbench.lab._storage.layout import Record
from workbench.lab.definition import Row

_RECORD_LIMIT_BYTES = 64 << 20
BLOCK_BYTES = 1 << 20
_REQUIRED_FIELDS: dict[str, type | UnionType] = {"experiment": str, "status": str, "started": str, "params": dict}
_OPTIONAL_FIELDS: dict[str, type | UnionType] = {
    **dict.fromkeys(("last", "versions", "inputs", "labels", "param_forms", "sources", "artifacts"), dict),
    **dict.fromkeys(("key", "error", "module", "device", "device_model", "continues", "figure_error"), str),
    **dict.fromkeys(("metrics_bytes", "metrics_crc32", "rows"), int),
    "duration_s": int | float,
}
_ENTRY_KINDS: dict[str, type | UnionType] = {
    "labels": str | None,
    "param_forms": dict,
    "sources": dict,
    "artifacts": list,
}


def read_record(folder: Path) -> Record:
    path = folder / layout.RECORD
    text = read_text(path, _RECORD_LIMIT_BYTES)
    try:
        record = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is damaged: {error}") from None
    if not isinstance(record, dict) or record.get("format") != layout.FORMAT or type(record.get("version")) is not int:
        raise ValueError(f"{path} is not the record of a run: it lacks the format {layout.FORMAT!r} or its version")
    if record["version"] > layout.VERSION:
        raise ValueError(
            f"{path} is in version {record['version']} of the format, and this gpu-workbench reads up to version "
            f"{layout.VERSION}: upgrade it"
        )
    try:
        _check_fields(record)
    except ValueError as error:
        raise ValueError(f"{path} is damaged: {error}") from None
    return record


def _check_fields(record: Record) -> None:
    present = {name: kind for name, kind in _OPTIONAL_FIELDS.items() if record.get(name) is not None}
    for name, kind in (_REQUIRED_FIELDS | present).items():
        if not isinstance(record.get(name), kind):
            raise ValueError(f"its {name} is {reprlib.repr(record.get(name))}")
    for name, kind in _ENTRY_KINDS.items():
        for key, entry in (record.get(name) or {}).items():
            if not isinstance(entry, kind) or entry == []:
                raise ValueError(f"its {name} has {reprlib.repr(entry)} for {key!r}")
    saved_artifacts(record)
    if record["status"] not in layout.STATUSES:
        raise ValueError(f"its status is {record['status']!r}, not one of {layout.STATUSES}")
    try:
        datetime.fromisoformat(record["started"]).astimezone()
    except (ValueError, OverflowError, OSError):
        raise ValueError(f"it started at {record['started']!r}, which is not a time") from None


def saved_artifacts(record: Record) -> dict[str, list[Saved]]:
    """The versions of each artefact: two only if the process died while it was being replaced."""
    listed = record.get("artifacts") or {}
    return {filename: [Saved.from_json(each) for each in versions] for filename, versions in listed.items()}


class Rows:
    """Yields each row of a metrics file, or None for a damaged line, and then knows their checksum.

    A last line that was cut short is a row that never arrived. With `tail_bytes`, only the file's end is read.
    """

    def __init__(self, run_folder: Path, tail_bytes: int | None = None) -> None:
        self.path = run_folder / layout.METRICS
        self.crc32 = 0
        self._tail_bytes = tail_bytes

    def __iter__(self) -> Iterator[Row | None]:
        if not self.path.is_file():
            return
        with self.path.open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            if self._tail_bytes and size > self._tail_bytes:
                file.seek(size - self._tail_bytes)
                file.readline()
            elif file.read(len(codecs.BOM_UTF8)) != codecs.BOM_UTF8:
                file.seek(0)
            while file.tell() < size and (block := file.readlines(BLOCK_BYTES)):  # a live run's file keeps growing
                lines = [line for line in block if not line.isspace()]
                if lines and not lines[-1].endswith(b"\n") and _parse(lines[-1]) is None:
                    lines.pop()
                    size = 0
                self.crc32 = zlib.crc32(b"".join(map(bytes.strip, lines)), self.crc32)
                rows = _parse(b"[%b]" % b",".join(lines))  # five times quicker than line by line
                if rows is None or len(rows) != len(lines):
                    rows = map(_parse, lines)
                yield from (row if isinstance(row, dict) else None for row in rows)


def _parse(text: bytes) -> Any:
    try:
        return json.loads(text.decode())
    except (ValueError, RecursionError):
        return None
