"""Running an experiment over a grid of parameters."""

import contextlib
import functools
import itertools
import math
import reprlib
import warnings
from collections.abc import Generator, Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from workbench import _checks, _dask
from workbench._files import PathLike
from workbench.lab import _cluster, _reuse, _signals, stored
from workbench.lab._recording import Recording
from workbench.lab._storage import provenance
from workbench.lab._storage.provenance import Request
from workbench.lab._storage.writer import as_directory
from workbench.lab.definition import Experiment, Params, name_of
from workbench.lab.parameters import Parameter, Signature, nesting_of
from workbench.lab.running import ProgressBar
from workbench.lab.stored import Run

if TYPE_CHECKING:
    from distributed import Client
    from pandas import DataFrame

MOST_POINTS = 100_000


def sweep(
    experiment: Experiment,
    grid: Params,
    *,
    directory: PathLike = "runs",
    executor: "Client | None" = None,
    reuse: bool | Literal["stale"] = True,
    progress: bool = True,
    figures: bool = True,
) -> "DataFrame":
    """Run `experiment` for every combination of the lists in `grid`, and return a DataFrame with one row per run.

    A single value in `grid` is held fixed. A point that fails is a row with its `error`. The points run here, or on
    the workers of the Dask `Client` given as `executor`. `figures=False` draws no figure for each point, which is
    much quicker when points are short, and `progress=False` hides the progress bar.

    A finished run in `directory` is reused if it had the same function, parameters, kernels and kind of device.
    `reuse=False` runs every point, and `reuse="stale"` also accepts runs of older kernels or from another device.

    >>> def area(width: int = 1, height: int = 1):
    ...     yield {"area": width * height}
    >>> lab.sweep(area, {"width": [2, 3], "height": 10}, progress=False, figures=False)["area"].tolist()
    [20, 30]
    """
    if executor is not None:
        _dask.check_client(executor)
    if isinstance(reuse, str) and reuse != "stale":
        raise ValueError(f'reuse must be True, False or "stale", not {reuse!r}')
    figures = _checks.flag("figures", figures)
    folder = as_directory(directory)
    requests = _requests(experiment, grid)
    models_for = _cluster.device_models(executor) if executor else _device_models_here
    done = _reuse.reusable(requests, folder, models_for, stale=reuse == "stale") if reuse else {}
    waiting = [request for request in requests if request.key not in done]
    reused = len(requests) - len(waiting)

    with ProgressBar(f"{name_of(experiment)} sweep", shown=progress) as bar:
        if executor:
            paths = _cluster.run_all(executor, waiting, folder, figures)
        else:
            paths = _run_here(waiting, folder, figures, bar)
        with contextlib.closing(paths):
            for count, path in enumerate(paths, 1):
                run = Run(path)
                done[stored.detail(run, "key")] = run
                bar.show(count / len(waiting), f"{count}/{len(waiting)}")
        found = [done[request.key] for request in requests]
        bar.show(1.0, f"{len(waiting)} run, {reused} reused, {sum(run.status == 'failed' for run in found)} failed")

    if failure := next(filter(None, (stored.detail(done[each.key], "figure_error") for each in waiting)), None):
        warnings.warn(f"the runs are stored, but a figure failed:\n{failure}", stacklevel=2)
    return stored.tabulate(found, [{name: each.params[name] for name in grid} | each.params for each in requests])


def _requests(experiment: Experiment, grid: Params) -> list[Request]:
    """Each distinct point, checked before any is run."""
    signature = Signature(experiment)
    if not isinstance(grid, Mapping):
        raise TypeError(f"grid must be a dict such as {{'rate': [0.1, 0.2]}}, not {reprlib.repr(grid)}")
    axes = {name: _values(signature[name], values) for name, values in grid.items()}
    if (points := math.prod(map(len, axes.values()))) > MOST_POINTS:
        raise ValueError(f"grid must have at most {MOST_POINTS:,} points, but has at least {points:,}")
    combinations = (dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values()))
    requests = Request.of(experiment, *map(signature.complete, combinations))
    return list({request.key: request for request in requests}.values())


def _values(parameter: Parameter, values: Any) -> list[Any]:
    if _is_one_value(parameter, values):
        return [values]
    if not (listed := list(itertools.islice(values, MOST_POINTS + 1))):
        raise ValueError(f"grid[{parameter.name!r}] must have at least one value, but is empty")
    return listed


def _is_one_value(parameter: Parameter, values: Any) -> bool:
    if isinstance(values, str | bytes | Mapping) or not isinstance(values, Iterable) or getattr(values, "ndim", 1) == 0:
        return True
    # (64, 64) is one value of a parameter that takes a tuple, and [(64, 64), (32,)] or [None] are lists of values.
    is_candidate = isinstance(values, tuple) or (isinstance(values, list) and parameter.annotated)
    return is_candidate and nesting_of(values) <= parameter.nesting and all(item is not None for item in values)


def _device_models_here(chosen_device: Any) -> set[str | None]:
    return {provenance.place(chosen_device).get("device_model")}


def _run_here(requests: list[Request], directory: Path, figures: bool, bar: ProgressBar) -> Generator[Path, None, None]:
    for done, request in enumerate(requests):
        recording = Recording(request, directory, figures=figures)
        with _signals.stopping(recording):
            path = recording.play_point(functools.partial(bar.follow, recording, done, len(requests)))
        yield path
