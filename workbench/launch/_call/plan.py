"""A checked launch in the form that the driver takes. Its addresses, scalars and stream are left to fill in."""

import ctypes
import itertools
import math
import operator
import struct
from collections.abc import Callable, Sequence
from typing import Any

from workbench import _driver
from workbench._driver import LaunchAttribute, LaunchConfig
from workbench._runtime.work import MovableWork, Region
from workbench.launch._call import map_encoding, values
from workbench.launch._call.checks import Argument, Call
from workbench.launch._call.geometry import Geometry
from workbench.launch._call.map_encoding import MAP_ALIGNMENT, MAP_BYTES
from workbench.launch._call.signature import ARRAYS, WRITTEN
from workbench.launch._compile.compiler import PythonSource
from workbench.launch._compile.external import PtxSource
from workbench.launch._compile.options import Options
from workbench.launch._compile.variants import Variant
from workbench_kernels.arithmetic import round_up
from workbench_kernels.params import Kind

_PORTABLE_CLUSTER = 8
_FIRST_CLUSTER_CAPABILITY = 90


class Plan(MovableWork):
    """It serves every launch whose arrays have these types and layouts, wherever they are, and holds none of them.

    Its `values` have an item for each parameter: an array's address, a scalar, or anything at all for the rest.
    """

    def __init__(self, call: Call, variant: Variant, shape: Geometry, source: PythonSource | PtxSource) -> None:
        if not source.options.arch:
            call = call.after_static_shared(variant._static_shared)
        regions = [
            Region.of(position, value, parameter.kind in WRITTEN)
            for position, (parameter, value) in enumerate(call.arguments)
            if parameter.kind in ARRAYS
        ]
        super().__init__(variant.report.name, variant.device.index, regions)
        self.variant, self.checks = variant, variant._checks
        self.is_current = source.currency()  # type: ignore[method-assign]
        self._parameters = _Parameters(call.arguments, source.passes_whole_arrays)
        self._fixed: Sequence[Any] | None = None
        self._config = _configure(variant, shape, call.shared_bytes, source.options)
        self._launch = _driver.library().cuLaunchKernelEx
        self._launch_arguments = ctypes.byref(self._config), variant.function, self._parameters.pointers, None

    def fix(self, values: Sequence[Any]) -> None:
        """Fill in the only values that this plan will be given."""
        self._parameters.fill(values)
        self._fixed = values

    def queue(self, stream: Any, values: Sequence[Any]) -> None:
        if values is not self._fixed:
            self._parameters.fill(values)
        self._config.stream = stream.ptr
        if status := self._launch(*self._launch_arguments):
            if status == _driver.INVALID_CONTEXT:  # this thread has not used the GPU before
                _driver.activate(self.device)
                status = self._launch(*self._launch_arguments)
            if status:
                raise _driver.DriverError(status, f"launching {self.name}")


def values_of(call: Call) -> list[Any]:
    return [value.pointer if parameter.kind in ARRAYS else value for parameter, value in call.arguments]


class _Parameters:
    """The bytes of the kernel's parameters, which the driver copies at a launch.

    Those that change lie together in one buffer, so that a single call of `struct` checks and writes them all.
    """

    def __init__(self, arguments: Sequence[Argument], whole_arrays: bool) -> None:
        self._formats: dict[int, str] = {}
        self._scalars: dict[int, Callable[[Any], Any]] = {}
        for position, (parameter, _) in enumerate(arguments):
            if parameter.kind is Kind.VALUE:
                self._formats[position], self._scalars[position] = values.packing(parameter)
            elif parameter.kind in ARRAYS and not parameter.is_tensor_map:
                self._formats[position] = "Q"
        self._struct = struct.Struct("=" + "".join(self._formats.values()))
        self._changing = ctypes.create_string_buffer(self._struct.size)
        self._pick = picker(list(self._formats))
        self._constant: list[Any] = []
        self._maps: list[tuple[int, ctypes.c_void_p]] = []
        sizes = [struct.calcsize("=" + each) for each in self._formats.values()]
        places = dict(
            zip(self._formats, itertools.accumulate(sizes, initial=ctypes.addressof(self._changing)), strict=False)
        )
        addresses: list[int] = []
        for position, argument in enumerate(arguments):
            if argument.parameter.is_tensor_map:
                self._maps.append((position, self._tensor_map(argument)))
            else:
                addresses += self._addresses(argument, places.get(position, 0), whole_arrays)
        pointers = [place for _, place in self._maps] + addresses  # the compiler puts the maps first
        self.pointers = (ctypes.c_void_p * len(pointers))(*pointers)

    def fill(self, values: Sequence[Any]) -> None:
        try:
            self._struct.pack_into(self._changing, 0, *self._pick(values))
        except (struct.error, OverflowError, TypeError):
            # Either `struct` does not know a scalar's type, or the converter will say what is wrong with its value.
            converted = [self._scalars.get(position, int)(values[position]) for position in self._formats]
            self._struct.pack_into(self._changing, 0, *converted)
        for position, place in self._maps:
            _driver.call("cuTensorMapReplaceAddress", place, ctypes.c_void_p(values[position]))

    def _addresses(self, argument: Argument, place: int, whole_arrays: bool) -> list[int]:
        """Where the driver finds each of the kernel's parameters that stand for this argument."""
        parameter, value = argument
        if parameter.kind is Kind.CONST:
            return []
        if parameter.kind is Kind.SHARED:
            return self._words(*value) if whole_arrays else []
        if not whole_arrays:
            return [place]
        if parameter.kind is Kind.VALUE:
            return [place, place + parameter.dtype.itemsize // 2] if parameter.dtype.kind == "c" else [place]
        # Numba's array: two unused pointers, the size, the item size, the data, the shape and the strides.
        head = self._words(0, 0, math.prod(value.shape), value.dtype.itemsize)
        return [*head, place, *self._words(*value.shape, *value.strides)]

    def _words(self, *numbers: int) -> list[int]:
        buffer = ctypes.create_string_buffer(struct.pack(f"{len(numbers)}q", *numbers))
        self._constant.append(buffer)
        start = ctypes.addressof(buffer)
        return list(range(start, start + 8 * len(numbers), 8))

    def _tensor_map(self, argument: Argument) -> ctypes.c_void_p:
        buffer = ctypes.create_string_buffer(MAP_BYTES + MAP_ALIGNMENT)
        self._constant.append(buffer)
        place = round_up(ctypes.addressof(buffer), MAP_ALIGNMENT)
        ctypes.memmove(place, map_encoding.encode(*argument), MAP_BYTES)
        return ctypes.c_void_p(place)


def picker(positions: Sequence[int]) -> Callable[[Sequence[Any]], Sequence[Any]]:
    """Like `operator.itemgetter`, but it gives a sequence however few the positions are."""
    if len(positions) > 1:
        return operator.itemgetter(*positions)
    return operator.itemgetter(slice(positions[0], positions[0] + 1) if positions else slice(0))


def _configure(variant: Variant, shape: Geometry, shared_bytes: int, options: Options) -> LaunchConfig:
    name, device = variant.report.name, variant.device
    variant._reserve_shared(shared_bytes)
    wanted = []
    if options.cooperative:
        room = variant._resident_blocks(math.prod(shape.block), shared_bytes) * device.processors
        if math.prod(shape.grid) > room:
            raise ValueError(f"{name}: a cooperative grid of {shape.grid} does not fit; {device} holds {room} blocks")
        wanted.append(LaunchAttribute(LaunchAttribute.COOPERATIVE, 0, (1,)))
    if options.cluster:
        if device.capability < _FIRST_CLUSTER_CAPABILITY:
            raise ValueError(f"{name}: clusters need sm_90 or newer, and {device} is sm_{device.capability}")
        if shape.grid[0] % options.cluster:
            raise ValueError(f"{name}: grid {shape.grid} is not a whole number of clusters of {options.cluster}")
        if options.cluster > _PORTABLE_CLUSTER:
            variant._allow_large_clusters()
        wanted.append(LaunchAttribute(LaunchAttribute.CLUSTER, 0, (options.cluster, 1, 1)))
    if options.early_start and device.capability >= _FIRST_CLUSTER_CAPABILITY:
        wanted.append(LaunchAttribute(LaunchAttribute.EARLY_START, 0, (1,)))
    attributes = (LaunchAttribute * len(wanted))(*wanted)
    return LaunchConfig(shape.grid, shape.block, shared_bytes, None, attributes, len(wanted))
