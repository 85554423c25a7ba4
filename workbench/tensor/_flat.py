"""Launching the kernels whose threads each take a pack of elements."""

from collections.abc import Iterator, Sequence
from typing import Any

from workbench.tensor._operation import ALIGNMENT

THREADS = 256


def flattened(*arrays: Any) -> list[Any]:
    return [None if each is None else each.reshape(-1) for each in arrays]


def vector_length(*arrays: Any) -> int:
    """How many elements make 16 bytes of the widest of these arrays."""
    return ALIGNMENT // int(max(each.itemsize for each in arrays if each is not None))


def vector_of_rows(array: Any) -> int:
    """The same for a kernel whose packs must not cross from one row to the next."""
    vector = vector_length(array)
    return 1 if array.shape[-1] % vector else vector


def whole_and_rest(*arrays: Any) -> Iterator[tuple[Sequence[Any], int, int]]:
    """Contiguous arrays of one size as flat whole packs, and then the few elements left over.

    Each comes as (arrays, elements a pack, position of the first element). So no kernel needs code for a ragged end.
    """
    flat, vector = flattened(*arrays), vector_length(*arrays)
    size = flat[0].size
    whole = size - size % vector
    if whole:
        yield flat if whole == size else [None if each is None else each[:whole] for each in flat], vector, 0
    if whole < size:
        yield [None if each is None else each[whole:] for each in flat], 1, whole


def thread_a_pack(size: int, vector: int) -> dict[str, Any]:
    """The keywords of a launch."""
    return {"grid": -(-size // (vector * THREADS)), "block": THREADS, "allow_aliasing": True}
