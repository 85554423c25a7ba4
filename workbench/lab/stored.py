"""Reading stored runs: one as a Run, or a folder of them as a table."""

import json
import os
import reprlib
import warnings
from collections.abc import Iterable, Iterator
from datetime import datetime
from pathlib import Path
from typing import Any

from workbench._files import PathLike, read_text
from workbench.lab._storage import layout, liveness
from workbench.lab._storage.table import Table
from workbench.lab._storage.writer import as_directory

OWN_COLUMNS = ("experiment", "status", "error", "started", "duration_s", "ran_on", "path")

_RECORD_LIMIT_BYTES = 64 << 20
_BLOCK_BYTES = 1 << 20
_REQUIRED_FIELDS = {"experiment": str, "status": str, "started": str, "params": dict}
_OPTIONAL_FIELDS = {
    **dict.fromkeys(("last", "versions", "inputs"), dict),
    **dict.fromkeys(("key", "error", "module", "device"), str),
    "duration_s": int | float,
    **dict.fromkeys(("metrics_bytes", "rows"), int),
}


class Run:
    """A stored run, as it was when loaded: `lab.load(run.path)` gives a newer view of one that is still going.

    `params` includes the defaults; `device` is where it ran; `versions` are its libraries'; `error` is None unless it
    failed or was interrupted.
    """

    def __init__(self, path: PathLike) -> None:
        self.path = Path(path)
        self._record = record = _read_record(self.path)
        if record["status"] == "running" and not liveness.is_held(self.path / layout.METRICS):
            self._record = record = _read_record(self.path)  # it may have ended between the two looks
            if record["status"] == "running":
                record.update(status="interrupted", error="its process died before the run ended")
        self.experiment: str = record["experiment"]
        self.params: dict[str, Any] = record["params"]
        self.status: str = record["status"]
        self.error: str | None = record.get("error")
        self.device: str | None = record.get("device")
        self.versions: dict[str, str] = record.get("versions") or {}
        self._metrics: Any = None

    @property
    def metrics(self) -> Any:
        """The rows, as a DataFrame whose first column is the x-axis."""
        if self._metrics is None:
            self._metrics = self._read_metrics()
        return self._metrics

    def _read_metrics(self) -> Any:
        table, path, damaged = Table(), self.path / layout.METRICS, 0
        for row in _read_rows(path):
            if row is None:
                damaged += 1
            else:
                table.append(row)
        frame = table.frame()
        if damaged:
            warnings.warn(f"{path}: left out {damaged:,} damaged line(s)", stacklevel=4)
        elif (written := detail(self, "rows")) not in (None, len(frame)):
            warnings.warn(f"{path} holds {len(frame):,} rows, but the run wrote {written:,}", stacklevel=4)
        return frame

    def __repr__(self) -> str:
        return f"<Run of {self.experiment}: {self.status}, on {self.device or 'no device'}>"

    def _repr_png_(self) -> bytes | None:
        from workbench.lab import _figures

        if (self.path / layout.FIGURE).is_file():
            return (self.path / layout.FIGURE).read_bytes()
        return _figures.render(None, self.metrics, {}) if len(self.metrics) else None


def load(path: PathLike) -> Run:
    """The run stored in a folder."""
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path must be one run's folder, not {reprlib.repr(path)}")
    folder = Path(path).expanduser().absolute()
    if folder.name in layout.OWN_FILES and folder.is_file():
        folder = folder.parent
    if not folder.exists():
        raise FileNotFoundError(f"path must be a run's folder, but {folder} does not exist")
    if not (folder / layout.RECORD).exists():
        raise ValueError(f"path must be one run's folder, but {folder} has no {layout.RECORD}; lab.runs lists runs")
    return read_whole(folder)


def read_whole(folder: Path) -> Run:
    """With its rows read now, as the folder may grow or go before they are wanted. Listings leave them unread."""
    run = Run(folder)
    run._metrics = run._read_metrics()
    return run


def runs(directory: PathLike = "runs") -> Any:
    """A DataFrame of the runs in a folder, oldest first: status, path, parameters and each metric's last value.

    A run that cannot be read is left out, with a warning that says why.
    """
    found, problems = scan(as_directory(directory))
    for problem in problems:
        warnings.warn(f"left out a run: {problem}", stacklevel=2)
    table = tabulate(found)
    return table[[*OWN_COLUMNS, *(name for name in table if name not in OWN_COLUMNS)]]


def scan(directory: Path) -> tuple[list[Run], list[str]]:
    """The readable runs, oldest first, and what is wrong with the others."""
    found, problems = [], []
    for folder in sorted(directory.iterdir()) if directory.is_dir() else []:
        try:
            if folder.name.startswith(".") or not folder.is_dir():
                continue
            if (folder / layout.RECORD).exists():
                found.append(Run(folder))
            elif (folder / layout.METRICS).exists() and (folder / layout.METRICS).stat().st_size:
                problems.append(f"{folder} has lost its {layout.RECORD}")
        except (OSError, ValueError) as error:
            problems.append(str(error))
    return sorted(found, key=started_at), problems


def started_at(run: Run) -> datetime:
    return datetime.fromisoformat(run._record["started"]).astimezone()


def detail(run: Run, field: str) -> Any:
    """A field of run.json that Run does not show."""
    return run._record.get(field)


def is_whole(run: Run) -> bool:
    """Whether the metrics file is there, and no shorter than it was when the run ended."""
    path = run.path / layout.METRICS
    return path.is_file() and path.stat().st_size >= (detail(run, "metrics_bytes") or 0)


def last_values(run: Run) -> dict[str, Any]:
    """Each metric's last value: from the record or, for a run that never wrote them there, from its last megabyte."""
    if detail(run, "last") is None:
        rows = _read_rows(run.path / layout.METRICS, tail_bytes=_BLOCK_BYTES)
        run._record["last"] = {name: value for row in rows if row for name, value in row.items()}
    return run._record["last"]


def tabulate(found: list[Run], params: Iterable[dict[str, Any]] | None = None) -> Any:
    """One row a run: parameters (the stored ones, unless given), then last values, then what the laboratory knows."""
    import pandas as pd

    settings = [
        {f"param_{name}" if name in OWN_COLUMNS else name: value for name, value in each.items()}
        for each in params or (run.params for run in found)
    ]
    setting_names = dict.fromkeys(name for each in settings for name in each)
    lasts = [last_values(run) for run in found]
    metric_names = dict.fromkeys(name for each in lasts for name in each)
    columns = {name: _column([each.get(name) for each in settings]) for name in setting_names}
    columns["status"] = _column([run.status for run in found])
    for name in metric_names:
        column = name
        while column in columns or column in OWN_COLUMNS or (column != name and column in metric_names):
            column = f"last_{column}"
        columns[column] = _column([each.get(name) for each in lasts])
    return pd.DataFrame(
        columns
        | {
            "error": pd.Series([run.error for run in found], dtype=object),
            "experiment": _column([run.experiment for run in found]),
            "started": pd.to_datetime([started_at(run) for run in found], utc=True),
            "duration_s": pd.Series([detail(run, "duration_s") for run in found], dtype=float),
            "ran_on": _column([run.device for run in found]),
            "path": _column([str(run.path) for run in found]),
        }
    )


def _column(values: list[Any]) -> Any:
    import pandas as pd

    # A gap would turn whole numbers into floats, which round a 64-bit seed.
    too_long = any(isinstance(value, int) and abs(value) > 2**53 for value in values)
    return pd.Series(values, dtype=object if too_long else None)


def _read_record(folder: Path) -> dict[str, Any]:
    path = folder / layout.RECORD
    try:
        record = json.loads(read_text(path, _RECORD_LIMIT_BYTES))
    except (json.JSONDecodeError, RecursionError) as error:
        raise ValueError(f"{path} is damaged: {error}") from None
    if not isinstance(record, dict) or record.get("format") != layout.FORMAT or type(record.get("version")) is not int:
        raise ValueError(f"{path} is not the record of a run: it lacks the format {layout.FORMAT!r} or its version")
    if record["version"] > layout.VERSION:
        raise ValueError(
            f"{path} is in version {record['version']} of the format, and this gpu-workbench reads up to version "
            f"{layout.VERSION}: upgrade it"
        )
    present = {name: kind for name, kind in _OPTIONAL_FIELDS.items() if record.get(name) is not None}
    for name, kind in (_REQUIRED_FIELDS | present).items():
        if not isinstance(record.get(name), kind):  # type: ignore[arg-type]
            raise ValueError(f"{path} is damaged: its {name} is {reprlib.repr(record.get(name))}")
    if record["status"] not in layout.STATUSES:
        raise ValueError(f"{path} is damaged: its status is {record['status']!r}, not one of {layout.STATUSES}")
    try:
        datetime.fromisoformat(record["started"]).astimezone()
    except (ValueError, OverflowError, OSError):
        raise ValueError(f"{path} is damaged: it started at {record['started']!r}, which is not a time") from None
    return record


def _read_rows(path: Path, tail_bytes: int | None = None) -> Iterator[dict[str, Any] | None]:
    """Each row, or None for a damaged line. A last line that was cut short is a row that never arrived."""
    try:
        file = path.open("rb")
    except OSError:
        return
    with file:
        size = os.fstat(file.fileno()).st_size
        if tail_bytes and size > tail_bytes:
            file.seek(size - tail_bytes)
            file.readline()
        while file.tell() < size and (block := file.readlines(_BLOCK_BYTES)):  # a live run's file keeps growing
            lines = [line for line in block if not line.isspace()]
            if lines and not lines[-1].endswith(b"\n") and _parse(lines[-1]) is None:
                lines.pop()
                size = 0
            rows = _parse(b"[%b]" % b",".join(lines))  # five times quicker than line by line
            if rows is None or len(rows) != len(lines):
                rows = map(_parse, lines)
            yield from (row if isinstance(row, dict) else None for row in rows)


def _parse(text: bytes) -> Any:
    try:
        return json.loads(text.decode("utf-8-sig"))
    except (ValueError, RecursionError):
        return None
