"""The last values that a run's own figure was drawn from, stored as data so that it can be drawn again.

The file is an .npz of plain arrays. Its member `layout` is JSON, in which a list [kind, ...] stands for each value that
is not a number, a text or None, and names the members that hold its arrays.
"""

import collections
import contextlib
import dataclasses
import io
import json
import types
import zipfile
from typing import Any

import numpy as np

from workbench.lab.definition import Artifact, Row

_MOST_BYTES = 32 << 20
_BYTES_PER_VALUE = 32  # of a number or a container, roughly


def encode(row: Row) -> bytes:
    """A value that is not plain data, or does not fit, is left out."""
    layout: Row = {}
    arrays: Row = {}
    room = _MOST_BYTES
    for name, value in row.items():
        with contextlib.suppress(TypeError, OverflowError, RecursionError):
            encoder = _Encoder(f"{len(layout)}_", room)
            layout[name] = encoder.encode(value)
            arrays, room = arrays | encoder.arrays, encoder.room
    file = io.BytesIO()
    np.savez(file, layout=np.frombuffer(json.dumps(layout).encode(), np.uint8), **arrays)
    return file.getvalue()


def decode(content: bytes) -> Row:
    """Raises ValueError if `content` is not what `encode` gives."""
    try:
        with np.load(io.BytesIO(content), allow_pickle=False) as arrays:
            return {name: _decoded(form, arrays) for name, form in json.loads(arrays["layout"].tobytes()).items()}
    except (LookupError, TypeError, AttributeError, EOFError, RecursionError, zipfile.BadZipFile) as error:
        raise ValueError(str(error)) from None


class _Encoder:
    def __init__(self, prefix: str, room: int) -> None:
        self.arrays: dict[str, Any] = {}
        self.room, self._prefix = room, prefix

    def encode(self, value: Any) -> Any:
        import pandas as pd

        self._take(_BYTES_PER_VALUE + (len(value) if isinstance(value, str) else 0))
        if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufcmMSU":
            self._take(value.nbytes)
            self.arrays[member := f"{self._prefix}{len(self.arrays)}"] = value
            return ["array" if isinstance(value, np.ndarray) else "scalar", member]
        if value is None or isinstance(value, bool | int | float | str):
            return value
        if isinstance(value, pd.DataFrame):
            columns = {name: column.to_numpy() for name, column in value.items()}
            return ["table", *map(self.encode, (columns, value.index.to_numpy()))]
        if isinstance(value, pd.Series):
            return ["series", *map(self.encode, (value.to_numpy(), value.index.to_numpy(), value.name))]
        if isinstance(value, np.ndarray) and value.dtype == object:
            return ["objects", *map(self.encode, (list(value.flat), value.shape))]
        if isinstance(value, tuple) and hasattr(value, "_asdict"):
            return ["named tuple", self.encode(value._asdict())]
        if dataclasses.is_dataclass(value) and not isinstance(value, type | Artifact):
            return ["fields", self.encode({each.name: getattr(value, each.name) for each in dataclasses.fields(value)})]
        if isinstance(value, dict):
            return ["dict", *map(self.encode, value.items())]
        if isinstance(value, tuple | list | range | collections.deque):
            return ["tuple" if isinstance(value, tuple) else "list", *map(self.encode, value)]
        raise TypeError

    def _take(self, size: int) -> None:
        self.room -= size
        if self.room < 0:
            raise OverflowError


def _decoded(form: Any, arrays: Any) -> Any:
    import pandas as pd

    if not isinstance(form, list):
        return form
    match [_decoded(part, arrays) for part in form]:
        case ["array", member]:
            return arrays[member]
        case ["scalar", member]:
            return arrays[member][()]
        case ["table", columns, index]:
            return pd.DataFrame(columns, index)
        case ["series", values, index, name]:
            return pd.Series(values, index, name=name)
        case ["objects", items, shape]:
            return np.fromiter(items, object).reshape(shape)
        case ["named tuple", fields]:
            return collections.namedtuple("Stored", fields)(**fields)
        case ["fields", fields]:
            return types.SimpleNamespace(**fields)
        case ["dict", *items]:
            return dict(items)
        case ["tuple", *items]:
            return tuple(items)
        case ["list", *items]:
            return items
    raise ValueError(f"it holds a value of the unknown kind {form[0]!r}")
