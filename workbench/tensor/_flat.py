"""Launching the kernels whose threads each take a pack of elements."""

from collections.abc import Iterator, Sequence
from typing import Any

from workbench.tensor._dtypes import ALIGNMENT, Array
from workbench_kernels.arithmetic import ceil_div

THREADS = 256


def flattened(*arrays: Array) -> list[Array]:
    return [each if each is None or each.ndim == 1 else each.reshape(-1) for each in arrays]


def vector_length(*arrays: Array) -> int:
    """How many elements make 16 bytes of the widest of these arrays."""
    return ALIGNMENT // int(max(each.itemsize for each in arrays if each is not None))


def vector_of_rows(array: Array) -> int:
    """The same for a kernel whose packs must not cross from one row to the next."""
    vector = vector_length(array)
    return 1 if array.shape[-1] % vector else vector


def whole_and_rest(*arrays: Array) -> Iterator[tuple[Sequence[Array], int, int]]:
    """Contiguous arrays of one size as flat whole packs, and then the few elements left over.

    Each comes as (arrays, elements per pack, position of the first element). So no kernel needs code for a ragged end.
    """
    flat, vector = flattened(*arrays), vector_length(*arrays)
    size = flat[0].size
    whole = size - size % vector
    if whole:
        yield flat if whole == size else [None if each is None else each[:whole] for each in flat], vector, 0
    if whole < size:
        yield [None if each is None else each[whole:] for each in flat], 1, whole


def thread_per_pack(size: int, vector: int) -> dict[str, Any]:
    """The keywords of a launch."""
    return {"grid": ceil_div(size, vector * THREADS), "block": THREADS, "allow_aliasing": True}
