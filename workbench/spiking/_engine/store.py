"""Arrays on the device that runs a simulation, which may be the CPU."""

from typing import Any

import numpy as np

from workbench._runtime import memory, streams
from workbench.device import Device
from workbench.launch import kernel
from workbench_kernels.arithmetic import ceil_div, round_up
from workbench_kernels.collectives import WARP
from workbench_kernels.cpu_memory import aligned_zeros
from workbench_kernels.spiking.integer import packing

running_sum = kernel(packing.running_sum, boundscheck=False)

_SUMMING_WARPS = 8192
_LARGE_SYNAPSES = 1 << 26  # from here on, the buffers used in building are worth giving back to the driver


class Store:
    def __init__(self, device: Device) -> None:
        self.device, self.gpu = device, device.index if device.is_gpu else None

    def zeros(self, shape: int | tuple[int, ...], dtype: Any) -> Any:
        if self.gpu is None:
            return aligned_zeros(shape, dtype)
        array = memory.empty(shape, dtype, self.gpu)
        self.clear(array)
        return array

    def clear(self, array: Any) -> None:
        if self.gpu is None:
            array[...] = 0
        elif array.size:
            with streams.using(self.gpu):
                memory.clear(array)

    def upload(self, values: Any, dtype: Any = None) -> Any:
        return memory.to_device(values, self.gpu, dtype)

    def write(self, array: Any, values: Any) -> None:
        if array.size:
            memory.copy_into(array, values)

    def read(self, array: Any) -> np.ndarray:
        """The array's values on the host, which are only to be read."""
        if self.gpu is None:
            return array
        return memory.to_host(array) if array.size else np.empty(array.shape, array.dtype)

    def accumulate(self, values: Any) -> None:
        """Replace the values by their running sum."""
        if self.gpu is None:
            np.cumsum(values, dtype=values.dtype, out=values)
            return
        run = round_up(ceil_div(values.size, _SUMMING_WARPS), WARP)
        carries = self.zeros(ceil_div(values.size, run), np.int64)
        running_sum.launch(values, run, carries, False, over=WARP * carries.size, block=2 * WARP)
        sums = self.read(carries)
        self.write(carries, sums.cumsum() - sums)
        running_sum.launch(values, run, carries, True, over=WARP * carries.size, block=2 * WARP)

    def has_watchdog(self) -> bool:
        return self.gpu is not None and bool(streams.cupy().cuda.Device(self.gpu).attributes["KernelExecTimeout"])

    def finish_building(self, synapses: int) -> None:
        if self.gpu is not None and synapses >= _LARGE_SYNAPSES:
            memory.release_cached(self.gpu)

    def require(self, needed_bytes: int, what: str) -> None:
        if needed_bytes > self.device.memory_bytes > 0:
            raise MemoryError(
                f"{what} need over {needed_bytes / 2**30:,.1f} GiB, and {self.device} has "
                f"{self.device.memory_bytes / 2**30:,.1f}. Use a smaller batch or network"
            )
