"""Reading stored runs: one as a Run, or a folder of them as a table."""

import platform
import warnings
from collections.abc import Iterable
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

from workbench._files import PathLike, as_path
from workbench.lab._storage import artifacts, layout, liveness, reader
from workbench.lab._storage.table import Table
from workbench.lab._storage.writer import as_directory
from workbench.lab.definition import Experiment, Labels, Params, Row, check_experiment, name_of

if TYPE_CHECKING:
    from pandas import DataFrame, Series

OWN_COLUMNS = ("experiment", "status", "error", "started", "duration_s", "ran_on", "path")


class Run:
    """The run stored in the folder `path`, as it was when loaded. `lab.load(run.path)` gives a newer view.

    `experiment` is its function's name, and `params` includes the defaults. `status` is "running", "finished",
    "stopped", "failed" or "interrupted", and `error` says why for the last two. `device` is where it ran, and
    `versions` are those of its libraries. In a notebook, a Run shows its figure.

    >>> def squares(count: int = 3):
    ...     for n in range(count):
    ...         yield {"n": n, "square": n * n}
    >>> run = lab.run(squares, progress=False, figures=False)
    >>> run.status, run.params, run.metrics["square"].tolist()
    ('finished', {'count': 3}, [0, 1, 4])
    """

    def __init__(self, path: PathLike) -> None:
        self.path = as_path(path)
        record = reader.read_record(self.path)
        if record["status"] == "running" and not liveness.is_held(self.path / layout.METRICS):
            record = reader.read_record(self.path)  # it may have ended between the two looks
            if record["status"] == "running":
                record.update(status="interrupted", error="its process died before the run ended")
        # Where a network disk does not share its locks, another machine's live run looks interrupted.
        has_surely_ended = record["status"] != "interrupted" or record.get("host") == platform.node()
        if record["status"] not in ("running", "finished"):
            artifacts.tidy(self.path, has_surely_ended=has_surely_ended)
        self._record = record
        self.experiment: str = record["experiment"]
        self.params: dict[str, Any] = record["params"]
        self.status: str = record["status"]
        self.error: str | None = record.get("error")
        self.device: str | None = record.get("device")
        self.versions: dict[str, str] = record.get("versions") or {}
        self._metrics: DataFrame | None = None
        self._damage: str | None = None

    @property
    def metrics(self) -> "DataFrame":
        """The rows, as a DataFrame whose first column is the x-axis."""
        if self._metrics is None:
            self._read_metrics()
            if self._damage:
                warnings.warn(self._damage, stacklevel=2)
        return self._metrics

    def artifact(self, filename: str) -> Path:
        """The path of the artefact `filename`, once its files have been compared with their checksums.

        Raises ValueError if one is missing or has changed (JSON files may be edited). `run.path / filename` is the
        same path, unchecked.
        """
        listed = reader.saved_artifacts(reader.read_record(self.path))
        for name, versions in listed.items():
            if filename == name or filename in versions[-1].top_level_names():
                made = artifacts.verified(self.path, versions).top_level_names()
                return self.path / (made[0] if made and filename not in made else filename)
        present = sorted(path.name for path in self.path.glob("[!.]*") if path.name not in layout.OWN_FILES)
        if filename not in present:
            choices = f"choose from {', '.join(present)}" if present else "it has none"
            raise FileNotFoundError(f"{self.path} has no artefact {filename!r}; {choices}")
        return self.path / filename  # from version 1 of the format, which has no checksums

    def _read_metrics(self) -> None:
        table, rows, damaged = Table(), reader.Rows(self.path), 0
        for row in rows:
            if row is None:
                damaged += 1
            else:
                table.append(row)
        frame = self._metrics = table.frame()
        if damaged:
            self._damage = f"{rows.path}: left out {damaged:,} damaged line(s)"
        elif (written := detail(self, "rows")) not in (None, len(frame)):
            self._damage = f"{rows.path} holds {len(frame):,} rows, but the run wrote {written:,}"
        elif detail(self, "metrics_crc32") not in (None, rows.crc32):
            self._damage = f"{rows.path} is damaged or was changed: it does not match its checksum"

    def __repr__(self) -> str:
        return f"<Run of {self.experiment}: {self.status}, on {self.device or 'no device'}>"

    def _repr_png_(self) -> tuple[bytes, dict[str, str]] | None:
        from workbench.lab import _figures  # Matplotlib takes a second to import

        if (self.path / layout.FIGURE).is_file():
            return (self.path / layout.FIGURE).read_bytes(), _figures.DISPLAY_METADATA
        if len(self.metrics):
            return _figures.render(_figures.plain_drawing(labels(self)), self.metrics, {}), _figures.DISPLAY_METADATA
        return None


def load(path: PathLike) -> Run:
    """The run stored in the folder `path`, as the `path` column of `lab.runs` or `lab.sweep` names it.

    >>> def once():
    ...     yield {"answer": 42}
    >>> path = lab.run(once, progress=False, figures=False).path
    >>> lab.load(path).metrics["answer"].tolist()
    [42]
    """
    folder = as_path(path).absolute()
    if folder.name in layout.OWN_FILES and folder.is_file():
        folder = folder.parent
    if not folder.exists():
        raise FileNotFoundError(f"path must be a run's folder, but {folder} does not exist")
    if not (folder / layout.RECORD).exists():
        raise ValueError(f"path must be one run's folder, but {folder} has no {layout.RECORD}; lab.runs lists runs")
    return read_whole(folder)


def latest(experiment: Experiment | str | None = None, directory: PathLike = "runs") -> Run:
    """The newest run in `directory` that has any rows: the way back to your work after a restart.

    `experiment`, a function or its name, keeps to the runs of that experiment.

    >>> def once():
    ...     yield {"answer": 42}
    >>> _ = lab.run(once, progress=False, figures=False)
    >>> lab.latest("once").metrics["answer"].tolist()
    [42]
    """
    if experiment is not None and not isinstance(experiment, str):
        check_experiment(experiment)
        experiment = name_of(experiment)
    folder = as_directory(directory)
    found = [run for run in scan_and_warn(folder) if last_values(run)]
    if matching := [run for run in found if experiment in (None, run.experiment)]:
        return read_whole(matching[-1].path)
    others = ", ".join(dict.fromkeys(run.experiment for run in found))
    raise FileNotFoundError(
        f"{folder} has no run of {experiment!r} with any rows; it has runs of {others}"
        if others
        else f"{folder} has no run with any rows yet"
    )


def read_whole(folder: Path) -> Run:
    """With its rows read now, as the folder may grow or go before they are wanted. Listings leave them unread."""
    run = Run(folder)
    if run.status == "finished":  # its process may have been killed just after saying so
        artifacts.tidy(folder)
    run._read_metrics()
    if run._damage:
        warnings.warn(run._damage, stacklevel=3)
    return run


def runs(directory: PathLike = "runs") -> "DataFrame":
    """A DataFrame of the runs in `directory`, oldest first: status, path, parameters and each metric's last value.

    A run that cannot be read is left out, with a warning that says why.

    >>> def double(x: int = 1):
    ...     yield {"y": 2 * x}
    >>> _ = lab.run(double, {"x": 4}, progress=False, figures=False)
    >>> lab.runs()[["status", "x", "y"]]
         status  x  y
    0  finished  4  8
    """
    table = tabulate(scan_and_warn(as_directory(directory)))
    return table[[*OWN_COLUMNS, *(name for name in table if name not in OWN_COLUMNS)]]


def scan_and_warn(directory: Path) -> list[Run]:
    found, problems = scan(directory)
    for problem in problems:
        warnings.warn(f"left out a run: {problem}", stacklevel=3)
    return found


def scan(directory: Path, folders: Iterable[Path] | None = None) -> tuple[list[Run], list[str]]:
    """The readable runs (of all in `directory`, unless `folders` are given), oldest first, and the others' faults."""
    found, problems = [], []
    for folder in sorted(directory.glob("*") if folders is None else folders):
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


def labels(run: Run) -> Labels:
    return detail(run, "labels") or {}


def damage(run: Run) -> str | None:
    """What is wrong with the run's rows, which are read now if they have not been."""
    if run._metrics is None:
        run._read_metrics()
    return run._damage


def is_whole(run: Run) -> bool:
    """Whether the metrics file is there, and no shorter than it was when the run ended."""
    path = run.path / layout.METRICS
    return path.is_file() and path.stat().st_size >= (detail(run, "metrics_bytes") or 0)


def last_values(run: Run) -> Row:
    """Each metric's last value: from the record or, for a run that never wrote them there, from its last megabyte."""
    if detail(run, "last") is None:
        rows = reader.Rows(run.path, tail_bytes=reader.BLOCK_BYTES)
        run._record["last"] = {name: value for row in rows if row for name, value in row.items()}
    return run._record["last"]


def tabulate(found: list[Run], params: Iterable[Params] | None = None) -> "DataFrame":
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


def _column(values: list[Any]) -> "Series":
    import pandas as pd

    # A gap would turn whole numbers into floats, which round a 64-bit seed.
    too_long = any(isinstance(value, int) and abs(value) > 2**53 for value in values)
    return pd.Series(values, dtype=object if too_long else None)
