"""A checked launch in the form that the driver takes. Only its scalars and its stream are left to fill in."""

import ctypes
import math
import struct
from collections.abc import Sequence
from typing import Any

from workbench import _driver
from workbench._driver import LaunchAttribute, LaunchConfig
from workbench._runtime.order import Work
from workbench.launch._call import map_encoding, values
from workbench.launch._call.checks import Call
from workbench.launch._call.geometry import Geometry
from workbench.launch._call.signature import ARRAYS, WRITTEN
from workbench.launch._compile.options import Options
from workbench.launch._compile.variants import Variant
from workbench_kernels.params import Kind

_PORTABLE_CLUSTER = 8
_FIRST_CLUSTER_CAPABILITY = 90


class Plan(Work):
    """It holds addresses but no arrays, so keeping one keeps no memory alive."""

    def __init__(self, call: Call, variant: Variant, shape: Geometry, source: Any) -> None:
        spans = [(*info.span, parameter.kind in WRITTEN) for parameter, info in call.arrays]
        super().__init__(variant.report.name, variant.device.index, spans)
        self.variant, self.digest = variant, source.digest
        self.scalars: list[tuple[int, Any]] = []  # the position of each scalar argument, and its converter
        self._slots: list[tuple[Any, int]] = []
        self._config = _configure(variant, shape, call.shared_bytes, source.options)
        self._lay_out(call, source.passes_whole_arrays)
        self._launch = _driver.library().cuLaunchKernelEx
        self._launch_arguments = ctypes.byref(self._config), variant.function, self._pointers, None

    def _lay_out(self, call: Call, whole_arrays: bool) -> None:
        """Give each of the kernel's parameters eight bytes of a buffer, which the driver copies at a launch."""
        words: list[int] = []
        offsets: list[int] = []
        maps = 0
        for position, (parameter, value) in enumerate(call.arguments):
            start = 8 * len(words)
            if parameter.is_tensor_map:
                offsets.insert(maps, start)  # the compiler puts them first
                maps += 1
                words += struct.unpack("16q", map_encoding.encode(parameter, value))
                continue
            if parameter.kind in ARRAYS:
                # Numba's array: two unused pointers, the size, the item size, the data, the shape and the strides.
                head = 0, 0, math.prod(value.shape), value.dtype.itemsize, value.pointer
                words += (*head, *value.shape, *value.strides) if whole_arrays else (value.pointer,)
            elif parameter.kind is Kind.SHARED and whole_arrays:
                words += value
            elif parameter.kind is Kind.VALUE:
                self.scalars.append((position, values.converter(parameter, parameter.dtype)))
                self._slots.append((values.packer(parameter.dtype), start))
                words += (0, 0)
                is_pair = parameter.dtype.kind == "c" and whole_arrays
                offsets += (start, start + parameter.dtype.itemsize // 2) if is_pair else (start,)
                continue
            offsets += range(start, 8 * len(words), 8)
        self._buffer = ctypes.create_string_buffer(struct.pack(f"{len(words)}q", *words))
        base = ctypes.addressof(self._buffer)
        self._pointers = (ctypes.c_void_p * len(offsets))(*(base + offset for offset in offsets))

    def convert(self, flat: Sequence[Any]) -> list[Any]:
        return [convert(flat[position]) for position, convert in self.scalars]

    def fill(self, scalars: Sequence[Any]) -> None:
        for (pack, offset), value in zip(self._slots, scalars, strict=False):
            pack(self._buffer, offset, value)

    def queue(self, stream: Any, scalars: Sequence[Any]) -> None:
        if scalars:
            self.fill(scalars)
        self._config.stream = stream.ptr
        if status := self._launch(*self._launch_arguments):
            if status == _driver.INVALID_CONTEXT:  # this thread has not used the GPU before
                _driver.activate(self.device)
                status = self._launch(*self._launch_arguments)
            if status:
                raise _driver.DriverError(status, f"launching {self.name}")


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
