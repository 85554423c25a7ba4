"""The parts of the CPU loop that depend on the models: a step of some neurons, and an event of some synapses.

The rest of the loop calls them by their addresses. So that is compiled only once, and a new model is ready in a second.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numba
import numpy as np
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from workbench_kernels import cpu
from workbench_kernels.cpu_memory import prefetch
from workbench_kernels.params import Array, Count, Index
from workbench_kernels.spiking.floating import tables
from workbench_kernels.spiking.floating.plastic import NO_SUSPECT, TARGET_SPIKED, Plastic, Targets, lag_of
from workbench_kernels.spiking.floating.tables import FIRST_FIELD, QUANTUM, Grouping, Layout
from workbench_kernels.spiking.model import Shape

_NOT_FINITE = -1
_BLOCK_WORDS = 4096  # of a block of neurons, which should leave most of the L1 cache free
_LANES = 16
AHEAD = 48  # the synapses onto a neuron are scattered, so each is asked for this many turns before it is needed


class Stretch(NamedTuple):
    """Neighbouring neurons of one kind in a tile."""

    start: Index
    end: Index
    varies: Array  # for each row of the values, whether these neurons differ in it
    columns: Array  # each of the tile's cells' place in `currents`; empty if none is given
    currents: Array


_INT, _FLOATS, _ROW = types.int64, types.float32[::1], types.int64[::1]
_WORDS, _ROWS, _TABLE = types.uint32[::1], types.uint32[:, ::1], types.float32[:, :, ::1]
_GROUPING = types.NamedUniTuple(types.int32, 2, Grouping)
_LAYOUT = types.NamedTuple([*[types.int32] * 5, _GROUPING, _GROUPING, _INT, types.float32, types.float64], Layout)
_PLASTIC = types.NamedTuple([_ROWS, _TABLE, _TABLE, _WORDS, _WORDS, _TABLE, _WORDS, _ROWS], Plastic)
_TARGETS = types.NamedTuple([_FLOATS, _INT, _INT, _INT, types.boolean], Targets)
_STRETCH = types.NamedTuple([_INT, _INT, types.boolean[::1], types.int32[::1], _FLOATS], Stretch)
NEURON_PARAMETERS = _LAYOUT, _TARGETS, _ROW, _STRETCH, types.uint64[::1], _INT
SYNAPSE_PARAMETERS = _LAYOUT, _PLASTIC, _TARGETS, _ROW, _INT, _INT, _INT, _INT


def for_neurons(step_neuron: Callable[..., tuple[int, bool]], shape: Shape) -> cpu.Compiled:
    """Neurons are taken in blocks, whose constants and inputs are put on the stack.

    A constant that all of them share is put there once, so that little more than the state is read from memory. The
    loop over a block then holds no 64-bit integer, which would halve its SIMD lanes.
    """
    inputs, shared, rows = shape.inputs, FIRST_FIELD + shape.own_width, FIRST_FIELD + shape.width
    size = max(1, _BLOCK_WORDS // (rows + inputs) // _LANES) * _LANES
    new_constants, new_sums = on_stack(np.float32, rows * size), on_stack(shape.dtype, max(inputs, 1) * size)
    new_currents, new_spikes = on_stack(np.float32, size), on_stack(np.int32, size)

    @cpu.compiled(allocates=False, boundscheck=False)
    def step_neurons(
        layout: Layout, cells: Targets, row: Array, stretch: Stretch, log: np.ndarray, position: int
    ) -> tuple[int, int]:
        """Empties their places in `row`, and logs their spikes. Gives the log's new end, and a suspect in the tile."""
        constants, sums, currents, spikes = new_constants(), new_sums(), new_currents(), new_spikes()
        (values, stride, trial, now, _), suspect = cells, NO_SUSPECT
        for first in range(stretch.start, stretch.end, size):
            count, own, is_first = np.uint64(min(size, stretch.end - first)), values[first:], first == stretch.start
            for word in range(QUANTUM, rows):
                if (word == QUANTUM or word >= shared) and (is_first or stretch.varies[word]):
                    _copy(constants[word * size :], own[word * stride :], count)
            for each in range(inputs):
                _move(sums[each * size :], row[each * layout.tile_size + first :], count)
            for i in range(count if is_first or stretch.columns.size else np.uint64(0)):
                currents[i] = stretch.currents[stretch.columns[first:][i]] if stretch.columns.size else 0
            for i in range(count):
                fires, is_finite = step_neuron(layout, own, stride, sums, size, i, currents[i], trial, now, constants)
                spikes[i] = fires if is_finite else _NOT_FINITE
            spikes[np.int64(count) :][:_LANES] = 0
            for lane in range(0, np.int64(count), _LANES):
                for place in range(lane, lane + _LANES if _any(spikes[lane:]) else lane):
                    if spikes[place] > 0:
                        log[position & (log.size - 1)] = tables.spike_entry(now, first + place, spikes[place])
                        position += 1
                    elif spikes[place] == _NOT_FINITE and suspect == NO_SUSPECT:
                        suspect = first + place
        return position, suspect

    return step_neurons


def _copy(target: Array, source: Array, count: Count) -> None:
    for i in range(count):
        target[i] = source[i]


def _move(target: Array, source: Array, count: Count) -> None:
    for i in range(count):
        target[i], source[i] = source[i], 0


def _any(values: Array) -> bool:
    found = np.int32(0)
    for i in range(_LANES):
        found = np.int32(found | values[i])
    return found != 0


@functools.cache
def on_stack(dtype: Any, count: int) -> Any:
    """A function that gives an array on its caller's stack, which the compiler knows to overlap no other."""
    kind = types.Array(numba.from_dtype(np.dtype(dtype)), 1, "C")

    def new(typing_context: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            data = cgutils.alloca_once(builder, context.get_data_type(kind.dtype), size=count)
            data.align, step = 64, np.dtype(dtype).itemsize
            array = context.make_array(kind)(context, builder)
            shape, strides = ([context.get_constant(types.intp, each)] for each in (count, step))
            context.populate_array(array, data=data, shape=shape, strides=strides, itemsize=step, meminfo=None)
            return array._getvalue()

        return kind(), generate

    return intrinsic(new)


def for_arrivals(on_pre: Callable[..., Any]) -> cpu.Compiled:
    @cpu.compiled(allocates=False, boundscheck=False)
    def arrive(
        layout: Layout, plastic: Plastic, targets: Targets, row: np.ndarray, start: int, end: int, lag: int, count: int
    ) -> int:
        """`count` spikes reach the synapses of a segment that have this lag. Gives a suspect."""
        found = NO_SUSPECT
        for position in range(np.uint64(start), np.uint64(end)):
            label = plastic.labels[position]
            for number in range(count if lag_of(layout, label) == lag else 0):
                place, quanta, suspect = on_pre(layout, plastic, targets, position, label, number)
                row[place] += quanta
                found = max(found, suspect)
        return found

    return arrive


def for_spikes(on_post: Callable[..., Any]) -> cpu.Compiled:
    @cpu.compiled(allocates=False, boundscheck=False)
    def react(
        layout: Layout, plastic: Plastic, targets: Targets, row: np.ndarray, start: int, end: int, lag: int, count: int
    ) -> int:
        """The target of this part of `incoming` has spiked. It is called as `arrive` is."""
        found = NO_SUSPECT
        for i in range(np.uint64(start), np.uint64(end)):
            if np.int64(i) + AHEAD < end:
                prefetch(plastic.synapses[targets.trial, plastic.incoming[i + np.uint64(AHEAD), 0]], 0)
            position, label = plastic.incoming[i, 0], plastic.incoming[i, 1]
            found = max(found, on_post(layout, plastic, targets, position, label, TARGET_SPIKED)[2])
        return found

    return react


def address_of(function: cpu.Compiled, parameters: tuple[Any, ...]) -> int:
    dispatcher = function.dispatcher
    if parameters not in dispatcher.overloads:
        dispatcher.compile(parameters)
    compiled = dispatcher.overloads[parameters]
    return int(compiled.library.get_pointer_to_function(compiled.fndesc.llvm_func_name))


@intrinsic
def call(typing_context: Any, address: Any, arguments: Any) -> Any:
    """Call one of the functions above, by its address, with a tuple of arguments."""
    kinds = tuple(map(types.unliteral, arguments))
    result = types.UniTuple(_INT, 2) if kinds == NEURON_PARAMETERS else _INT

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        convention = context.call_conv
        function = builder.inttoptr(values[0], convention.get_function_type(result, kinds).as_pointer())
        given = [builder.extract_value(values[1], i) for i in range(len(kinds))]
        status, returned = convention.call_function(builder, function, result, kinds, given)
        with builder.if_then(status.is_error, likely=False):
            convention.return_status_propagate(builder, status)
        return returned

    return (result(types.int64, arguments), generate) if kinds in (NEURON_PARAMETERS, SYNAPSE_PARAMETERS) else None
