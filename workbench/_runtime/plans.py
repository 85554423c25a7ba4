"""The cache of launch plans, by which a call like an earlier one costs a few microseconds.

Checking a call and planning its launches take several times as long as a small kernel runs. Both depend only on the
arguments' layouts and on how the arrays overlap, so those make the key, and a later call looks only at addresses.
"""

import itertools
import sys
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, Generic, Protocol, TypeVar

import numpy as np

from workbench._runtime.arrays import is_gpu_tensor
from workbench._runtime.work import Region

_MAX_PLANS = 512
_WIDEST_ALIGNMENT = 16
_EXACT_TYPES = frozenset({type(None), bool, int, str})  # equal values of one of these are the same value


class Layout:
    """All that a check could see of some values. It knows arrays on a GPU, plain values, and tuples of those."""

    __slots__ = ("addresses", "arrays", "has_tensors", "is_known", "key")

    def __init__(self, values: Iterable[Any], key: list[Any]) -> None:
        """`key` holds whatever else the plan depends on, and is added to."""
        self.key = key
        self.arrays: list[Any] = []
        self.addresses: list[int] = []
        self.has_tensors = False
        self.is_known = self._add(values, getattr(sys.modules.get("cupy"), "ndarray", None))

    def _add(self, values: Iterable[Any], cupy_array: type | None) -> bool:
        key = self.key
        for value in values:
            kind = type(value)
            if kind is cupy_array:
                data = value.data
                self.arrays.append(value)
                self.addresses.append(address := data.ptr)
                key += value.shape, value.strides, value.dtype, data.device_id, address % _WIDEST_ALIGNMENT
            elif kind in _EXACT_TYPES:
                key += kind, value
            elif kind is float:
                key += kind, value.hex()  # 0.0 is not -0.0
            elif isinstance(value, tuple):
                key += kind, len(value)
                if not self._add(value, cupy_array):
                    return False
            elif isinstance(value, np.number):
                key += kind, value.tobytes()
            elif is_gpu_tensor(value):
                self.has_tensors = True
                self.arrays.append(value)
                self.addresses.append(address := value.data_ptr())
                key += value.shape, value.stride(), value.dtype, value.get_device(), address % _WIDEST_ALIGNMENT
            else:
                return False
        return True


class _Perishable(Protocol):
    def is_current(self) -> bool: ...


P = TypeVar("P", bound=_Perishable)
_Pair = tuple[int, int, int, int]  # two arrays, and the distances between which their spans meet


class PlanCache(Generic[P]):
    """The plans of one kernel or operation."""

    def __init__(self) -> None:
        self._known: dict[Hashable, tuple[list[_Pair], dict[Hashable, P]]] = {}
        self._count = self.hits = 0

    def clear(self) -> None:
        self._known, self._count = {}, 0

    def find(self, layout: Layout) -> P | None:
        if not layout.is_known:
            return None
        try:
            pairs, plans = self._known[tuple(layout.key)]
            plan = plans[_overlaps(pairs, layout.addresses)]
        except KeyError:
            return None
        except TypeError:  # a setting, such as a list for a grid, cannot be part of a key
            layout.is_known = False
            return None
        if not plan.is_current():
            self.clear()
            return None
        self.hits += 1
        return plan

    def add(self, layout: Layout, regions: Sequence[Region], plan: P) -> None:
        """Keep the plan of a call that has passed every check.

        It will serve calls whose `regions`, numbered as the layout's arrays are, overlap just as they do now. Two that
        are only read may overlap in any way.
        """
        if not layout.is_known:
            return
        if self._count >= _MAX_PLANS:
            self.clear()
        pairs = [
            (a.slot, b.slot, a.start - b.end, a.end - b.start)
            for a, b in itertools.combinations(regions, 2)
            if a.is_written or b.is_written
        ]
        pairs, plans = self._known.setdefault(tuple(layout.key), (pairs, {}))
        plans[_overlaps(pairs, layout.addresses)] = plan
        self._count += 1


def _overlaps(pairs: Sequence[_Pair], addresses: Sequence[int]) -> Hashable:
    found: tuple[int, ...] = ()
    for first, second, low, high in pairs:
        if low < (distance := addresses[second] - addresses[first]) < high:
            found += first, second, distance
    return found
