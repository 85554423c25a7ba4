"""Opening HDF5 files, with errors that name the file."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from workbench._extras import require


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
        raise ValueError(f"{path}: it is not a whole HDF5 file ({error})") from None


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
