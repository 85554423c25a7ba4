"""Launching on a GPU with arrays that live on the host."""

import itertools
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from workbench._runtime import memory, order, streams
from workbench._runtime.aliasing import share_memory
from workbench._runtime.arrays import ArrayInfo, c_strides
from workbench._runtime.order import Handle
from workbench._runtime.work import Work
from workbench.launch._call.checks import Argument, Call
from workbench.launch._call.plan import Plan, values_of
from workbench.launch._call.signature import ARRAYS, WRITTEN, Parameter
from workbench.launch.errors import AliasingError


@dataclass
class _Buffer:
    host: ArrayInfo
    pinned: np.ndarray
    device: Any
    download: bool = False


class _Staged(Work):
    def __init__(self, plan: Plan, values: Sequence[Any], buffers: Sequence[_Buffer]) -> None:
        super().__init__(plan.name, plan.device, plan.spans_at(values))
        self.checks = plan.checks
        self.plan, self.buffers = plan, [each for each in buffers if each.pinned.size]

    def queue(self, stream: Any, values: Sequence[Any]) -> None:
        for each in self.buffers:
            each.device.data.copy_from_host_async(each.pinned.ctypes.data, each.pinned.nbytes, stream)
        self.plan.queue(stream, values)
        for each in self.buffers:
            if each.download:
                each.device.data.copy_to_host_async(each.pinned.ctypes.data, each.pinned.nbytes, stream)


class _CopyBack(Work):
    """Moves results from page-locked buffers into the caller's arrays, on the first thread to see the launch end."""

    def __init__(self, launched: Handle, buffers: list[_Buffer]) -> None:
        super().__init__("copy-back", -1, [(*each.host.span, True) for each in buffers])
        self._launched, self._buffers, self._lock = launched, buffers, threading.Lock()
        memory.pending_host_writes.add(self)

    def finished(self) -> bool:
        if not self._launched.ready():
            return False
        with self._lock:
            for each in self._buffers:
                each.host.array[...] = each.pinned
            self._buffers = []
            memory.pending_host_writes.discard(self)
        return True

    def wait(self) -> None:
        self._launched.batch.wait()
        self.finished()

    def finish_unattended(self) -> None:
        try:
            self.wait()
        except RuntimeError:  # the handle raises it, as does the next use of the GPU
            memory.pending_host_writes.discard(self)


def launch_staged(call: Call, device: int, stream: Any, make_plan: Callable[[Call], Plan]) -> Handle:
    hosts = [(parameter, info) for parameter, info in call.arrays if info.device is None]
    if streams.is_capturing(stream):
        raise hosts[0][0].refuse(ValueError, "a device array while a graph is captured", "a host array")
    _refuse_partial_overlaps(hosts)
    memory.wait_for_host_writes([(*info.span, True) for _, info in hosts])
    buffers: dict[Any, _Buffer] = {}
    arguments = []
    for parameter, value in call.arguments:
        if parameter.kind in ARRAYS and value.device is None:
            # With allow_aliasing, one array passed twice stays one array.
            if (key := _view(value)) not in buffers:
                pinned = memory.pinned_empty(value.shape, value.dtype)
                # An Out array is uploaded too, so that what the kernel leaves alone keeps its value, as on any device.
                pinned[...] = value.array
                buffers[key] = _Buffer(value, pinned, memory.empty(pinned.nbytes, np.uint8, device))
            buffer = buffers[key]
            buffer.download |= parameter.kind in WRITTEN
            strides = c_strides(value.shape, value.dtype.itemsize)
            value = value._replace(pointer=buffer.device.data.ptr, strides=strides, device=device)
        arguments.append(Argument(parameter, value))
    staged = Call(arguments, call.shared_bytes)
    values = values_of(staged)
    launched = order.submit(_Staged(make_plan(staged), values, list(buffers.values())), stream, (call, buffers), values)
    if not (written := [each for each in buffers.values() if each.download]):
        return launched
    copy_back = _CopyBack(launched, written)
    threading.Thread(target=copy_back.finish_unattended, name="workbench copy-back", daemon=True).start()
    return Handle(copy_back, launched.checks)


def _view(info: ArrayInfo) -> tuple[Any, ...]:
    return info.pointer, info.shape, info.strides, info.dtype


def _refuse_partial_overlaps(hosts: Sequence[tuple[Parameter, ArrayInfo]]) -> None:
    for (first, a), (second, b) in itertools.combinations(hosts, 2):
        if {first.kind, second.kind} & {*WRITTEN} and _view(a) != _view(b) and share_memory(a, b) is not False:
            raise AliasingError(
                f"{first.kernel}: the NumPy arrays '{first.name}' and '{second.name}' overlap, but their copies on "
                "the GPU would not. Pass views of one device array"
            )
