"""Running an experiment over a grid of parameters."""

import contextlib
import functools
import itertools
import math
import reprlib
import warnings
from collections.abc import Generator, Iterable, Mapping
from pathlib import Path
from typing import Any

from workbench._files import PathLike
from workbench.lab import _cluster, stored
from workbench.lab._recording import Recording
from workbench.lab._storage.provenance import Request
from workbench.lab._storage.writer import as_directory
from workbench.lab.definition import Experiment, name_of
from workbench.lab.parameters import Signature
from workbench.lab.running import ProgressBar
from workbench.lab.stored import Run

MOST_POINTS = 100_000


def sweep(
    experiment: Experiment,
    grid: Mapping[str, Any],
    *,
    directory: PathLike = "runs",
    executor: Any = None,
    reuse: bool = True,
    progress: bool = True,
) -> Any:
    """Run every combination of the grid's values, here or on a Dask `Client`, and return one DataFrame row a run.

    A value that is not a list is held fixed. A point that fails is a row with its `error`. Finished runs of the same
    function and parameters in `directory` are reused, unless `reuse` is False.
    """
    if executor is not None:
        _cluster.check_client(executor)
    folder = as_directory(directory)
    requests = _requests(experiment, grid)
    earlier = stored.scan(folder)[0] if reuse else []
    done = {stored.detail(run, "key"): run for run in earlier if run.status == "finished" and stored.is_whole(run)}
    waiting = [request for request in requests if request.key not in done]
    reused = len(requests) - len(waiting)
    if changed := sorted({name for each in requests if each.key in done for name in _changed(each, done[each.key])}):
        message = f"reusing runs that were made before {', '.join(changed)} changed; pass reuse=False to run them again"
        warnings.warn(message, stacklevel=2)

    with ProgressBar(f"{name_of(experiment)} sweep", shown=progress) as bar:
        paths = _cluster.run_all(executor, waiting, folder) if executor else _run_here(waiting, folder, bar)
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


def _requests(experiment: Experiment, grid: Mapping[str, Any]) -> list[Request]:
    """Each distinct point, checked before any is run."""
    signature = Signature(experiment)
    if not isinstance(grid, Mapping):
        raise TypeError(f"grid must be a dict such as {{'rate': [0.1, 0.2]}}, not {reprlib.repr(grid)}")
    axes = {name: _values(name, values) for name, values in grid.items()}
    if (points := math.prod(map(len, axes.values()))) > MOST_POINTS:
        raise ValueError(f"grid must have at most {MOST_POINTS:,} points, but has at least {points:,}")
    combinations = (dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values()))
    requests = Request.of(experiment, *map(signature.complete, combinations))
    return list({request.key: request for request in requests}.values())


def _changed(request: Request, earlier: Run) -> list[str]:
    before = stored.detail(earlier, "inputs") or {}
    return [name for name, digest in request.inputs.items() if before.get(name, digest) != digest]


def _values(name: str, values: Any) -> list[Any]:
    if isinstance(values, str | bytes | Mapping) or not isinstance(values, Iterable) or getattr(values, "ndim", 1) == 0:
        return [values]
    if not (listed := list(itertools.islice(values, MOST_POINTS + 1))):
        raise ValueError(f"grid[{name!r}] must have at least one value, but is empty")
    return listed


def _run_here(requests: list[Request], directory: Path, bar: ProgressBar) -> Generator[Path, None, None]:
    for done, request in enumerate(requests):
        recording = Recording(request, directory)
        yield recording.play_point(functools.partial(bar.follow, recording, done, len(requests)))
