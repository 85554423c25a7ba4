"""Reading HDF5 files with errors that name the file, and writing them with checksums."""

import contextlib
import io
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from workbench._extras import require

_CHUNK_ENTRIES = 1 << 20


def h5py() -> Any:
    return require("h5py", "spiking")


@contextlib.contextmanager
def reading(path: Path) -> Iterator[Any]:
    path.open("rb").close()
    try:
        with h5py().File(path, "r") as file:
            yield file
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{path}: {error}") from None
    # h5py gives None, which has no attributes, for a group that it cannot open.
    except (OSError, RuntimeError, AttributeError) as error:
        raise ValueError(f"{path}: it is damaged, or not a whole HDF5 file ({error})") from None


@contextlib.contextmanager
def writing(path: Path) -> Iterator[Any]:
    """The file is built in memory, because the HDF5 library crashes the process when a disk fills under it."""
    image = io.BytesIO()
    # From the format of HDF5 1.10 on, the file's own structure carries checksums.
    with h5py().File(image, "w", libver=("v110", "v110")) as file:
        yield file
    path.write_bytes(image.getbuffer())


def add(group: Any, name: str, values: np.ndarray) -> Any:
    """A flat dataset with HDF5's own checksum, which every reader verifies and a replacement need not have."""
    if not values.size or values.dtype.kind == "O":  # HDF5 cannot checksum these
        return group.create_dataset(name, data=values)
    return group.create_dataset(name, data=values, chunks=(min(values.size, _CHUNK_ENTRIES),), fletcher32=True)


def member(group: Any, name: str) -> Any:
    if not hasattr(group, "keys") or name not in group:
        raise ValueError(f"{group.name.rstrip('/')}/{name} is missing")
    return group[name]


def length(group: Any, name: str, limit: int) -> int:
    shape = getattr(member(group, name), "shape", None)
    if shape is None or len(shape) != 1:
        raise ValueError(f"{group.name}/{name} must be a one-dimensional dataset")
    if shape[0] > limit:
        raise ValueError(f"{group.name}/{name} has {shape[0]:,} entries; the limit is {limit:,}")
    return int(shape[0])


def column(group: Any, name: str, size: int) -> np.ndarray:
    if (found := length(group, name, 2**63)) != size:
        raise ValueError(f"{group.name}/{name} has {found:,} entries, where its neighbours have {size:,}")
    return group[name][()]


def text(value: Any) -> str:
    """A string attribute, of variable or fixed length."""
    value = np.asarray(value).item()
    return (value.decode() if isinstance(value, bytes) else str(value)).strip("\0 ")
