"""Files of one population's or input's spikes: KNP's HDF5, JSON and text, and tables as spreadsheets save them."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from workbench._files import PathLike, read_text, replacing
from workbench.spiking import _hdf5 as hdf5
from workbench.spiking import _limits as limits
from workbench.spiking import _spike_tables
from workbench.spiking._inputs import spike_rows

if TYPE_CHECKING:
    import pandas as pd

_MAGIC, _VERSION = 2682, [0, 1]
_MAX_TEXT_BYTES = 128 << 20
_MAX_SPIKES = 1 << 28
_SUFFIXES = {".h5": "hdf5", ".hdf5": "hdf5", ".json": "json", ".csv": "csv"}
_INDEX = limits.Range(0, limits.MAX_STEP, np.int64)


def read_spikes(path: PathLike, *, format: str | None = None, time_per_step: float = 1.0) -> "pd.DataFrame":
    """The columns `step` and `neuron`, after `trial` if a table has it, sorted. They can be an input of `run`.

    `format` is "hdf5", "json", "csv", or "text" for KNP's one line of indices a step; the first three are recognised.
    An HDF5 file's timestamps are divided by `time_per_step`.
    """
    import pandas as pd

    path, time_per_step = Path(path), limits.positive("time_per_step", time_per_step)
    if format not in (None, "hdf5", "json", "csv", "text"):
        raise ValueError(f'format must be "hdf5", "json", "csv" or "text", got {format!r}')
    with path.open("rb") as file:
        head = file.read(4)
    if head == b"PK\x03\x04":
        raise ValueError(f"{path} is a workbook or an archive; save the sheet as CSV")
    if format == "hdf5" or (format is None and (head == b"\x89HDF" or _SUFFIXES.get(path.suffix.lower()) == "hdf5")):
        with hdf5.reading(path) as file:
            rows = _from_hdf5(file, time_per_step)
    else:
        # Excel's plain CSV is in Windows's code page, and only the digits matter here.
        text = read_text(path, _MAX_TEXT_BYTES, fallback="cp1252")
        looks_like_json = text.lstrip()[:1] in ("{", "[") or path.suffix.lower() == ".json"
        try:
            if time_per_step != 1:
                raise ValueError("time_per_step is for HDF5 files; other formats hold steps")
            if format == "json" or (format is None and looks_like_json):
                rows = _from_json(text)
            elif format == "text":
                rows = _spike_tables.from_knp_text(text)
            else:
                rows = _spike_tables.from_table(
                    text, needs_header=format is None and path.suffix.lower() not in (".csv", ".tsv")
                )
        except (TypeError, ValueError) as error:
            raise ValueError(f"{path}: {error}") from None
    return pd.DataFrame(_sorted(rows), columns=["trial", "step", "neuron"][-rows.shape[1] :])


def write_spikes(path: PathLike, spikes: Any, *, time_per_step: float = 1.0) -> None:
    """Write a DataFrame of spikes, or rows of [step, neuron], as the suffix says: KNP's .h5 or .json, or .csv.

    Only CSV holds trials. An HDF5 file's timestamps are the steps times `time_per_step`.
    """
    format, time_per_step = _SUFFIXES.get(Path(path).suffix.lower()), limits.positive("time_per_step", time_per_step)
    if format is None:
        raise ValueError(f"path must end in one of {', '.join(_SUFFIXES)}, got {Path(path).name!r}")
    if format != "hdf5" and time_per_step != 1:
        raise ValueError("time_per_step is for HDF5 files; other formats hold steps")
    batched = (
        "trial" in spikes.columns if hasattr(spikes, "columns") else limits.as_array("spikes", spikes).shape[1:] == (3,)
    )
    if batched and format != "csv":
        raise ValueError("KNP's spike files hold one trial: pick one and drop the trial column, or write a .csv")
    rows = _sorted(limits.integers("spikes", spike_rows("spikes", spikes, batched=batched), _INDEX))
    with replacing(path) as temporary:
        if format == "hdf5":
            _to_hdf5(temporary, rows, time_per_step)
        elif format == "json":
            temporary.write_text(json.dumps(_as_json(rows)) + "\n")
        else:
            np.savetxt(temporary, rows, "%d", ",", header="trial," * batched + "step,neuron", comments="")


def _sorted(rows: np.ndarray) -> np.ndarray:
    return rows[np.lexsort(rows.T[::-1])]


def _check_magic(magic: Any) -> None:
    if not np.array_equal(np.ravel(magic), [_MAGIC]):
        raise ValueError(f"this is not one of KNP's spike files: its attribute magic is {magic!r}, not {_MAGIC}")


def _pairs(steps: Any, neurons: Any) -> np.ndarray:
    steps, neurons = limits.integers("timestamps", steps, _INDEX), limits.integers("node_ids", neurons, _INDEX)
    if steps.ndim != 1 or steps.shape != neurons.shape:
        raise ValueError(
            f"timestamps and node_ids must be lists of one length, got {steps.size:,} and {neurons.size:,}"
        )
    return np.column_stack([steps, neurons])


def _steps(timestamps: np.ndarray, time_per_step: float) -> np.ndarray:
    """Truncates, as KNP does, except where only float32's rounding put a timestamp short of its step."""
    ratios = timestamps.astype(float) / time_per_step
    nearest = np.rint(ratios)
    products = np.float32(nearest * time_per_step), np.float32(nearest) * np.float32(time_per_step)
    return np.where((timestamps == products[0]) | (timestamps == products[1]), nearest, np.floor(ratios))


def _from_hdf5(file: Any, time_per_step: float) -> np.ndarray:
    _check_magic(file.attrs.get("magic"))
    group = hdf5.member(file, "spikes")
    group = group.get("internal", group)
    count = hdf5.length(group, "timestamps", _MAX_SPIKES)
    neurons = hdf5.column(group, "gids" if "gids" in group else "node_ids", count)
    return _pairs(_steps(hdf5.column(group, "timestamps", count), time_per_step), neurons)


def _to_hdf5(path: Path, rows: np.ndarray, time_per_step: float) -> None:
    timestamps = (rows[:, 0] * time_per_step).astype("<f4")
    if (lost := rows[_steps(timestamps, time_per_step) != rows[:, 0], 0]).size:
        raise ValueError(f"KNP's float32 timestamps cannot hold step {lost[0]:,}; write a .json or .csv file")
    with hdf5.h5py().File(path, "w") as file:
        file.attrs["magic"], file.attrs["version"] = np.int32(_MAGIC), np.array(_VERSION, "<i4")
        group = file.create_group("spikes")
        group.attrs["sorting"] = "by_timestamps"
        group["node_ids"], group["timestamps"] = rows[:, 1].astype("<i8"), timestamps
        group["timestamps"].attrs["units"] = "step"


def _from_json(text: str) -> np.ndarray:
    try:
        content = json.loads(text)
        magic = {each["name"]: each["value"] for each in content["attributes"]}.get("magic")
        lists = [content["spikes"][name]["value"] for name in ("timestamps", "node_ids")]
    except json.JSONDecodeError as error:
        raise ValueError(f"it is not valid JSON ({error})") from None
    except (KeyError, TypeError):
        raise ValueError(
            "KNP's JSON has attributes, and the lists spikes.timestamps.value and spikes.node_ids.value"
        ) from None
    _check_magic(magic)
    return _pairs(*lists)


def _as_json(rows: np.ndarray) -> dict[str, Any]:
    lists = {
        name: {"shape": [len(rows)], "value": rows[:, i].tolist()} for i, name in enumerate(("timestamps", "node_ids"))
    }
    return {
        "attributes": [{"name": "magic", "value": _MAGIC}, {"name": "version", "value": _VERSION}],
        "spikes": {"attributes": [{"name": "sorting", "value": "by_time"}]} | lists,
    }
