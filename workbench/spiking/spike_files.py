"""Files of spikes: tables, standard SONATA, NEST's text, and KNP's HDF5, JSON and text."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from workbench import _checks
from workbench._files import UNICODE, PathLike, as_path, read_text, replacing
from workbench.spiking import _hdf5 as hdf5
from workbench.spiking import _limits as limits
from workbench.spiking import _spike_tables, _spike_times
from workbench.spiking._inputs import spike_rows

if TYPE_CHECKING:
    import pandas as pd

_MAGIC, _VERSION = 2682, [0, 1]
_MAX_TEXT_BYTES = 128 << 20
_MAX_SPIKES = 1 << 28
_FORMATS = "csv", "sonata", "nest", "hdf5", "json", "text"
_SUFFIXES = {".h5": "hdf5", ".hdf5": "hdf5", ".json": "json", ".csv": "csv"}
_SONATA_SORTINGS = {"none": 0, "by_id": 1, "by_time": 2}
_INDEX = limits.Range(0, limits.MAX_STEP, np.int64)
# Excel's plain CSV is in a Windows code page. Only the digits matter, and latin_1 has the bytes that cp1252 lacks.
_ENCODINGS = (*UNICODE, "cp1252", "latin_1")


def read_spikes(
    path: PathLike,
    *,
    format: str | None = None,
    time_per_step: float | None = None,
    population: str | None = None,
    ignore_columns: str | Iterable[str] = (),
) -> "pd.DataFrame":
    """Read the spikes of one population or input, in the form that `Simulator.run` takes as an input.

    A table's column of neurons may also be called `line`, `node_ids` or `sender`. SONATA's times are in ms unless their
    `units` say s or µs, and its early layout with `/spikes/gids` is read too. KNP's timestamps need no `time_per_step`
    if all are whole, unless the file notes that we wrote it with another length of step.

    Args:
        path: The file.
        format: "csv", "sonata" or "nest", or KNP's "hdf5", "json" or "text". It is usually told from the content.
        time_per_step: The length of a step in ms, which a file that holds times needs.
        population: Which population to read, if the file holds several.
        ignore_columns: The names of a table's further columns that leave each row one spike of one trial.

    Returns:
        The columns `step` and `neuron`, after `trial` if a table has it, sorted.

    >>> _ = Path("spikes.csv").write_text("neuron;time (ms)\\n3;0,2\\n1;0,1")
    >>> spiking.read_spikes("spikes.csv", time_per_step=0.1).values.tolist()
    [[0, 1], [1, 3]]
    """
    import pandas as pd

    path = as_path(path)
    if time_per_step is not None:
        time_per_step = _checks.positive("time_per_step", time_per_step)
    if format is not None and format not in _FORMATS:
        raise ValueError(f"format must be one of {', '.join(map(repr, _FORMATS))}, got {format!r}")
    with path.open("rb") as file:
        head = file.read(4)
    if head == b"PK\x03\x04":
        raise ValueError(f"{path} is a workbook or an archive; save the sheet as CSV")
    looks_like_hdf5 = head == b"\x89HDF" or _SUFFIXES.get(path.suffix.lower()) == "hdf5"
    if format in ("hdf5", "sonata") or (format is None and looks_like_hdf5):
        with hdf5.reading(path) as file:
            rows = _from_hdf5(file, format, time_per_step, population)
    else:
        text = read_text(path, _MAX_TEXT_BYTES, encodings=_ENCODINGS)
        try:
            ignored = {ignore_columns} if isinstance(ignore_columns, str) else set(ignore_columns)
            rows = _from_text(
                text, format, path.suffix.lower(), _spike_tables.Choices(time_per_step, population, ignored)
            )
        except (TypeError, ValueError) as error:
            raise ValueError(f"{path}: {error}") from None
    return pd.DataFrame(_sorted(rows), columns=["trial", "step", "neuron"][-rows.shape[1] :])


def write_spikes(
    path: PathLike, spikes: Any, *, time_per_step: float | None = None, population: str | None = None
) -> None:
    """Write spikes as a table (.csv), as standard SONATA (.h5), or in one of KNP's forms (.h5 or .json).

    Args:
        path: The file. An .h5 file is standard SONATA if its populations are named, and otherwise KNP's.
        spikes: A DataFrame of spikes, or rows of [step, neuron]; only a table can also hold trials. For SONATA, it may
            be a dict of those by population.
        time_per_step: The length of a step in ms, which SONATA needs. KNP's .h5 file holds steps without it.
        population: The name to store the spikes under in a SONATA file.

    >>> spiking.write_spikes("spikes.h5", [[0, 3], [7, 1]], time_per_step=0.1, population="thalamus")
    >>> spiking.read_spikes("spikes.h5", time_per_step=0.1).values.tolist()
    [[0, 3], [7, 1]]
    """
    path = as_path(path)
    if time_per_step is not None:
        time_per_step = _checks.positive("time_per_step", time_per_step)
    if (format := _SUFFIXES.get(path.suffix.lower())) is None:
        raise ValueError(f"path must end in one of {', '.join(_SUFFIXES)}, got {path.name!r}")
    is_sonata = population is not None or isinstance(spikes, Mapping)
    if format != "hdf5" and (time_per_step not in (None, 1) or is_sonata):
        raise ValueError("time_per_step and populations are for HDF5 files; other formats hold one population's steps")
    with replacing(path) as temporary:
        if is_sonata:
            populations = spikes if population is None else {population: spikes}
            _to_sonata(temporary, populations, _spike_times.required(time_per_step))
        elif format == "hdf5":
            _to_knp_hdf5(temporary, _rows_of(spikes), time_per_step or 1.0)
        elif format == "json":
            temporary.write_text(json.dumps(_as_json(_rows_of(spikes))) + "\n")
        else:
            rows = _rows_of(spikes, allow_trials=True)
            header = ",".join(["trial", "step", "neuron"][-rows.shape[1] :])
            np.savetxt(temporary, rows, "%d", ",", header=header, comments="")


def _rows_of(spikes: Any, *, allow_trials: bool = False) -> np.ndarray:
    is_table = hasattr(spikes, "columns")
    batched = "trial" in spikes.columns if is_table else limits.as_array("spikes", spikes).shape[1:] == (3,)
    if batched and not allow_trials:
        raise ValueError("this format holds one trial: pick one and drop the trial column, or write a .csv")
    return _sorted(limits.integers("spikes", spike_rows("spikes", spikes, batched=batched), _INDEX))


def _from_text(text: str, format: str | None, suffix: str, choices: _spike_tables.Choices) -> np.ndarray:
    if format is None and (text.lstrip()[:1] in ("{", "[") or suffix == ".json"):
        format = "json"
    if format == "nest" or (format is None and suffix == ".gdf"):
        _refuse_population(choices.population)
        return _spike_tables.from_nest(text, choices)
    if format in ("json", "text"):
        _refuse_population(choices.population)
        _spike_times.refuse_for_steps(choices.time_per_step)
        return _from_json(text) if format == "json" else _spike_tables.from_knp_text(text)
    return _spike_tables.from_table(text, choices, needs_header=format is None and suffix not in (".csv", ".tsv"))


def _refuse_population(population: str | None) -> None:
    if population is not None:
        raise ValueError(f"it names no populations, so population={population!r} cannot be chosen")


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


def _from_hdf5(file: Any, format: str | None, time_per_step: float | None, population: str | None) -> np.ndarray:
    """SONATA has a group for each population in /spikes. Early SONATA, like KNP, has the datasets themselves there."""
    group = hdf5.member(file, "spikes")
    if "timestamps" in group:
        _refuse_population(population)
    else:
        group = group[_spike_tables.choose_population(list(group), population)]
    count = hdf5.length(group, "timestamps", _MAX_SPIKES)
    unit = hdf5.text(group["timestamps"].attrs.get("units", "")).lower()
    times = hdf5.column(group, "timestamps", count)
    neurons = hdf5.column(group, "gids" if "gids" in group else "node_ids", count)
    if format != "sonata" and (unit in ("step", "steps") or (not unit and (format or _has_knps_layout(file, group)))):
        _check_magic(file.attrs.get("magic"))
        if "time_per_step" in group.attrs or np.any(times % 1):
            _spike_times.required(time_per_step)
        return _pairs(_spike_times.steps_starting_at(times, time_per_step or 1.0), neurons)
    if (ms_per_unit := _spike_times.MS_PER_UNIT.get(unit or "ms")) is None:
        raise ValueError(f"{group.name}/timestamps has the units {unit!r}; SONATA's are ms, s or µs")
    return _pairs(_spike_times.steps_ending_at(times, _spike_times.required(time_per_step) / ms_per_unit), neurons)


def _has_knps_layout(file: Any, group: Any) -> bool:
    """For a file with no units. Both formats have the same magic number, but SONATA's is unsigned."""
    is_signed = np.asarray(file.attrs.get("magic")).dtype.kind == "i"
    return is_signed and (group.name == "/spikes/internal" or (group.name == "/spikes" and "gids" not in group))


def _to_knp_hdf5(path: Path, rows: np.ndarray, time_per_step: float) -> None:
    timestamps = _spike_times.knp_timestamps(rows[:, 0], time_per_step)
    with hdf5.writing(path) as file:
        file.attrs["magic"], file.attrs["version"] = np.int32(_MAGIC), np.array(_VERSION, "<i4")
        group = file.create_group("spikes")
        group.attrs["sorting"] = "by_timestamps"
        if time_per_step != 1:  # KNP ignores it, and it tells us that even whole timestamps are not steps
            group.attrs["time_per_step"] = time_per_step
        hdf5.add(group, "node_ids", rows[:, 1].astype("<i8"))
        hdf5.add(group, "timestamps", timestamps).attrs["units"] = "step"


def _to_sonata(path: Path, populations: Mapping[str, Any], time_per_step: float) -> None:
    with hdf5.writing(path) as file:
        file.attrs["magic"], file.attrs["version"] = np.uint32(_MAGIC), np.array(_VERSION, "<u4")
        parent = file.create_group("spikes")
        for name, spikes in populations.items():
            if not isinstance(name, str) or name in ("", ".", "timestamps") or set(name) & {"/", "\0"}:
                raise ValueError(f"a population's name in a SONATA file must be text without a slash, got {name!r}")
            rows, group = _rows_of(spikes), parent.create_group(name)
            sorting = hdf5.h5py().enum_dtype(_SONATA_SORTINGS, basetype="u1")
            group.attrs.create("sorting", _SONATA_SORTINGS["by_time"], dtype=sorting)
            hdf5.add(group, "node_ids", rows[:, 1].astype("<u8"))
            hdf5.add(group, "timestamps", (rows[:, 0] + 1) * time_per_step).attrs["units"] = "ms"


def _from_json(text: str) -> np.ndarray:
    try:
        content = json.loads(text)
        magic = {each["name"]: each["value"] for each in content["attributes"]}.get("magic")
        lists = [content["spikes"][name]["value"] for name in ("timestamps", "node_ids")]
    except (json.JSONDecodeError, RecursionError) as error:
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
