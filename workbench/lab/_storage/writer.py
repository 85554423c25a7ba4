"""Writing a run as it goes, so that a killed process or a full disk costs at most the row in hand."""

import contextlib
import dataclasses
import json
import os
import re
import secrets
import shutil
import sys
import time
import zlib
from pathlib import Path
from typing import IO, Any

from workbench._files import PathLike, as_path, replacing, replacing_files
from workbench.lab._storage import artifacts, layout, liveness
from workbench.lab._storage.layout import Record
from workbench.lab.definition import Artifact, Checkpoint, Row

# Blanks at the end of a live run's record: room to say why it ended when the disk has no other.
_SPARE_BYTES = 1024
_SYNC_EVERY_S = 10.0

_encode_row = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


def as_directory(directory: PathLike) -> Path:
    """An absolute path, so that an experiment may change the working directory."""
    path = as_path(directory, "directory").absolute()
    if path.exists() and not path.is_dir():
        raise ValueError(f"directory must be a folder to keep runs in, but {path} is a file")
    return path


def name_in_folders(experiment: str) -> str:
    return re.sub(r"[^A-Za-z0-9_]+", "", experiment)[:40] or "run"


def _encode_record(record: Record) -> bytes:
    return json.dumps(record, indent=2).encode() + b"\n"


def _open_metrics(folder: Path) -> IO[bytes]:
    # Unbuffered, so that each row is with the operating system before the next is asked for.
    file = (folder / layout.METRICS).open("ab", buffering=0)
    liveness.hold(file)
    return file


class RunWriter:
    """Owns one run's folder from its first record until `close`."""

    def __init__(self, directory: Path, record: Record) -> None:
        name = f"{time.strftime('%Y%m%d-%H%M%S')}-{name_in_folders(record['experiment'])}-{secrets.token_hex(5)}"
        self.path = directory / name
        self.record: Record = record | {"artifacts": {}}
        self._rows = self._written_bytes = self._crc32 = 0
        self._synced_at = time.monotonic()
        with replacing_files(self.path) as folder:
            (folder / layout.RECORD).write_bytes(_encode_record(self.record) + b" " * _SPARE_BYTES)
            self._metrics = _open_metrics(folder)  # locked before anyone can see the run
            if sys.platform == "win32":  # where a folder that holds an open file cannot be renamed
                self._metrics.close()
        if self._metrics.closed:
            self._metrics = _open_metrics(self.path)

    def append(self, row: Row) -> None:
        text = _encode_row(row).encode()
        line, done = text + b"\n", 0
        while done < len(line):  # a disk that is nearly full takes part of a line, and refuses the rest
            done += self._metrics.write(line[done:])
        self._rows, self._written_bytes = self._rows + 1, self._written_bytes + done
        self._crc32 = zlib.crc32(text, self._crc32)
        if time.monotonic() - self._synced_at > _SYNC_EVERY_S:
            self._sync()

    def save_figure(self, png: bytes) -> None:
        self._replace(layout.FIGURE, png)

    def save_artifact(self, artifact: Artifact) -> None:
        """Write in a folder of its own, where the path has its real name and an earlier version is out of reach."""
        scratch = self.path / layout.SCRATCH
        try:
            scratch.mkdir()
            artifact.write(scratch / artifact.filename)
            made = [path.name for path in scratch.iterdir()]  # np.save, for one, adds a suffix
            if not made:
                raise ValueError(f"the write function of Artifact {artifact.filename!r} made nothing at its path")
            if clashes := [name for name in made if name.lower() in layout.OWN_FILES]:
                raise ValueError(f"Artifact {artifact.filename!r} made {clashes[0]}, which is the run's own file")
            saved = artifacts.Saved(artifacts.checksums(scratch), self._rows, isinstance(artifact, Checkpoint))
            if saved.is_checkpoint:
                self._sync()  # a power cut must not leave a checkpoint that is ahead of the rows
            new = dataclasses.asdict(saved)
            earlier = self.record["artifacts"].get(artifact.filename, [])
            if earlier:
                self._list_artifact(artifact.filename, [*earlier, new])
            artifacts.move_in(scratch, self.path)
            self._list_artifact(artifact.filename, [new])
        finally:
            shutil.rmtree(scratch, ignore_errors=True)

    def close(self, status: str, error: str | None, duration_s: float, **details: Any) -> None:
        """Record how the run ended. Raises OSError only if not even the status could be written."""
        ending = {"status": status, "error": error, "duration_s": round(duration_s, 3)}
        totals = {"rows": self._rows, "metrics_bytes": self._written_bytes, "metrics_crc32": self._crc32}
        with self._metrics:
            with contextlib.suppress(OSError):
                self._metrics.truncate(self._written_bytes)
                self._sync()
            try:
                self._replace(layout.RECORD, _encode_record(self.record | ending | totals | details))
            except OSError:
                # Overwriting needs no new space. JSON spends up to 12 bytes on a character.
                ending["error"] = error and error[: 200 if error.isascii() else 70]
                with (self.path / layout.RECORD).open("r+b") as file:
                    file.write(_encode_record(self.record | ending))
                    file.truncate()

    def _list_artifact(self, filename: str, versions: list[dict[str, Any]]) -> None:
        record = self.record | {"artifacts": self.record["artifacts"] | {filename: versions}}
        self._replace(layout.RECORD, _encode_record(record) + b" " * _SPARE_BYTES)
        self.record = record

    def _sync(self) -> None:
        os.fsync(self._metrics.fileno())
        self._synced_at = time.monotonic()

    def _replace(self, name: str, content: bytes) -> None:
        with replacing(self.path / name) as temporary:
            temporary.write_bytes(content)
