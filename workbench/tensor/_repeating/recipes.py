"""What a call allocated and launched, in a form that can be aimed at other arrays of the same layouts.

Checking and planning cost several times as much as a small launch, and depend only on the arguments' layouts and plain
values. The first call with given ones is therefore watched. Later ones look only at their arrays' addresses.
"""

import functools
import itertools
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from workbench._runtime import arrays, memory, observing, order, streams
from workbench._runtime.observing import this_thread
from workbench._runtime.order import Work
from workbench.tensor._dtypes import ALIGNMENT, Array

_MAX_LAYOUTS = 256
_MAX_OVERLAPS = 4  # ways for the arrays of one layout to overlap, such as in place and not
_SMALL_BYTES = 1 << 20
_PLAIN = frozenset({type(None), bool, int, str})


class _Noted(threading.local):
    made: list[Array] | None = None  # while a call is watched, what it has allocated
    constants: list[Array] | None = None  # and the arrays that it uses, and that outlive it


noted = _Noted()


class _Step(NamedTuple):
    work: Work
    values: list[Any]
    aims: list[tuple[int, int, int]]  # a place in the values, the number of the array that it points into, an offset


class _Recipe(NamedTuple):
    """Arrays are numbered: first the call's own, then those that it allocates."""

    gpu: int
    # For two arrays, of which one is written: the least and the greatest distance at which they overlap.
    apart: list[tuple[int, int, int, int]]
    # For two that did overlap: their distance, which must stay, as there is no telling which a kernel was given.
    together: list[tuple[int, int, int]]
    allocations: list[Callable[[], Array]]
    steps: list[_Step]
    result: int | tuple[int, ...] | None

    def fits(self, addresses: list[int]) -> bool:
        for i, j, least, greatest in self.apart:
            if least <= addresses[j] - addresses[i] <= greatest:
                return False
        return not self.together or all(addresses[j] - addresses[i] == distance for i, j, distance in self.together)


class Recipes:
    """Those of one function. None stands for a layout whose calls cannot be repeated."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._known: dict[Hashable, list[_Recipe] | None] = {}

    def call(self, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        """`function(*arguments, **keywords)`, where the first argument is a CuPy array."""
        key: list[Any] = [*keywords]
        operands: list[Array] = []
        addresses: list[int] = []
        stream = self._current_stream()
        # A graph of another library needs its scratch memory kept, and a call inside a watched one must be seen.
        is_usual = this_thread.dry_run is None and noted.made is None and not (stream.ptr and stream.is_capturing())
        values = (*arguments, *keywords.values()) if keywords else arguments
        if not (is_usual and _describe(values, type(arguments[0]), key, operands, addresses)):
            return self._function(*arguments, **keywords)
        layout = tuple(key)
        for recipe in self._known.get(layout) or ():
            if (not (recipe.apart or recipe.together) or recipe.fits(addresses)) and streams.is_current(recipe.gpu):
                break
        else:
            return self._learn(layout, arguments, keywords, operands)
        # The rest is written out here, because each call of a function would add a few percent.
        _, _, _, allocations, steps, result = recipe
        for work, _, _ in steps:
            if not work.is_current():
                self._known.clear()
                return self._learn(layout, arguments, keywords, operands)
        for allocate in allocations:
            try:
                made = allocate()
            except MemoryError:  # the general path waits for memory to be freed, or explains
                return self._function(*arguments, **keywords)
            operands.append(made)
            addresses.append(made.data.ptr)
        for work, template, aims in steps:
            aimed = template.copy()
            for place, number, offset in aims:
                aimed[place] = addresses[number] + offset
            order.submit(work, stream, operands, aimed)
        if type(result) is int:
            return operands[result]
        return None if result is None else tuple([operands[each] for each in result])  # type: ignore[union-attr]

    @functools.cached_property
    def _current_stream(self) -> Callable[[], Any]:
        return streams.cupy().cuda.get_current_stream  # type: ignore[no-any-return]

    def _learn(
        self, layout: Hashable, arguments: tuple[Any, ...], keywords: dict[str, Any], operands: list[Array]
    ) -> Any:
        call, known = functools.partial(self._function, *arguments, **keywords), self._known.get(layout, [])
        if known is None or len(known) >= _MAX_OVERLAPS:
            return call()
        result, learnt = _watched(call, operands)
        if len(self._known) >= _MAX_LAYOUTS:
            self._known.clear()
        self._known[layout] = None if learnt is None else [*known, learnt]
        return result


def _describe(
    values: Sequence[Any], array_type: type, key: list[Any], operands: list[Array], addresses: list[int]
) -> bool:
    """Add to the three lists, and say whether the key holds all that a check could look at."""
    for value in values:
        kind = type(value)
        if kind is array_type:
            data = value.data
            key.append((value.shape, value.strides, value.dtype, data.device_id, data.ptr % ALIGNMENT))
            operands.append(value)
            addresses.append(data.ptr)
        elif kind in _PLAIN:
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


def _watched(call: Callable[[], Any], operands: list[Array]) -> tuple[Any, _Recipe | None]:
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
    return result, _Recipe(
        submitted[0][0].device,
        *_overlaps(operands, spans, written),
        allocations=[_allocation(each) for each in made],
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
