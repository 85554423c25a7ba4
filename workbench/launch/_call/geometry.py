"""The grid and block of a launch."""

import math
from typing import Any, NamedTuple

from workbench._checks import is_integer
from workbench_kernels.arithmetic import ceil_div

DEFAULT_THREADS = 256
MAX_THREADS = 1024
_LIMITS = {"grid": (2**31 - 1, 65535, 65535), "block": (1024, 1024, 64), "over": (math.inf,) * 3}

Shape = int | tuple[int, ...]


class Geometry(NamedTuple):
    grid: tuple[int, ...]
    block: tuple[int, ...]

    @property
    def threads(self) -> int:
        return math.prod(self.grid) * math.prod(self.block)


def geometry(kernel: str, over: Any, grid: Any, block: Any, max_threads: int = MAX_THREADS) -> Geometry:
    """`over` asks for at least one thread an element. It may be zero, which gives an empty grid."""
    if (over is None) == (grid is None):
        raise TypeError(f"{kernel}: a launch takes either over= (a count of elements) or grid= and block=")
    if over is None and block is None:
        raise TypeError(f"{kernel}: grid= needs block=")
    counts = None if over is None else _axes(kernel, "over", over, smallest=0)
    if block is None:
        threads = min(DEFAULT_THREADS, max_threads)
        block = threads if counts is None or counts[1:] == (1, 1) else (min(32, threads), max(1, threads // 32))
    block = _axes(kernel, "block", block)
    if math.prod(block) > max_threads:
        raise ValueError(f"{kernel}: block {block} has {math.prod(block)} threads; the limit is {max_threads}")
    if counts is None:
        return Geometry(_axes(kernel, "grid", grid), block)
    blocks = tuple(map(ceil_div, counts, block))
    return Geometry(_axes(kernel, "grid", blocks, smallest=0), block)


def _axes(kernel: str, name: str, value: Any, smallest: int = 1) -> tuple[int, ...]:
    if type(value) is int and smallest <= value <= _LIMITS[name][0]:
        return value, 1, 1
    axes = tuple(value) if isinstance(value, tuple | list) else (value,)
    if not all(type(each) is int or is_integer(each) for each in axes):
        raise TypeError(f"{kernel}: {name} must be one to three integers, got {value!r}")
    if not 1 <= len(axes) <= 3 or min(axes) < smallest:
        raise ValueError(f"{kernel}: {name} must be one to three integers of {smallest} or more, got {value!r}")
    if any(each > limit for each, limit in zip(axes, _LIMITS[name], strict=False)):
        raise ValueError(f"{kernel}: {name} {value} is beyond the limit of {_LIMITS[name]}")
    return (*map(int, axes), 1, 1)[:3]
