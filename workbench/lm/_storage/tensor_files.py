"""Safetensors files that carry their own checksums.

The checksums are one entry of the file's metadata, which other readers ignore: a CRC-32 of each tensor's bytes, and one
of the rest of the metadata. A file without that entry is read unchecked.
"""

import contextlib
import json
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from workbench._runtime import pieces

_CHECKSUMS, _METADATA = "workbench_crc32", "__metadata__"
_FLOAT_FORMATS = "F64", "F32", "F16", "BF16"


def write(path: Path, tensors: Mapping[str, np.ndarray], metadata: Mapping[str, str]) -> None:
    import safetensors.numpy

    checksums = dict(zip(tensors, pieces.in_threads(_checksum, list(tensors.values())), strict=True))
    checksums[_METADATA] = _metadata_checksum(metadata)
    # safetensors makes files that only their owner can read, so the usual permissions are taken from an empty one.
    path.touch()
    mode = path.stat().st_mode
    try:
        safetensors.numpy.save_file(dict(tensors), path, {**metadata, _CHECKSUMS: json.dumps(checksums)})
    except safetensors.SafetensorError as error:
        raise OSError(f"{path.name} could not be written: {error}") from None
    path.chmod(mode)


@contextlib.contextmanager
def opened(path: Path) -> Iterator["TensorFile"]:
    import safetensors

    if not path.is_file():
        raise FileNotFoundError(f"{path} is missing")
    try:
        with safetensors.safe_open(path, "numpy") as file:
            yield TensorFile(file, path)
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is not a whole safetensors file ({error}); copy or download it again") from None


class TensorFile:
    def __init__(self, file: Any, path: Path) -> None:
        self._file, self.path = file, path
        self.names: list[str] = file.keys()
        self.metadata: dict[str, str] = dict(file.metadata() or {})
        self.has_checksums = _CHECKSUMS in self.metadata
        try:
            self._checksums = dict(json.loads(self.metadata.pop(_CHECKSUMS, "{}")))
        except (TypeError, ValueError, RecursionError):
            self._checksums = {}
        self._verify(_METADATA, _metadata_checksum(self.metadata))

    def read(self, name: str, shape: tuple[int, ...]) -> np.ndarray:
        """The tensor in its stored type, which must be a float."""
        if name not in self.names:
            raise ValueError(f"{self.path}: {name} is missing")
        stored = self._file.get_slice(name)
        if stored.get_dtype() not in _FLOAT_FORMATS:
            raise ValueError(f"{self.path}: {name} is {stored.get_dtype()}; quantised weights are not implemented")
        if (found := tuple(stored.get_shape())) != shape:
            raise ValueError(f"{self.path}: {name} has shape {found}, but the configuration calls for {shape}")
        values: np.ndarray = self._file.get_tensor(name)
        if self.has_checksums:
            self._verify(name, _checksum(values))
        return values

    def read_into(self, view: np.ndarray, name: str) -> None:
        try:
            with np.errstate(over="raise"):
                np.copyto(view, self.read(name, view.shape), casting="unsafe")
        except FloatingPointError:
            raise ValueError(
                f"{self.path}: {name} holds values too large for {view.dtype}; choose another dtype"
            ) from None

    def _verify(self, name: str, checksum: int) -> None:
        if self.has_checksums and self._checksums.get(name) != checksum:
            raise ValueError(
                f"{self.path} is damaged: {name} does not match its checksum. Copy the file again; or, if you changed "
                f"it on purpose, save it without the {_CHECKSUMS!r} entry of its metadata"
            )


def _checksum(values: np.ndarray) -> int:
    return zlib.crc32(values.reshape(-1).view(np.uint8).data)


def _metadata_checksum(metadata: Mapping[str, str]) -> int:
    return zlib.crc32(json.dumps(dict(metadata), sort_keys=True).encode())
