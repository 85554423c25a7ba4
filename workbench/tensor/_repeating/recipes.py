"""What a call allocated and launched, in a form that can be aimed at other arrays of the same layouts.

Checking and planning cost several times as much as a small launch, and depend only on the arguments' layouts and plain
values. The first call with given ones is therefore watched. Later ones look only at their arrays' addresses.
"""

import functools
import itertools
import threading
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from workbench._runtime import arrays, memory, observing, order, streams
from workbench._runtime.observing import this_thread
from workbench._runtime.order import Work
from workbench.tensor._dtypes import ALIGNMENT, Array

_MAX_LAYOUTS = 256
_MAX_OVERLAPS = 4  # ways for the arrays of one layout to overlap, such as in place and not
_SMALL_BYTES = 1 << 20
PLAIN_TYPES = frozenset({type(None), bool, int, str})


class _Noted(threading.local):
    made: list[Array] | None = None  # while a call is watched, what it has allocated
    constants: list[Array] | None = None  # and the arrays that it uses, and that outlive it


noted = _Noted()


class _Step(NamedTuple):
    work: Work
    values: list[Any]
    aims: list[tuple[int, int, int]]  # a place in the values, the number of the array that it points into, an offset


@dataclass(slots=True)
class Recipe:
    """Arrays are numbered: first the call's own, then those that it allocates."""

    gpu: int | None  # the one that must be current, unless there is no other
    # For two arrays, of which one is written: the least and the greatest distance at which they overlap.
    apart: list[tuple[int, int, int, int]]
    # For two that did overlap: their distance, which must stay, as there is no telling which a kernel was given.
    together: list[tuple[int, int, int]]
    allocations: list[Callable[[], Array]]
    allocated_bytes: list[int]
    steps: list[_Step]
    result: int | tuple[int, ...] | None

    def fits(self, addresses: list[int]) -> bool:
        for i, j, least, greatest in self.apart:
            if least <= addresses[j] - addresses[i] <= greatest:
                return False
        return not self.together or all(addresses[j] - addresses[i] == distance for i, j, distance in self.together)

    def launch(self, stream: Any, addresses: list[int], keep: Any) -> None:
        for work, template, aims in self.steps:
            aimed = template.copy()
            for place, number, offset in aims:
                aimed[place] = addresses[number] + offset
            order.submit(work, stream, keep, aimed)


class Recipes:
    """Those of one function. Without `can_repeat`, it always runs in full."""

    def __init__(self, function: Callable[..., Any], can_repeat: bool = True) -> None:
        self._function, self._can_repeat = function, can_repeat
        self._known: dict[Hashable, list[Recipe] | None] = {}  # None for a layout whose calls cannot be repeated

    def call(self, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        """`function(*arguments, **keywords)`, where the first argument is a CuPy array."""
        key: list[Any] = [*keywords]
        operands: list[Array] = []
        addresses: list[int] = []
        array_type, pooled, current_stream = self._cupy
        if not _describe(
            (*arguments, *keywords.values()) if keywords else arguments, array_type, key, operands, addresses
        ):
            return self._function(*arguments, **keywords)
        layout, stream = tuple(key), current_stream()
        if (recipe := self.find(layout, addresses, stream)) is None:
            return self.learn(layout, arguments, keywords)
        keep = operands.copy()
        for allocate in recipe.allocations:
            try:
                made = allocate()
            except MemoryError:  # the general path waits for memory to be freed, or explains
                return self._function(*arguments, **keywords)
            data = made.data
            operands.append(made)
            addresses.append(data.ptr)
            # A pool gives a block out again only on the stream that took it, so that is safe without our holding it.
            # The next call then finds the same block free, and the garbage collector has less to look at.
            if type(data.mem) is not pooled:
                keep.append(made)
        recipe.launch(stream, addresses, keep)
        if type(result := recipe.result) is int:
            return operands[result]
        return None if result is None else tuple([operands[each] for each in result])  # type: ignore[union-attr]

    def find(self, layout: Hashable, addresses: list[int], stream: Any) -> Recipe | None:
        """The recipe for a call on this stream. Its `layout` holds all that a check could look at, but for overlaps."""
        # As `_is_usual`. Each call of a function would add a percent or two.
        if this_thread.dry_run is not None or noted.made is not None or (stream.ptr and stream.is_capturing()):
            return None
        for recipe in self._known.get(layout) or ():
            if (recipe.apart or recipe.together) and not recipe.fits(addresses):
                continue
            if recipe.gpu is not None and not streams.is_current(recipe.gpu):
                continue
            for work, _, _ in recipe.steps:
                if not work.is_current():
                    self._known.clear()
                    return None
            return recipe
        return None

    def learn(self, layout: Hashable, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        """Make a call in full, and keep its recipe if it has one. A `layout` of None keeps none."""
        call, known = functools.partial(self._function, *arguments, **keywords), self._known.get(layout, [])
        if not self._can_repeat or layout is None or known is None or len(known) >= _MAX_OVERLAPS:
            return call()
        array_type, _, current_stream = self._cupy
        if not _is_usual(current_stream()):
            return call()
        operands: list[Array] = []
        _describe((*arguments, *keywords.values()), array_type, [], operands, [])
        result, learnt = _watched(call, operands)
        if len(self._known) >= _MAX_LAYOUTS:
            self._known.clear()
        self._known[layout] = None if learnt is None else [*known, learnt]
        return result

    @functools.cached_property
    def _cupy(self) -> tuple[type, type, Callable[[], Any]]:
        cupy = streams.cupy()
        return cupy.ndarray, cupy.cuda.memory.PooledMemory, cupy.cuda.get_current_stream


def _is_usual(stream: Any) -> bool:
    """A graph of another library needs its scratch memory kept, and a call inside a watched one must be seen."""
    return this_thread.dry_run is None and noted.made is None and not (stream.ptr and stream.is_capturing())


def _describe(
    values: Sequence[Any], array_type: type, key: list[Any], operands: list[Array], addresses: list[int]
) -> bool:
    """Add to the three lists, and say whether the key holds all that a check could look at."""
    for value in values:
        kind = type(value)
        if kind is array_type:
            data = value.data
            addresses.append(address := data.ptr)
            operands.append(value)
            key += value.shape, value.strides, value.dtype, data.device_id, address % ALIGNMENT
        elif kind in PLAIN_TYPES:
            key.append((kind, value))
        elif kind is float:
            key.append(value.hex())  # 0.0 is not -0.0
        elif kind is tuple:
            key.append(len(value))
            if not _describe(value, array_type, key, operands, addresses):
                return False
        else:
            return False
    return True


def _watched(call: Callable[[], Any], operands: list[Array]) -> tuple[Any, Recipe | None]:
    submitted: list[tuple[Work, Sequence[Any]]] = []
    made: list[Array] = []
    constants: list[Array] = []
    noted.made, noted.constants = made, constants
    try:
        with observing.watch(lambda work, values: submitted.append((work, values))):
            result = call()
    finally:
        noted.made = noted.constants = None
    numbers = {id(each): number for number, each in enumerate([*operands, *made])}
    spans = [arrays.byte_span(each.data.ptr, each.shape, each.strides, each.itemsize) for each in (*operands, *made)]
    steps = [_step(work, values, [*operands, *made], spans, constants) for work, values in submitted]
    returned = [numbers.get(id(each), -1) for each in (result if isinstance(result, tuple) else [result])]
    if not steps or None in steps or (result is not None and -1 in returned):
        return result, None
    written = [span for work, values in submitted for span in work.spans_at(values) if span[2]]
    return result, Recipe(
        None if streams.has_one_gpu() else submitted[0][0].device,
        *_overlaps(operands, spans, written),
        allocations=[_allocation(each) for each in made],
        allocated_bytes=[each.nbytes for each in made],
        steps=[each for each in steps if each],
        result=None if result is None else tuple(returned) if isinstance(result, tuple) else returned[0],
    )


def _allocation(like: Array) -> Callable[[], Array]:
    if like.nbytes < _SMALL_BYTES:
        return functools.partial(streams.cupy().ndarray, like.shape, like.dtype)
    # This also keeps the host from running too far ahead of the GPU.
    return functools.partial(memory.empty, like.shape, like.dtype, like.data.device_id)


def _step(
    work: Work, values: Sequence[Any], known: list[Array], spans: list[tuple[int, int]], constants: list[Array]
) -> _Step | None:
    """None if the work touches memory that the call was neither given nor has allocated."""
    if work.address_slots is None:
        return None
    aims, template = [], list(values)
    for place in work.address_slots:
        address = values[place]
        number = next((i for i, (start, end) in enumerate(spans) if start <= address < end), None)
        if number is not None:
            aims.append((place, number, address - known[number].data.ptr))
        elif not any(address == each.data.ptr for each in constants):
            return None
    return _Step(work, template, aims)


def _overlaps(
    operands: list[Array], spans: list[tuple[int, int]], written: list[order.Span]
) -> tuple[list[tuple[int, int, int, int]], list[tuple[int, int, int]]]:
    apart, together = [], []
    for i, j in itertools.combinations(range(len(operands)), 2):
        distance = operands[j].data.ptr - operands[i].data.ptr
        least, greatest = distance + spans[i][0] - spans[j][1] + 1, distance + spans[i][1] - spans[j][0] - 1
        if least <= distance <= greatest:
            together.append((i, j, distance))
        elif order.conflict(written, [(*spans[i], False), (*spans[j], False)]):
            apart.append((i, j, least, greatest))
    return apart, together
