"""Writing a run as it goes, so that a killed process or a full disk costs at most the row in hand."""

import contextlib
import json
import os
import re
import secrets
import shutil
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from workbench._files import PathLike, replacing
from workbench.lab._storage import layout, liveness
from workbench.lab.definition import Artifact

# Blanks at the end of a live run's record: room to say why it ended when the disk has no other.
_SPARE_BYTES = 1024
_SYNC_EVERY_S = 10.0

_encode_row = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


def as_directory(directory: PathLike) -> Path:
    """An absolute path, so that an experiment may change the working directory."""
    if not isinstance(directory, str | os.PathLike):
        raise TypeError(f"directory must be a path, not {directory!r}")
    path = Path(directory).expanduser().absolute()
    if path.exists() and not path.is_dir():
        raise ValueError(f"directory must be a folder to keep runs in, but {path} is a file")
    return path


@contextlib.contextmanager
def new_folder(directory: Path, name: str) -> Iterator[Path]:
    """Yield a hidden folder to fill; on success it appears, whole, as `directory / name`."""
    hidden = directory / f".{name}"
    hidden.mkdir(parents=True)
    try:
        yield hidden
        hidden.rename(directory / name)
    except BaseException:
        shutil.rmtree(hidden, ignore_errors=True)
        raise


def _folder_name(experiment: str) -> str:
    safe = re.sub(r"[^A-Za-z0-9_]+", "", experiment)[:40] or "run"
    return f"{time.strftime('%Y%m%d-%H%M%S')}-{safe}-{secrets.token_hex(5)}"


def _encode_record(record: dict[str, Any]) -> bytes:
    return json.dumps(record, indent=2).encode() + b"\n"


class RunWriter:
    """Owns one run's folder from its first record until `close`."""

    def __init__(self, directory: Path, record: dict[str, Any]) -> None:
        self.path = directory / _folder_name(record["experiment"])
        self._record = record
        self._written_bytes = 0
        self._synced_at = time.monotonic()
        with new_folder(directory, self.path.name) as folder:
            (folder / layout.METRICS).touch()
        try:
            # Unbuffered, so that each row is with the operating system before the next is asked for.
            self._metrics = (self.path / layout.METRICS).open("ab", buffering=0)
            liveness.hold(self._metrics)
            self._replace(layout.RECORD, _encode_record(record) + b" " * _SPARE_BYTES)
        except BaseException:
            shutil.rmtree(self.path, ignore_errors=True)
            raise

    def append(self, row: dict[str, Any]) -> None:
        line = (_encode_row(row) + "\n").encode()
        done = 0
        while done < len(line):  # a disk that is nearly full takes part of a line, and refuses the rest
            done += self._metrics.write(line[done:])
        self._written_bytes += done
        if time.monotonic() - self._synced_at > _SYNC_EVERY_S:
            os.fsync(self._metrics.fileno())
            self._synced_at = time.monotonic()

    def save_figure(self, png: bytes) -> None:
        self._replace(layout.FIGURE, png)

    def save_artifact(self, artifact: Artifact) -> None:
        """Write in a folder of its own, where the path has its real name and an earlier version is out of reach."""
        with tempfile.TemporaryDirectory(prefix=".", dir=self.path) as scratch:
            artifact.write(Path(scratch, artifact.filename))
            made = list(Path(scratch).iterdir())  # np.save, for one, adds a suffix
            if not made:
                raise ValueError(f"the write function of Artifact {artifact.filename!r} made nothing at its path")
            for path in made:
                if path.name.lower() in layout.OWN_FILES:
                    raise ValueError(f"Artifact {artifact.filename!r} made {path.name}, which is the run's own file")
                _swap_in(path, self.path / path.name)

    def close(self, status: str, error: str | None, duration_s: float, **details: Any) -> None:
        """Record how the run ended. Raises OSError only if not even the status could be written."""
        brief = {**self._record, "status": status, "error": error, "duration_s": round(duration_s, 3)}
        with self._metrics:
            with contextlib.suppress(OSError):
                self._metrics.truncate(self._written_bytes)
                os.fsync(self._metrics.fileno())
            try:
                self._replace(layout.RECORD, _encode_record({**brief, "metrics_bytes": self._written_bytes, **details}))
            except OSError:
                # Overwriting needs no new space. JSON spends up to 12 bytes on a character.
                brief["error"] = error and error[: 200 if error.isascii() else 70]
                with (self.path / layout.RECORD).open("r+b") as file:
                    file.write(_encode_record(brief))

    def _replace(self, name: str, content: bytes) -> None:
        with replacing(self.path / name) as temporary:
            temporary.write_bytes(content)


def _swap_in(new: Path, target: Path) -> None:
    if not target.exists() or not (new.is_dir() or target.is_dir()):
        new.replace(target)
        return
    # A folder cannot be renamed over another. The old one stays in plain sight until the new one is in place.
    previous = target.rename(target.with_name(f"{target.name}.previous-{secrets.token_hex(3)}"))
    new.rename(target)
    previous.rename(new)
