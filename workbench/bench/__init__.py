"""Benchmarks. An area is a set of named cases, and each case checks its results before it times them."""

import fnmatch
import importlib
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

from workbench._files import PathLike
from workbench.bench import _table
from workbench.bench._results import Result, WrongResult
from workbench.device import Device, DeviceLike, resolve

if TYPE_CHECKING:
    import pandas as pd

__all__ = ["AREAS", "cases", "run"]

AREAS = ("launch", "tensor", "lm", "spiking", "mining", "operators")


def cases(areas: Sequence[str] = AREAS) -> list[str]:
    """The names of the cases, in the order in which they run.

    Args:
        areas: Areas such as "mining", or cases such as "tensor:softmax". A case may hold wildcards: "lm:decode*".
    """
    chosen: list[str] = []
    for selection in [areas] if isinstance(areas, str) else areas:
        area, _, pattern = selection.partition(":")
        if area not in AREAS:
            raise ValueError(f"there is no area {area!r}; the areas are {', '.join(AREAS)}")
        names = fnmatch.filter(_cases_of(area), pattern or "*")
        if not names:
            raise ValueError(f"{area} has no case {pattern!r}; its cases are {', '.join(_cases_of(area))}")
        chosen += [f"{area}:{name}" for name in names]
    return list(dict.fromkeys(chosen))


def run(areas: Sequence[str] = AREAS, device: DeviceLike = "auto") -> "pd.DataFrame":
    """Check and measure some areas, or single cases, on one device.

    Args:
        areas: What to measure, as for `cases`. A case that needs a missing package is skipped with a warning.
        device: "auto", "cpu", "cuda" or "cuda:N".

    Returns:
        One row for each measurement. Its `advantage` is how many times better it is than its baseline.
    """
    import pandas as pd

    chosen, rows = resolve(device), []
    for case in cases(areas):
        try:
            for result in _results(case, chosen):
                rows.append(_table.as_row(case, result, chosen))
        except ModuleNotFoundError as error:
            warnings.warn(f"{case} was skipped: {error}", stacklevel=2)
    return pd.DataFrame(rows, columns=_table.COLUMNS)


def main(areas: Sequence[str], device: DeviceLike = "auto", json_path: PathLike | None = None) -> int:
    """`workbench bench`. Fails when a result is wrong; a missed bar only shows in the table."""
    selected, chosen, rows, failures = cases(areas or AREAS), resolve(device), [], 0
    print(f"{chosen}\n\n{_table.HEADER}", flush=True)
    for case in selected:
        try:
            for result in _results(case, chosen):
                rows.append(_table.as_row(case, result, chosen))
                print(_table.as_line(case, result), flush=True)
        except ModuleNotFoundError as error:
            print(f"{case}: skipped: {error}", flush=True)
        except WrongResult as error:
            failures += 1
            print(f"{case}: WRONG RESULT, not timed: {error}", flush=True)
        if json_path is not None:
            _table.save(json_path, rows)
    return int(failures > 0)


def _cases_of(area: str) -> dict[str, Callable[[Device], Iterable[Result]]]:
    return importlib.import_module(f"{__name__}._areas.{area}").CASES


def _results(case: str, device: Device) -> Iterator[Result]:
    area, _, name = case.partition(":")
    yield from _cases_of(area)[name](device)
    if device.is_gpu:
        from workbench._runtime import memory

        memory.release_cached(device.index)
        if torch := sys.modules.get("torch"):
            torch.cuda.empty_cache()
