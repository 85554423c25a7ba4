"""Compiled code on disk, for the CPU and the GPU. Whatever goes wrong here costs only a recompile."""

import contextlib
import hashlib
import itertools
import os
import secrets
import zlib
from pathlib import Path
from typing import Any

FORMAT_VERSION = 2
MAX_BYTES = 1 << 30
_WRITES_PER_TRIM = 64
_writes = itertools.count()


def folder() -> Path:
    if chosen := os.environ.get("WORKBENCH_CACHE"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "gpu-workbench"


def name_for(key: Any) -> str:
    """The key's `repr` must describe everything that shaped the entry."""
    return hashlib.sha256(repr((FORMAT_VERSION, key)).encode()).hexdigest()


def read(name: str) -> bytes | None:
    try:
        # zlib's checksum catches a damaged file, and the name inside a misplaced one.
        stored_name, _, data = zlib.decompress((folder() / name).read_bytes()).partition(b"\0")
    except (OSError, RuntimeError, zlib.error):
        return None
    with contextlib.suppress(OSError):
        os.utime(folder() / name)  # so that `_trim` knows it is in use
    return data if stored_name == name.encode() else None


def write(name: str, data: bytes) -> None:
    # Path.home raises RuntimeError for a user without a home.
    with contextlib.suppress(OSError, RuntimeError):
        folder().mkdir(parents=True, exist_ok=True)
        temporary = folder() / f".{secrets.token_hex(8)}"
        try:
            temporary.write_bytes(zlib.compress(name.encode() + b"\0" + data, 1))
            temporary.replace(folder() / name)
        finally:
            temporary.unlink(missing_ok=True)
        if next(_writes) % _WRITES_PER_TRIM == 0:
            _trim()


def _trim() -> None:
    """Delete the entries that have gone unused the longest, until the rest fit. Any other file stays."""
    entries = [(path, path.stat()) for path in folder().glob("[0-9a-f]" * 64)]
    room = MAX_BYTES
    for path, status in sorted(entries, key=lambda entry: -entry[1].st_mtime):
        room -= status.st_size
        if room < 0:
            path.unlink(missing_ok=True)
