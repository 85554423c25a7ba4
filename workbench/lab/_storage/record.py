"""The files of a stored run, and the schema of its record.

run.json         the Record; replaced whole whenever it changes
metrics.jsonl    one JSON object per row, appended as it comes
figure.png       the latest picture
figure-data.npz  for an experiment with a figure of its own, the last value of each key
anything else    the experiment's artefacts

Version 2 added labels, param_forms, artifacts and metrics_crc32. Version 3 added source, code_digest, continued,
figure-data.npz, the fields about the figure and the record's own crc32.
"""

import json
import zlib
from datetime import datetime
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Annotated, Any, Literal

import msgspec

FORMAT = "gpu-workbench run"
VERSION = 3

RECORD = "run.json"
METRICS = "metrics.jsonl"
FIGURE = "figure.png"
FIGURE_DATA = "figure-data.npz"
OWN_FILES = (RECORD, METRICS, FIGURE, FIGURE_DATA)
SCRATCH = ".writing"  # where an artefact is made before it takes its place
DRAFT = ".draft"  # the same for the record and the figure
LOCK = ".lock"  # held for as long as the run's process writes

Status = Literal["running", "finished", "stopped", "failed", "interrupted"]
Count = Annotated[int, msgspec.Meta(ge=0)]

_LARGEST_RECORD_BYTES = 64 << 20


class Saved(msgspec.Struct, frozen=True):
    """One version of an artefact."""

    crc32: dict[str, int]  # by each file's path inside the run's folder
    rows: Count  # how many rows the run had when it was saved
    is_checkpoint: bool

    def __post_init__(self) -> None:
        for file in map(PureWindowsPath, self.crc32):  # which knows both kinds of slash
            if not file.parts or file.anchor or ".." in file.parts:
                raise ValueError("an artefact's files must lie inside the run's folder")

    def top_level_names(self) -> list[str]:
        return list(dict.fromkeys(PurePosixPath(file).parts[0] for file in self.crc32))


class Continued(msgspec.Struct, frozen=True):
    """A place where a run went on from the checkpoint of an earlier one."""

    run: str  # the earlier run's folder
    rows: Count | None = None  # how many were taken over
    after: dict[str, Any] = {}  # where those end on the x-axis, such as {"step": 200}
    changed: dict[str, tuple[Any, Any]] = {}  # the old and the new value of each parameter that changed
    notes: list[str] = []  # whatever else sets the two parts apart


class Record(msgspec.Struct, kw_only=True):
    format: str
    version: int
    experiment: str
    module: str = ""
    status: Status
    started: datetime
    params: dict[str, Any]
    param_forms: dict[str, dict[str, Any]] = {}
    labels: dict[str, str | None] = {}
    seed: Any = None
    source: str | None = None
    code_digest: str | None = None
    versions: dict[str, str] = {}
    device: str | None = None
    device_model: str | None = None
    host: str | None = None
    cuda_visible_devices: str | None = None
    continued: list[Continued] = []
    # An artefact has two versions only while it is being replaced.
    artifacts: dict[str, Annotated[list[Saved], msgspec.Meta(min_length=1)]] = {}
    # These two describe the rows that had been flushed. A live or killed run may have more.
    rows: Count | None = None
    metrics_crc32: int | None = None
    has_own_figure: bool = False
    figure_crc32: int | None = None
    figure_data_crc32: int | None = None
    duration_s: float | None = None
    last: dict[str, Any] | None = None
    error: str | None = None
    traceback: str | None = None
    figure_error: str | None = None


def encode(record: Record) -> bytes:
    fields = msgspec.structs.asdict(record) | {"started": record.started.isoformat(timespec="microseconds")}
    return _as_json(fields | {"crc32": _checksum(fields)}, indent=2) + b"\n"


def read(folder: Path) -> tuple[Record, bool]:
    """The record, and whether it matches its checksum. Raises ValueError if it cannot be understood."""
    path = folder / RECORD
    if path.stat().st_size > _LARGEST_RECORD_BYTES:
        raise ValueError(f"{path} is larger than the limit of {_LARGEST_RECORD_BYTES:,} bytes")
    try:
        fields = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is damaged: {error}") from None
    if not isinstance(fields, dict) or fields.get("format") != FORMAT or type(fields.get("version")) is not int:
        raise ValueError(f"{path} is not the record of a run: it lacks the format {FORMAT!r} or its version")
    if fields["version"] > VERSION:
        raise ValueError(
            f"{path} is in version {fields['version']} of the format, and this gpu-workbench reads up to version "
            f"{VERSION}: upgrade it"
        )
    crc32 = fields.pop("crc32", None)
    is_whole = crc32 == _checksum(fields) or (crc32 is None and fields["version"] < 3)
    if fields.get("continues"):  # version 2's mark of a continued run
        notes = ["its parameters or code changed"] if str(fields.get("key")).endswith("-changed-midway") else []
        fields["continued"] = [{"run": fields["continues"], "notes": notes}]
    try:
        record = msgspec.convert(fields, Record)
        record.started = record.started.astimezone()
    except (msgspec.ValidationError, ValueError, OverflowError, OSError) as error:
        raise ValueError(f"{path} is damaged: {error}") from None
    return record, is_whole


def _checksum(fields: dict[str, Any]) -> int:
    """Of the values and not the bytes, so that other line ends or indentation are no damage."""
    return zlib.crc32(_as_json(fields))


def _as_json(fields: dict[str, Any], indent: int | None = None) -> bytes:
    """The standard library writes it, because msgspec would turn NaN and Infinity into null."""
    return json.dumps(fields, indent=indent, default=msgspec.structs.asdict).encode()
