"""Reading stored runs: one as a Run, or a folder of them as a table."""

import functools
import inspect
import platform
import re
import warnings
import zlib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from workbench import _checks
from workbench._files import PathLike, as_path
from workbench.lab import _wording
from workbench.lab._storage import artifacts, figure_data, record
from workbench.lab._storage.record import FIGURE, FIGURE_DATA, METRICS, OWN_FILES, RECORD
from workbench.lab._storage.rows import RowReader, Table
from workbench.lab._storage.writer import as_directory, has_writer, name_in_folders
from workbench.lab.definition import (
    Draw,
    Experiment,
    Params,
    Row,
    check_experiment,
    figure_of,
    find_experiment,
    name_of,
)

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from pandas import DataFrame, Series

OWN_COLUMNS = ("experiment", "status", "error", "started", "duration_s", "ran_on", "path", "continued")

_FOLDER_NAME = re.compile(r"(?P<time>\d{8}-\d{6})-(?P<experiment>\w+)-[0-9a-f]+")


class Run:
    """The run stored in the folder `path`, as it was when loaded. `lab.load(run.path)` gives a newer view.

    `experiment` is its function's name, `source` that function's text, and `params` includes the defaults. `status` is
    "running", "finished", "stopped", "failed" or "interrupted", and `error` says why for the last two. `device` is
    where it ran, and `versions` are those of its libraries. `continued` has a dict for each time that it went on from
    a checkpoint, with the parameters that changed there. `damage` says what is wrong with a salvaged run.

    In a notebook, a Run shows its figure.
    """

    def __init__(self, path: PathLike, *, salvage: bool = False) -> None:
        self.path = as_path(path)
        self.damage: str | None = None
        self._salvage = salvage
        stored = self._read_record()
        if stored.status == "running" and not has_writer(self.path, stored):
            stored = self._read_record()  # it may have ended between the two looks
            if stored.status == "running":
                stored.status, stored.error = "interrupted", "its process died before the run ended"
        # Where a network disk does not share its locks, another machine's live run looks interrupted.
        has_surely_ended = stored.status != "interrupted" or stored.host == platform.node()
        if stored.status not in ("running", "finished"):
            artifacts.tidy(self.path, has_surely_ended=has_surely_ended)
        self._record, self._last = stored, stored.last
        self.experiment, self.source, self.params = stored.experiment, stored.source, stored.params
        self.status, self.error = stored.status, stored.error
        self.device, self.versions = stored.device, stored.versions
        self.continued = [msgspec.structs.asdict(each) for each in stored.continued]

    @functools.cached_property
    def metrics(self) -> "DataFrame":
        """The rows, as a DataFrame whose first column is the x-axis."""
        table = Table()
        self._read_rows(table.append)
        return table.frame()

    def artifact(self, filename: str) -> Path:
        """The path of the artefact `filename`, once its files have been compared with their checksums.

        Raises ValueError if one is missing or has changed (JSON files may be edited). `run.path / filename` is the
        same path, unchecked.
        """
        listed = (self._read_record() if self.status in ("running", "interrupted") else self._record).artifacts
        by_made_name = (each for each in listed.values() if filename in each[-1].top_level_names())
        if versions := listed.get(filename) or next(by_made_name, None):
            saved = artifacts.verified(self.path, versions, allow_edited_json=True)
            return artifacts.path_of(self.path, filename, saved)
        present = sorted(path.name for path in self.path.glob("[!.]*") if path.name not in OWN_FILES)
        if filename not in present:
            choices = f"choose from {', '.join(present)}" if present else "it has none"
            raise FileNotFoundError(f"{self.path} has no artefact {filename!r}; {choices}")
        return self.path / filename  # from version 1 of the format, or saved just before the run was killed

    def figure(self, draw: Draw | Experiment | None = None) -> "Figure":
        """The run's figure, drawn afresh as a Matplotlib Figure that you can restyle, or save as PDF or SVG.

        A run holds data and no code, so a figure of your own is drawn by `draw`, which is a drawing function or an
        experiment that has one. By default it is the experiment of this run's name, if that is built in or defined in
        this process. If it is not, or needs values that the run did not store, a warning says that you get the plain
        plots of the metrics.

        >>> def fall():
        ...     yield from ({"t": t, "h": 20 - 4.9 * t**2} for t in range(3))
        >>> figure = lab.run(fall, progress=False, figures=False).figure()
        >>> figure.axes[0].set_ylabel("height (m)").get_text()
        'height (m)'
        >>> figure.savefig("fall.pdf")
        """
        from workbench.lab import _figures  # Matplotlib takes a second to import

        plain, latest_row = _figures.plain_drawing(self._record.labels), self._latest_row()
        if draw is not None:
            given: Any = draw
            if not callable(given):
                raise TypeError(f"draw must be an experiment or a function that draws a figure, not {given!r}")
            is_experiment = inspect.isgeneratorfunction(inspect.unwrap(given))
            own = figure_of(given) or (plain if is_experiment else given)
            return _figures.compose(own, self.metrics.copy(), latest_row)
        experiment = find_experiment(self._record.module, self.experiment)
        reason = "is not defined here. Define or import the experiment, or pass it to figure()"
        if found := experiment and figure_of(experiment):
            try:
                return _figures.compose(found, self.metrics.copy(), latest_row)
            except Exception as error:
                reason = f"cannot be drawn from what the run stored ({_wording.error_line(error)})"
        if found or self._record.has_own_figure:
            warnings.warn(f"these are the plain plots of {self.experiment}, as its own figure {reason}", stacklevel=2)
        return _figures.compose(plain, self.metrics, {})

    def _latest_row(self) -> Row:
        path, crc32, stored = self.path / FIGURE_DATA, self._record.figure_data_crc32, {}
        if crc32 is not None and path.is_file():
            try:
                if zlib.crc32(content := path.read_bytes()) != crc32:
                    raise ValueError("it does not match its checksum")
                stored = figure_data.decode(content)
            except ValueError as error:
                self._report(f"{path} is damaged or was changed: {error}")
        return last_values(self) | stored

    def _read_record(self) -> record.Record:
        stored, is_whole = record.read(self.path)
        if not is_whole:
            self._report(f"{self.path / RECORD} is damaged or was changed: it does not match its checksum")
        return stored

    def _read_rows(self, take: Callable[[Row], object]) -> None:
        reader = RowReader(self.path, self._record)
        for row in filter(None, reader):
            take(row)
        if reader.damage:
            self._report(reader.damage)

    def _report(self, damage: str) -> None:
        if not self._salvage:
            raise ValueError(f"{damage}. lab.load(path, salvage=True) gives what can be saved")
        self.damage = damage

    def __repr__(self) -> str:
        continued = f", {_wording.continued(self._record.continued)}" if self.continued else ""
        return f"<Run of {self.experiment}: {self.status}, on {self.device or 'no device'}{continued}>"

    def _repr_png_(self) -> tuple[bytes, dict[str, str]] | None:
        from workbench.lab import _figures  # Matplotlib takes a second to import

        png = (self.path / FIGURE).read_bytes() if (self.path / FIGURE).is_file() else b""
        if not png or self._record.figure_crc32 not in (None, zlib.crc32(png)):
            if self.metrics.empty:
                return None
            png = _figures.render(_figures.plain_drawing(self._record.labels), self.metrics, {})
        return png, _figures.DISPLAY_METADATA


def load(path: PathLike, *, salvage: bool = False) -> Run:
    """The run stored in the folder `path`, as the `path` column of `lab.runs` or `lab.sweep` names it.

    A damaged run raises ValueError. With `salvage=True` you get the rows that can still be read instead, some of which
    may be wrong, and `run.damage` says what was found.
    """
    folder = as_path(path).absolute()
    if folder.name in OWN_FILES and folder.is_file():
        folder = folder.parent
    if not folder.exists():
        raise FileNotFoundError(f"path must be a run's folder, but {folder} does not exist")
    if not (folder / RECORD).exists():
        raise ValueError(f"path must be one run's folder, but {folder} has no {RECORD}; lab.runs lists runs")
    run = Run(folder, salvage=_checks.flag("salvage", salvage))
    if run.status == "finished":  # its process may have been killed just after saying so
        artifacts.tidy(folder)
    _ = run.metrics  # read now, as the folder may grow or go before they are wanted
    return run


def latest(experiment: Experiment | str | None = None, directory: PathLike = "runs") -> Run:
    """The newest run in `directory` that has any rows: the way back to your work after a restart.

    `experiment`, a function or its name, keeps to the runs of that experiment.
    """
    if experiment is not None and not isinstance(experiment, str):
        check_experiment(experiment)
        experiment = name_of(experiment)
    folder = as_directory(directory)
    if run := newest(folder, experiment, last_values):
        return load(run.path)
    others = ", ".join(dict.fromkeys(run.experiment for run in listed(folder)[0] if last_values(run)))
    raise FileNotFoundError(
        f"{folder} has no run of {experiment!r} with any rows; it has runs of {others}"
        if others
        else f"{folder} has no run with any rows yet"
    )


def runs(directory: PathLike = "runs") -> "DataFrame":
    """A DataFrame of the runs in `directory`, oldest first: status, path, parameters and each metric's last value.

    A folder that cannot be read as a run is left out, with a warning that says why.
    """
    found, unreadable = listed(as_directory(directory))
    for problem in unreadable.values():
        warnings.warn(f"left out a run: {problem}", stacklevel=2)
    table = tabulate(found)
    own = [name for name in OWN_COLUMNS if name in table]
    return table[[*own, *(name for name in table if name not in own)]]


def scan(folders: Iterable[Path]) -> tuple[list[Run], dict[Path, str]]:
    """The runs whose records can be read, oldest first, and what is wrong with each of the others."""
    found, unreadable = [], {}
    for folder in sorted(folders):
        try:
            if folder.name.startswith(".") or not folder.is_dir():
                continue
            if (folder / RECORD).exists():
                found.append(Run(folder))
            elif (folder / METRICS).exists() and (folder / METRICS).stat().st_size:
                unreadable[folder] = f"{folder} has lost its {RECORD}"
        except (OSError, ValueError) as error:
            unreadable[folder] = str(error)
    return sorted(found, key=lambda run: run._record.started), unreadable


def listed(directory: Path) -> tuple[list[Run], dict[Path, str]]:
    """As `scan`, for a list that shows every run's last values."""
    found, unreadable = scan(directory.glob("*"))
    for run in found:
        try:
            last_values(run)
        except (OSError, ValueError) as error:
            unreadable[run.path] = str(error)
    return [run for run in found if run.path not in unreadable], unreadable


def newest(directory: Path, experiment: str | None, fits: Callable[[Run], object]) -> Run | None:
    """The newest run that fits. Raises ValueError if, going by its folder's name, an unreadable one may be newer."""
    found, unreadable = scan(directory.glob("*"))
    run = next((run for run in reversed(found) if experiment in (None, run.experiment) and fits(run)), None)
    since = f"{run._record.started:%Y%m%d-%H%M%S}" if run else ""
    for folder, problem in unreadable.items():
        name = _FOLDER_NAME.fullmatch(folder.name)
        is_other = name and experiment and name["experiment"] != name_in_folders(experiment)
        if not (is_other or (name and name["time"] < since)):
            raise ValueError(f"{problem}. It may be the newest run; to use an older one, move it out of {directory}")
    return run


def last_values(run: Run) -> Row:
    """Each metric's last value: from the record or, for a run that never wrote them there, from its rows."""
    if run._last is None:
        last: Row = {}
        run._read_rows(last.update)
        run._last = last
    return run._last


def tabulate(found: list[Run], params: Iterable[Params] | None = None) -> "DataFrame":
    """One row a run: parameters (the stored ones, unless given), then last values, then what the laboratory knows."""
    import pandas as pd

    settings = [
        {column_of(name): value for name, value in each.items()} for each in params or (run.params for run in found)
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
    if any(run.continued for run in found):
        columns["continued"] = _column([_wording.continued(run._record.continued) or None for run in found])
    return pd.DataFrame(
        columns
        | {
            "error": pd.Series([run.error for run in found], dtype=object),
            "experiment": _column([run.experiment for run in found]),
            "started": pd.to_datetime([run._record.started for run in found], utc=True),
            "duration_s": pd.Series([run._record.duration_s for run in found], dtype=float),
            "ran_on": _column([run.device for run in found]),
            "path": _column([str(run.path) for run in found]),
        }
    )


def column_of(parameter: str) -> str:
    return f"param_{parameter}" if parameter in OWN_COLUMNS else parameter


def _column(values: list[Any]) -> "Series":
    import pandas as pd

    # A gap would turn whole numbers into floats, which round a 64-bit seed.
    too_long = any(isinstance(value, int) and abs(value) > 2**53 for value in values)
    return pd.Series(values, dtype=object if too_long else None)
