"""Tensor maps: the descriptions of an array by which sm_90's tensor memory accelerator (TMA) moves boxes of it."""

from typing import Any, NamedTuple

from workbench._checks import describe, is_integer

SWIZZLES = (0, 32, 64, 128)
MAX_AXES = 5
MAX_BOX_EXTENT = 256


class Tiling(NamedTuple):
    box: tuple[int, ...]
    swizzle: int


class MappedArray(NamedTuple):
    """What `tensor_map` returns. The 128 bytes that the hardware reads are made at the launch."""

    array: Any
    tiling: Tiling


def tensor_map(array: Any, box: tuple[int, ...], *, swizzle: int = 0) -> MappedArray:
    """The argument for a `TensorMap` parameter. It is checked, ordered and kept alive as `array` would be.

    `array` has one to five axes. The last is contiguous, and the other strides are multiples of 16 bytes. `box` is
    the shape that one copy moves, with its axes in the array's order, although PTX lists coordinates last axis first.
    `swizzle` is 0, 32, 64 or 128 bytes, and when it is not 0 a row of the box must fit in it. The part of a box that
    lies outside the array reads as zeros and is not written.
    """
    if not isinstance(box, tuple | list) or not all(type(each) is int or is_integer(each) for each in box):
        raise TypeError(f"box must be a tuple of integers, one for each of the array's axes, got {describe(box)}")
    if not 1 <= len(box) <= MAX_AXES or min(box) < 1 or max(box) > MAX_BOX_EXTENT:
        raise ValueError(f"box must have 1 to {MAX_AXES} extents from 1 to {MAX_BOX_EXTENT}, got {box}")
    if swizzle not in SWIZZLES:
        raise ValueError(f"swizzle must be 0, 32, 64 or 128 bytes, got {describe(swizzle)}")
    return MappedArray(array, Tiling(tuple(map(int, box)), int(swizzle)))
