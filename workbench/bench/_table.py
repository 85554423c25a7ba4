"""Results as text, as rows of a DataFrame and as JSON."""

import dataclasses
import datetime
import json
from typing import Any

from workbench._files import PathLike, replacing
from workbench.bench._results import Result
from workbench.device import Device
from workbench.doctor import versions

FORMAT_VERSION = 1
COLUMNS = ["area", *(field.name for field in dataclasses.fields(Result)), "advantage", "meets_bar", "device", "case"]
_LAYOUT = "{:<24} {:<52} {:>26}  {:<34} {:>9}  {}"
HEADER = _LAYOUT.format("case", "measurement", "median ± spread", "baseline", "advantage", "bar")


def as_row(case: str, result: Result, device: Device) -> dict[str, Any]:
    derived = {"advantage": result.advantage, "meets_bar": result.meets_bar, "device": device.model}
    return {"area": case.partition(":")[0], **dataclasses.asdict(result), **derived, "case": case}


def as_line(case: str, result: Result) -> str:
    spread = "" if result.spread is None else f" ± {_number(result.spread, 2)}"
    baseline = "" if result.baseline is None else f"{result.baseline_name} {_number(result.baseline)}"
    advantage = "" if result.advantage is None else f"{result.advantage:.2f}×"
    bar = "" if result.meets_bar is None else f"{result.bar:.2f}× {'met' if result.meets_bar else 'MISSED'}"
    ours = f"{_number(result.value)}{spread} {result.unit}"
    line = _LAYOUT.format(case, result.name, ours, baseline, advantage, bar).rstrip()
    return f"{line}  ({result.note})" if result.note else line


def save(path: PathLike, rows: list[dict[str, Any]]) -> None:
    document = {"version": FORMAT_VERSION, "date": str(datetime.date.today()), "libraries": versions(), "results": rows}
    with replacing(path) as temporary:
        temporary.write_text(json.dumps(document, indent=1, default=lambda number: number.item()), encoding="utf-8")


def _number(value: float, digits: int = 4) -> str:
    return f"{value:,.0f}" if abs(value) >= 10**digits - 1 else f"{value:.{digits}g}"
