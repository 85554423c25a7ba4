"""Remembering what has been checked, so that a launch like an earlier one costs a few microseconds.

The checks depend on the types, layouts and devices of the arguments, on the constants and on the launch's keywords.
Those make the key. Addresses matter in only two ways: their alignment, which is also in the key, and whether arrays
overlap, which is tested again at every launch. The range of a scalar is tested when it is packed.
"""

import itertools
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from workbench._checks import is_integer
from workbench._runtime import arrays, streams
from workbench.launch._call.plan import Plan
from workbench.launch._call.signature import ARRAYS, Signature
from workbench.launch.tensor_maps import MappedArray
from workbench_kernels.compiling.dependencies import token
from workbench_kernels.params import Kind

_MAX_PLANS = 512
_MAX_DISTANCES = 4096
# Two values of one of these types are equal only if they are the same constant, which is not so for 0.0 and -0.0.
_EXACT_TYPES = frozenset({int, bool, str, type(None)})
_SIMPLE_SHAPES = frozenset({int, type(None)})


class Settings(NamedTuple):
    """A launch's keywords, except for its stream."""

    over: Any
    grid: Any
    block: Any
    device: Any
    allow_aliasing: bool
    specialize: bool
    debug: bool


class _Pair(NamedTuple):
    """Two arrays that must not overlap. Their spans meet when the second starts `low` to `high` after the first."""

    first: int
    second: int
    low: int
    high: int
    cleared: set[int]  # such distances at which the exact test found no common byte


class PlanCache:
    def __init__(self, signature: Signature) -> None:
        kinds = [each.kind for each in signature.parameters]
        self._arrays = [position for position, kind in enumerate(kinds) if kind in ARRAYS]
        self._lengths = [position for position, kind in enumerate(kinds) if kind is Kind.SHARED]
        self._constants = [position for position, kind in enumerate(kinds) if kind is Kind.CONST]
        self._keyed = self._lengths + self._constants
        self._known: dict[Hashable, tuple[Plan, list[_Pair]]] = {}
        self._cupy_array: Any = None  # the class, once a launch has shown that CuPy is there
        self.hits = 0

    def clear(self) -> None:
        self._known.clear()

    def find(self, flat: Sequence[Any], settings: tuple[Any, ...]) -> tuple[Plan, list[Any], bool] | None:
        """The plan for a launch that needs no more checks, its values, and whether any array is PyTorch's."""
        if not self._known or (described := self._describe(flat, settings)) is None:
            return None
        key, values, has_tensors = described
        try:
            plan, pairs = self._known[key]
        except (KeyError, TypeError):  # the latter for a keyword that cannot be hashed, which the checks then name
            return None
        for first, second, low, high, cleared in pairs:
            if low < (distance := values[second] - values[first]) < high and distance not in cleared:
                return None
        if not plan.is_current():
            self.clear()
            return None
        self.hits += 1
        return plan, values, has_tensors

    def remember(self, flat: Sequence[Any], settings: Settings, plan: Plan) -> None:
        """For a launch that has passed every check."""
        self._cupy_array = streams.cupy().ndarray
        if not plan.address_slots or (described := self._describe(flat, settings)) is None:
            return
        key, values, _ = described
        if len(self._known) >= _MAX_PLANS:
            self.clear()
        if (known := self._known.get(key)) is None or not known[0].is_current():
            known = self._known[key] = plan, [] if settings.allow_aliasing else _pairs(plan)
        for first, second, low, high, cleared in known[1]:
            if low < (distance := values[second] - values[first]) < high and len(cleared) < _MAX_DISTANCES:
                cleared.add(distance)

    def _describe(self, flat: Sequence[Any], settings: tuple[Any, ...]) -> tuple[Hashable, list[Any], bool] | None:
        over, grid, block, _, _, specialize, _ = settings
        key = [settings, *map(type, flat)]
        if type(over) not in _SIMPLE_SHAPES or type(grid) not in _SIMPLE_SHAPES or type(block) not in _SIMPLE_SHAPES:
            # 256.0 and True equal integers, but must be refused.
            for shape in (over, grid, block):
                if type(shape) not in _SIMPLE_SHAPES and not _is_integers(shape):
                    return None
        values, has_tensors, cupy_array = list(flat), False, self._cupy_array
        for position in self._arrays:
            array = flat[position]
            if type(array) is cupy_array:  # `arrays.locate`, without the cost of calling it
                data = array.data
                values[position] = address = data.ptr
                key += array.shape, array.strides, array.dtype, data.device_id, address % 16
            elif array is not None:
                if type(array) is MappedArray:
                    key.append(array.tiling)
                    array = array.array
                if (located := arrays.locate(array)) is None:
                    return None
                values[position], layout = located
                key.append(layout)
                has_tensors = has_tensors or type(array) is not cupy_array
        for position in self._keyed if specialize else self._keyed_unspecialised(flat):
            value = flat[position]
            key.append(value if type(value) in _EXACT_TYPES else token(value))
        return tuple(key), values, has_tensors

    def _keyed_unspecialised(self, flat: Sequence[Any]) -> list[int]:
        """A constant that is a Python number becomes an ordinary scalar."""
        return self._lengths + [position for position in self._constants if not _is_plain_number(flat[position])]


def _is_integers(shape: Any) -> bool:
    if type(shape) is not tuple:
        return isinstance(shape, np.integer)
    return {*map(type, shape)} == {int} or all(map(is_integer, shape))


def _is_plain_number(value: Any) -> bool:
    return type(value) is float or (type(value) is int and value.bit_length() < 64)


def _pairs(plan: Plan) -> list[_Pair]:
    return [
        _Pair(a.slot, b.slot, a.start - b.end, a.end - b.start, set())
        for a, b in itertools.combinations(plan.regions, 2)
        if a.is_written or b.is_written
    ]
