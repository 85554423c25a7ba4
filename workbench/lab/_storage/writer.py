"""Writing a run as it goes, so that a killed process or a full disk costs at most the row in hand."""

import contextlib
import json
import os
import re
import secrets
import shutil
import time
import zlib
from pathlib import Path

import filelock
from msgspec.structs import replace

from workbench._files import PathLike, as_path
from workbench.lab._storage import artifacts, figure_data
from workbench.lab._storage.record import (
    DRAFT,
    FIGURE,
    FIGURE_DATA,
    LOCK,
    METRICS,
    OWN_FILES,
    RECORD,
    SCRATCH,
    Record,
    Saved,
    encode,
)
from workbench.lab.definition import Artifact, Checkpoint, Row

# Blanks at the end of a live run's record: room to say why it ended when the disk has no other.
_SPARE_BYTES = 1024
_SYNC_EVERY_S = 10.0
# The record lists every artefact, so rewriting it for each of thousands would take quadratic time. Beyond this many,
# only a checkpoint is listed at once, and the others at the next sync.
_MOST_LISTED_AT_ONCE = 100

_encode_row = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


def as_directory(directory: PathLike) -> Path:
    """An absolute path, so that an experiment may change the working directory."""
    path = as_path(directory, "directory").absolute()
    if path.exists() and not path.is_dir():
        raise ValueError(f"directory must be a folder to keep runs in, but {path} is a file")
    return path


def name_in_folders(experiment: str) -> str:
    return re.sub(r"[^A-Za-z0-9_]+", "", experiment)[:40] or "run"


def has_writer(run_folder: Path, record: Record) -> bool:
    """The system drops a lock when its holder dies. Where the file system has no locks, this is always True."""
    path = run_folder / (LOCK if record.version >= 3 else METRICS)
    try:
        with path.open("r+b" if os.access(path, os.W_OK) else "rb") as file:  # NFS locks only what is open to write
            return not filelock.lock_descriptor(file.fileno(), blocking=False)
    except OSError as error:
        return not isinstance(error, FileNotFoundError)


class RunWriter:
    """Owns one run's folder from its first record until `close`."""

    def __init__(self, directory: Path, record: Record) -> None:
        name = f"{time.strftime('%Y%m%d-%H%M%S')}-{name_in_folders(record.experiment)}-{secrets.token_hex(5)}"
        self.path = directory / name
        self.record = replace(record, artifacts={}, rows=0, metrics_crc32=0)
        self._rows = self._written_bytes = self._crc32 = 0
        self._synced_at = time.monotonic()
        self._lock = filelock.FileLock(self.path / LOCK, thread_local=False)
        self.path.mkdir(parents=True)
        try:
            (self.path / LOCK).touch()
            with contextlib.suppress(OSError):  # some cluster file systems have no locks
                self._lock.acquire()
            self._write_record()  # only now is the folder a run that others can see
            # Unbuffered, so that each row is with the operating system before the next is asked for.
            self._metrics = (self.path / METRICS).open("ab", buffering=0)
        except BaseException:
            self._lock.release()
            shutil.rmtree(self.path, ignore_errors=True)
            raise

    def append(self, row: Row) -> None:
        text = _encode_row(row).encode()
        line, done = text + b"\n", 0
        while done < len(line):  # a disk that is nearly full takes part of a line, and refuses the rest
            done += self._metrics.write(line[done:])
        crc32 = zlib.crc32(text, self._crc32)
        self._rows, self._written_bytes, self._crc32 = self._rows + 1, self._written_bytes + done, crc32
        self._sync_if_due()

    def save_figure(self, png: bytes) -> None:
        self._replace(FIGURE, png)

    def save_figure_data(self, latest_row: Row) -> None:
        self._replace(FIGURE_DATA, content := figure_data.encode(latest_row))
        self.record.figure_data_crc32 = zlib.crc32(content)

    def save_artifact(self, artifact: Artifact) -> None:
        """Write in a folder of its own, where the path has its real name and an earlier version is out of reach."""
        scratch, listed = self.path / SCRATCH, self.record.artifacts
        try:
            scratch.mkdir()
            artifact.write(scratch / artifact.filename)
            made = [path.name for path in scratch.iterdir()]  # np.save, for one, adds a suffix
            if not made:
                raise ValueError(f"the write function of Artifact {artifact.filename!r} made nothing at its path")
            if clashes := [name for name in made if name.lower() in OWN_FILES]:
                raise ValueError(f"Artifact {artifact.filename!r} made {clashes[0]}, which is the run's own file")
            saved = Saved(artifacts.checksums(scratch), self._rows, isinstance(artifact, Checkpoint))
            if saved.is_checkpoint:
                self._sync()  # a power cut must not leave a checkpoint that is ahead of the rows
            is_listed_at_once = saved.is_checkpoint or len(listed) <= _MOST_LISTED_AT_ONCE
            if artifact.filename in self._listed_on_disk:  # whose checksums are about to be out of date
                if is_listed_at_once:
                    listed[artifact.filename].append(saved)
                else:
                    del listed[artifact.filename]
                self._write_record()
            artifacts.move_in(scratch, self.path)
            listed[artifact.filename] = [saved]
            if is_listed_at_once:
                self._write_record()
            self._sync_if_due()
        finally:
            shutil.rmtree(scratch, ignore_errors=True)

    def close(self, **ending: object) -> None:
        """Add these fields to the record. Raises OSError only if not even the status could be written."""
        try:
            with self._metrics, contextlib.suppress(OSError):
                self._metrics.truncate(self._written_bytes)
                self._sync()
            record = replace(self.record, **ending)
            with contextlib.suppress(OSError):
                record.figure_crc32 = zlib.crc32((self.path / FIGURE).read_bytes())
            try:
                self._replace(RECORD, encode(record))
            except OSError:
                # Overwriting needs no new space. JSON spends up to 12 bytes on a character.
                error = record.error and record.error[: 200 if record.error.isascii() else 70]
                with (self.path / RECORD).open("r+b") as file:
                    file.write(encode(replace(record, error=error, last=None, traceback=None, figure_error=None)))
                    file.truncate()
        finally:
            self._lock.release()
            with contextlib.suppress(OSError):
                (self.path / LOCK).unlink()

    def _sync_if_due(self) -> None:
        if time.monotonic() - self._synced_at > _SYNC_EVERY_S:
            self._sync()
            with contextlib.suppress(OSError):  # the rows may still have room where a second record has none
                self._write_record()

    def _sync(self) -> None:
        os.fsync(self._metrics.fileno())
        self.record.rows, self.record.metrics_crc32 = self._rows, self._crc32
        self._synced_at = time.monotonic()

    def _write_record(self) -> None:
        self._replace(RECORD, encode(self.record) + b" " * _SPARE_BYTES)
        self._listed_on_disk = set(self.record.artifacts)

    def _replace(self, name: str, content: bytes) -> None:
        draft = self.path / DRAFT
        try:
            draft.write_bytes(content)
            artifacts.replace_file(draft, self.path / name)
        finally:
            draft.unlink(missing_ok=True)
