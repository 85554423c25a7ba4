"""Compiled kernels on disk. Whatever goes wrong here costs only a recompile."""

import contextlib
import hashlib
import json
import os
import zlib
from pathlib import Path
from typing import Any, NamedTuple

from workbench._files import replacing

FORMAT_VERSION = 1


class Binary(NamedTuple):
    symbol: str
    ptx: str
    log: str
    cubin: bytes


def folder() -> Path:
    if chosen := os.environ.get("WORKBENCH_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "gpu-workbench"


def name_for(key: Any) -> str:
    return hashlib.sha256(repr((FORMAT_VERSION, key)).encode()).hexdigest()


def read(name: str) -> Binary | None:
    try:
        # zlib's checksum catches a damaged file, and the name inside a misplaced one.
        header, _, cubin = zlib.decompress((folder() / name).read_bytes()).partition(b"\0")
        stored_name, symbol, ptx, log = json.loads(header)
    except (OSError, RuntimeError, ValueError, zlib.error):
        return None
    return Binary(symbol, ptx, log, cubin) if stored_name == name else None


def write(name: str, binary: Binary) -> None:
    header = json.dumps([name, binary.symbol, binary.ptx, binary.log]).encode()
    with contextlib.suppress(OSError, RuntimeError), replacing(folder() / name) as path:
        path.write_bytes(zlib.compress(header + b"\0" + binary.cubin, 1))
