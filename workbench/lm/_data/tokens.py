"""Long runs of token ids, in memory or on disk.

Reading a memory map past the end of its file kills the process, and `np.save` shortens a file before it writes. So a
file that is given by its path is read, and not mapped.
"""

import mmap
import os
import weakref
from collections.abc import Sequence
from pathlib import Path

import numpy as np

# llm.c begins its .bin files with 256 int32 words, of which the first tells the tokens' type.
_LLM_C_TYPES, _LLM_C_HEADER_BYTES = {20240520: "<u2", 20240801: "<u4"}, 1024
_CHANGED = "has changed since it was opened. Make a new Trainer, or give the new token ids another file name"


def memory_map_of(array: object) -> mmap.mmap | None:
    """The mapped file of which `array` is a view, if it is one."""
    while isinstance(array, np.ndarray):
        if isinstance(array, np.memmap) and isinstance(array.base, mmap.mmap):
            return array.base
        array = array.base
    return None


class TokenArray:
    def __init__(self, ids: np.ndarray) -> None:
        self._ids, self._map = np.asarray(ids).reshape(-1), memory_map_of(ids)
        self._file_bytes = 0 if self._map is None else self._map.size()
        self.dtype = ids.dtype

    def __len__(self) -> int:
        return len(self._ids)

    def read(self, starts: Sequence[int], count: int) -> np.ndarray:
        """A row of `count` ids from each start."""
        if self._map is not None and self._map.size() != self._file_bytes:
            raise ValueError(f"the file behind this memory map {_CHANGED}")
        return np.stack([self._ids[start : start + count] for start in starts])


class TokenFile:
    def __init__(self, path: Path, dtype: np.dtype, offset: int, count: int) -> None:
        self._path, self.dtype, self._offset, self._count = path, dtype, offset, count
        self._file = path.open("rb", buffering=0)
        weakref.finalize(self, self._file.close)
        self._first_version = self._version()

    def __len__(self) -> int:
        return self._count

    def read(self, starts: Sequence[int], count: int) -> np.ndarray:
        """A row of `count` ids from each start."""
        rows, bytes_read = np.empty((len(starts), count), self.dtype), 0
        for row, start in zip(rows.view(np.uint8), starts, strict=True):
            self._file.seek(self._offset + start * self.dtype.itemsize)
            bytes_read += self._file.readinto(row)
        if bytes_read != rows.nbytes or self._version() != self._first_version:
            raise ValueError(f"{self._path} {_CHANGED}")
        return rows

    def _version(self) -> tuple[int, int]:
        status = os.fstat(self._file.fileno())
        return status.st_size, status.st_mtime_ns


Tokens = TokenArray | TokenFile


def open_tokens(path: Path, vocab_size: int) -> Tokens:
    """A .npy file, or a .bin file of nanoGPT's or llm.c's."""
    size = path.stat().st_size
    if path.suffix.lower() == ".npy":
        try:
            mapped = np.lib.format.open_memmap(path, "r")
        except (ValueError, SyntaxError, OverflowError) as error:
            raise ValueError(f"{path} is not a whole .npy file of token ids ({error})") from None
        if not mapped.flags.c_contiguous:
            return TokenArray(np.array(mapped, order="C"))
        return TokenFile(path, mapped.dtype, mapped.offset, mapped.size)
    with path.open("rb") as file:
        magic = int.from_bytes(file.read(4), "little")
    name, offset = (_LLM_C_TYPES[magic], _LLM_C_HEADER_BYTES) if magic in _LLM_C_TYPES else ("<u2", 0)
    if not offset and vocab_size > 1 << 16:
        raise ValueError(
            f"{path} is taken to hold uint16 ids, which cannot cover a vocabulary of {vocab_size:,}. "
            'Say what it holds: np.memmap(path, np.uint32, "r")'
        )
    dtype = np.dtype(name)
    if size <= offset or (size - offset) % dtype.itemsize:
        raise ValueError(f"{path} has {size:,} bytes, which are no whole number of {dtype} token ids")
    return TokenFile(path, dtype, offset, (size - offset) // dtype.itemsize)
