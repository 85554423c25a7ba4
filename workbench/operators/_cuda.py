"""Running compute on the CUDA provider: on the runtime's stream, and without waiting for the GPU.

The runtime orders its own tensors' lives on that stream, so they outlast the work that compute queues. Scratch it
knows nothing of, so that is handed to the launcher to hold. The launcher also holds each launch's arguments until
the launch ends, which looks just like a kept view. So a node's first run waits, and is checked at once; a later run is
checked when the node next starts after its work has ended, before a stale view can be used.
"""

import functools
import threading
import warnings
from collections import deque
from collections.abc import Callable
from ctypes import c_void_p
from typing import Any

import cupy

from workbench._runtime import order, streams
from workbench.operators._borrowed import Borrow, DanglingViews
from workbench.operators._native.api import api, fetch
from workbench.operators.context import Context
from workbench.operators.node import Node


class GpuRuns:
    """What one node needs in order to run on GPU number `device`."""

    def __init__(self, device: int, dangling: DanglingViews) -> None:
        self._device, self._dangling = device, dangling
        self._end_of_compute = order.Work("an operator", device, ())
        self._has_run = False
        self._unchecked: deque[tuple[order.Handle, list[Borrow]]] = deque()
        self._lock = threading.Lock()

    def create(self, create: Callable[[Node], Any], node: Node) -> Any:
        with streams.using(self._device) as stream:
            compute = create(node)
            # The runtime's stream does not wait for the copies that creation queued.
            stream.synchronize()
        return compute

    def run(self, compute: Callable[[Context], None], context: Context) -> None:
        address = fetch(c_void_p, api.KernelContext_GetGPUComputeStream, context._handle)
        context._stream = stream = _wrap(address or 0, self._device)
        # While the runtime records a CUDA graph, nothing may wait for the GPU or ask after it.
        is_recorded = streams.is_capturing(stream)
        with streams.using(self._device, stream):
            if not is_recorded:
                self._check_earlier_runs()
            try:
                compute(context)
            finally:
                blocks, context._blocks = context._blocks, []
                is_held = blocks or any(borrow[0]() is not None for borrow in context._borrows)
                ended = order.submit(self._end_of_compute, stream, blocks) if is_held else None
        if ended is not None and not is_recorded:
            if self._has_run:
                self._unchecked.append((ended, context._borrows))
            else:
                ended.wait()
                self._dangling.refuse(context._borrows, "after it returned")
        self._has_run = True

    def _check_earlier_runs(self) -> None:
        borrows = []
        with self._lock:
            while self._unchecked and self._unchecked[0][0].ready():
                borrows += self._unchecked.popleft()[1]
        if borrows:
            self._dangling.refuse(borrows, "from an earlier run")


@functools.cache
def _wrap(address: int, device: int) -> Any:
    """The launcher knows that an ExternalStream may be destroyed behind its back, and tells them apart by identity."""
    if not address:
        return cupy.cuda.Stream.null
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        return cupy.cuda.ExternalStream(address, device)
