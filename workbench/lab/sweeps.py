"""Running an experiment over a grid of parameters."""

import collections
import contextlib
import functools
import itertools
import math
import reprlib
import warnings
from collections.abc import Generator, Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from workbench import _checks, _dask
from workbench._files import PathLike
from workbench.lab import _cluster, _signals, stored
from workbench.lab._recording import Recording
from workbench.lab._storage import artifacts
from workbench.lab._storage.provenance import Request, point_of
from workbench.lab._storage.writer import as_directory
from workbench.lab.definition import Experiment, Params, name_of
from workbench.lab.parameters import Parameter, Signature, has_literal, nesting_of
from workbench.lab.running import ProgressBar
from workbench.lab.stored import Run

if TYPE_CHECKING:
    from distributed import Client
    from pandas import DataFrame

MOST_POINTS = 100_000
_HOW_TO_GO_ON = "The points that had finished are stored. Pass reuse=True to run only the others."


def sweep(
    experiment: Experiment,
    grid: Params,
    *,
    directory: PathLike = "runs",
    executor: "Client | None" = None,
    reuse: bool = False,
    progress: bool = True,
    figures: bool = True,
) -> "DataFrame":
    """Run `experiment` for every combination of the lists in `grid`, and return a DataFrame with one row per run.

    A single value in `grid` is held fixed. A point that fails is a row with its `error`. The points run here, or on
    the workers of the Dask `Client` given as `executor`. `figures=False` draws no figure for each point, which is
    much quicker when points are short, and `progress=False` hides the progress bar.

    Every point is run. With `reuse=True` you state that nothing else has changed, and a point is skipped if `directory`
    holds a whole, finished run with the same parameters and the same text of the function.

    >>> def area(width: int = 1, height: int = 1):
    ...     yield {"area": width * height}
    >>> lab.sweep(area, {"width": [2, 3], "height": 10}, progress=False, figures=False)["area"].tolist()
    [20, 30]
    """
    if executor is not None:
        _dask.check_client(executor)
    reuse, figures = _checks.flag("reuse", reuse), _checks.flag("figures", figures)
    folder = as_directory(directory)
    requests = _requests(experiment, grid)
    done = _reusable(requests, folder) if reuse else {}
    waiting = [request for request in requests if request not in done]

    with ProgressBar(f"{name_of(experiment)} sweep", shown=progress) as bar:
        if executor:
            paths = _cluster.run_all(executor, waiting, folder, figures)
        else:
            paths = _run_here(waiting, folder, figures, bar)
        try:
            with contextlib.closing(paths):
                for count, (request, path) in enumerate(paths, 1):
                    done[request] = Run(path)
                    bar.show(count / len(waiting), f"{count}/{len(waiting)}")
        except BaseException as error:
            if done or isinstance(error, KeyboardInterrupt):
                error.add_note(_HOW_TO_GO_ON)
            raise
        found = [done[request] for request in requests]
        failed = sum(run.status == "failed" for run in found)
        bar.show(1.0, f"{len(waiting)} run, {len(requests) - len(waiting)} reused, {failed} failed")

    if failure := next(filter(None, (done[each]._record.figure_error for each in waiting)), None):
        warnings.warn(f"the runs are stored, but a figure failed:\n{failure}", stacklevel=2)
    params = [{name: each.params[name] for name in grid} | each.params for each in requests]
    return stored.tabulate(found, params)


def _reusable(requests: list[Request], directory: Path) -> dict[Request, Run]:
    """The newest run of each point that is finished and whole, and was the same run from its first row to its last."""
    points = {request: point_of(request.record) for request in requests}
    # Two points that a record cannot tell apart are both run.
    wanted = {point for point, count in collections.Counter(points.values()).items() if count == 1}
    found: dict[str, Run] = {}
    for run in reversed(stored.scan(directory.glob("*"))[0]):
        record, point = run._record, point_of(run._record)
        is_mixed = any(each.changed or each.notes for each in record.continued)
        if point in wanted and point not in found and run.status == "finished" and not is_mixed:
            with contextlib.suppress(OSError, ValueError):
                run._read_rows(lambda row: None)
                for versions in record.artifacts.values():
                    artifacts.verified(run.path, versions, allow_edited_json=False)
                found[point] = run
    return {request: found[point] for request, point in points.items() if point in found}


def _requests(experiment: Experiment, grid: Params) -> list[Request]:
    """Each distinct point, checked before any is run."""
    signature = Signature(experiment)
    if not isinstance(grid, Mapping):
        raise TypeError(f"grid must be a dict such as {{'rate': [0.1, 0.2]}}, not {reprlib.repr(grid)}")
    axes = {name: _values(signature[name], values) for name, values in grid.items()}
    if (points := math.prod(map(len, axes.values()))) > MOST_POINTS:
        raise ValueError(f"grid must have at most {MOST_POINTS:,} points, but has at least {points:,}")
    combinations = (dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values()))
    return Request.of(experiment, *map(signature.complete, combinations))


def _values(parameter: Parameter, values: Any) -> list[Any]:
    if _is_one_value(parameter, values):
        return [values]
    if not (listed := list(itertools.islice(values, MOST_POINTS + 1))):
        raise ValueError(f"grid[{parameter.name!r}] must have at least one value, but is empty")
    checked = map(parameter.check, listed)
    return list({repr(value) if has_literal(value) else id(value): value for value in checked}.values())


def _is_one_value(parameter: Parameter, values: Any) -> bool:
    if isinstance(values, str | bytes | Mapping) or not isinstance(values, Iterable) or getattr(values, "ndim", 1) == 0:
        return True
    # (64, 64) is one value of a parameter that takes a tuple, and [(64, 64), (32,)] or [None] are lists of values.
    is_candidate = isinstance(values, tuple) or (isinstance(values, list) and parameter.annotated)
    return is_candidate and nesting_of(values) <= parameter.nesting and all(item is not None for item in values)


def _run_here(
    requests: list[Request], directory: Path, figures: bool, bar: ProgressBar
) -> Generator[tuple[Request, Path], None, None]:
    for done, request in enumerate(requests):
        recording = Recording(request, directory, figures=figures)
        with _signals.stopping(recording, _HOW_TO_GO_ON):
            path = recording.play_point(functools.partial(bar.follow, recording, done, len(requests)))
        yield request, path
