"""Benchmarks. Each area is a module whose `run(device)` checks results, times them and yields Results."""

import importlib
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from workbench._files import PathLike
from workbench.bench.results import Result, WrongResult
from workbench.device import Device, DeviceLike, resolve

if TYPE_CHECKING:
    import pandas as pd

__all__ = ["AREAS", "run"]

AREAS = ("launch", "tensor", "lm", "spiking", "mining", "operators")


def run(areas: Sequence[str] = AREAS, device: DeviceLike = "auto") -> "pd.DataFrame":
    """Measure some areas on one device. A row's `advantage` is how many times better it is than its baseline."""
    import pandas as pd

    from workbench.bench.table import COLUMNS, as_row

    chosen = resolve(device)
    rows = [as_row(area, result, chosen) for area in _checked(areas) for result in _results(area, chosen)]
    return pd.DataFrame(rows, columns=COLUMNS)


def main(areas: Sequence[str], device: DeviceLike = "auto", json_path: PathLike | None = None) -> int:
    """`workbench bench`. Fails when a result is wrong; a missed bar only shows in the table."""
    from workbench.bench import table

    areas, chosen, rows, failures = _checked(areas or AREAS), resolve(device), [], 0
    print(f"{chosen}\n\n{table.HEADER}", flush=True)
    for area in areas:
        try:
            for result in _results(area, chosen):
                rows.append(table.as_row(area, result, chosen))
                print(table.as_line(area, result), flush=True)
        except ModuleNotFoundError as error:
            print(f"{area}: skipped: {error}", flush=True)
        except WrongResult as error:
            failures += 1
            print(f"{area}: WRONG RESULT, not timed: {error}", flush=True)
        if json_path is not None:
            table.save(json_path, rows)
    return int(failures > 0)


def _checked(areas: Sequence[str]) -> list[str]:
    names = [areas] if isinstance(areas, str) else list(areas)
    if unknown := [name for name in names if name not in AREAS]:
        raise ValueError(f"areas names {unknown[0]!r}; the areas are {', '.join(AREAS)}")
    return names


def _results(area: str, device: Device) -> Iterator[Result]:
    yield from importlib.import_module(f"{__name__}.{area}").run(device)
    if device.is_gpu:
        from workbench.launch import memory

        memory.release_cached(device.index)
