"""What a built-in operation declares about itself: that a profile may preview it, and that a call may be repeated."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, ParamSpec, TypeVar

from workbench._runtime import arrays, memory, order, streams
from workbench._runtime.executors import EAGER, Executor, current
from workbench._runtime.plans import Layout, PlanCache
from workbench._runtime.work import Region, Submission, Work
from workbench._tracebacks import drop_our_frames
from workbench.tensor._dtypes import Array
from workbench_kernels.compiling import watching

P = ParamSpec("P")
R = TypeVar("R")


def profiled(function: Callable[P, R]) -> Callable[P, R]:
    """Let `launch.profile` list an operation's GPU kernels where there is no GPU, by calling it in a dry run."""

    @functools.wraps(function)
    def operation(*arguments: P.args, **keywords: P.kwargs) -> R:
        if current.executor is not EAGER:
            current.executor.before_operation(functools.partial(function, *arguments, **keywords))
        try:
            return function(*arguments, **keywords)
        except Exception as error:
            drop_our_frames(error)
            raise

    return operation


def repeatable(function: Callable[P, R]) -> Callable[P, R]:
    """`profiled`, for a wrapper that on a GPU only checks, allocates through its `Operation`, and launches.

    The first call with each layout of the arguments is traced. Later ones repeat its allocations and launches, and do
    not run the wrapper.
    """
    in_full = profiled(function)
    traces: PlanCache[_Trace] = PlanCache()

    @functools.wraps(function)
    def operation(*arguments: P.args, **keywords: P.kwargs) -> Any:
        layout = Layout((*arguments, *keywords.values()), [*keywords])
        try:
            if current.executor is not EAGER or not layout.is_known or not layout.arrays or layout.has_tensors:
                return in_full(*arguments, **keywords)
            stream = streams.choose(layout.arrays[0].data.device_id)
            # Another library's graph needs its scratch memory kept, which only an `Operation` does.
            if stream is None or streams.is_capturing(stream):
                return function(*arguments, **keywords)
            if (trace := traces.find(layout)) is not None:
                return trace.repeat(layout, stream) if trace.steps else function(*arguments, **keywords)
            with _Tracer() as tracer:
                result = function(*arguments, **keywords)
            # Wherever two arguments meet, a trace cannot tell which of them a kernel was given.
            regions = [Region(number, *_span(each, 0), True) for number, each in enumerate(layout.arrays)]
            traces.add(layout, regions, _Trace(layout.arrays, tracer, result))
            return result
        except Exception as error:
            drop_our_frames(error)
            raise

    return operation


class _Tracer(Executor):
    def __init__(self) -> None:
        self.submissions: list[Submission] = []
        self.allocations: list[Array] = []

    def before_submit(self, submission: Submission, stream: Any) -> None:
        self.submissions.append(submission)

    def after_allocation(self, array: Array) -> None:
        self.allocations.append(array)


class _Step(NamedTuple):
    work: Work
    values: list[Any]
    pointers: list[tuple[int, int, int]]  # a place in the values, the array that it points into, and an offset


class _Trace:
    """Arrays are numbered: first the call's own, then those that it allocates. With no steps, it cannot be repeated."""

    def __init__(self, operands: list[Array], tracer: _Tracer, result: Any) -> None:
        allocations = [each for each in tracer.allocations if each.size]  # an empty one only stands for no array
        known = [*operands, *allocations]
        numbers = {id(each): number for number, each in enumerate(known)}
        self._is_tuple = isinstance(result, tuple)
        self._results = [numbers.get(id(each), -1) for each in (result if self._is_tuple else [result])]
        self._allocations = [(each.shape, each.dtype, each.data.device_id) for each in allocations]
        steps = [_step(work, values, known) for work, values, _ in tracer.submissions]
        self.steps = [] if None in steps or -1 in self._results else [each for each in steps if each]
        self._cell = watching.cells.count

    def is_current(self) -> bool:
        """A notebook's cell may have reloaded the wrapper in place."""
        for step in self.steps:
            if not step.work.is_current():
                return False
        return self._cell == watching.cells.count

    def repeat(self, layout: Layout, stream: Any) -> Any:
        known, addresses = layout.arrays, layout.addresses
        for allocation in self._allocations:
            known.append(made := memory.empty(*allocation))
            addresses.append(made.data.ptr)
        for work, template, pointers in self.steps:
            values = template.copy()
            for place, number, offset in pointers:
                values[place] = addresses[number] + offset
            order.submit(work, stream, known, values)
        return tuple([known[each] for each in self._results]) if self._is_tuple else known[self._results[0]]


def _step(work: Work, values: Sequence[Any], known: list[Array]) -> _Step | None:
    """None if the work touches memory that the call was neither given nor has allocated."""
    if work.address_slots is None:
        return None
    spans = [_span(each, each.data.ptr) for each in known]
    pointers = []
    for place in work.address_slots:
        if not values[place]:  # an empty array
            continue
        number = next((i for i, (start, end) in enumerate(spans) if start <= values[place] < end), None)
        if number is None:
            return None
        pointers.append((place, number, values[place] - known[number].data.ptr))
    return _Step(work, list(values), pointers)


def _span(array: Array, address: int) -> tuple[int, int]:
    return arrays.byte_span(address, array.shape, array.strides, array.itemsize)
