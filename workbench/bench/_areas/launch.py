"""The cost of launching a kernel that does almost nothing, and the speed of the simulator."""

import itertools
import os
import subprocess
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numba import cuda

from workbench import launch
from workbench._runtime import memory, streams
from workbench.bench._areas.boundscheck import boundscheck
from workbench.bench._peers import pytorch
from workbench.bench._results import NO_SLOWER, Result, h200_target, require
from workbench.device import Device
from workbench.launch import In, InOut, Out

ELEMENTS, THREADS, GRAPH_NODES, REPEATS = 1024, 256, 1000, 9
DISTINCT_ARRAYS = 4096  # far more than a launcher would remember
SIMULATED_THREADS = 1 << 22

# The peer's source. No kernel of the product is CUDA C.
_RAW_AXPY = """extern "C" __global__ void axpy(float a, const float* x, float* y, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) y[i] += a * x[i];
}"""


def _axpy(a: np.float32, x: In[np.float32], y: InOut[np.float32]) -> None:
    i = cuda.grid(1)
    if i < y.size:
        y[i] += a * x[i]


axpy = launch.kernel(_axpy)


@launch.kernel
def block_sums(x: In[np.float32], sums: Out[np.float32]) -> None:
    """The textbook's reduction in shared memory, with nine barriers."""
    tile, thread = cuda.shared.array(THREADS, np.float32), cuda.threadIdx.x
    tile[thread] = x[cuda.grid(1)]
    cuda.syncthreads()
    half = THREADS // 2
    while half:
        if thread < half:
            tile[thread] += tile[thread + half]
        cuda.syncthreads()
        half //= 2
    if thread == 0:
        sums[cuda.blockIdx.x] = tile[0]


class _Contender(NamedTuple):
    """A way to launch axpy, and the arrays that it is given in turn."""

    launch: Callable[[Any, Any], Any]
    arrays: list[tuple[Any, Any]]


def checked(device: Device) -> Iterator[Result]:
    """The host's time for each launch of a long run, until the GPU has finished."""
    if not device.is_gpu:
        return
    with streams.using(device.index), warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*Grid size")  # Numba's advice on so small a launch
        calls = {name: _checked_call(name, each) for name, each in _contenders(device).items()}
        timings = launch.measure_interleaved(calls, repeats=REPEATS, device=device, clock="host")

    def row(name: str, peer: str, bar: float, note: str = "") -> Result:
        ours, baseline = timings[name], timings[peer].median_s * 1e6
        return Result(name, ours.median_s * 1e6, "µs", "lower", ours.spread_s * 1e6, peer, baseline, bar, note)

    yield row("checked launch, the same arrays", "CuPy RawKernel", 1 / 2.5, "RawKernel checks nothing")
    yield row("checked launch, the same arrays", "Numba", NO_SLOWER, "Numba has its own device arrays")
    yield row("checked launch, new arrays", "CuPy RawKernel, new arrays", 1 / 2.5, "of a shape seen before")
    if "checked launch, new PyTorch tensors" in timings:
        yield row("checked launch, new PyTorch tensors", "CuPy RawKernel, new arrays", 1 / 4)
    yield row("bound launch", "CuPy RawKernel", NO_SLOWER)


def _contenders(device: Device) -> dict[str, _Contender]:
    cupy, blocks = streams.cupy(), ELEMENTS // THREADS
    factor, count = np.float32(2), np.int32(ELEMENTS)
    raw, numba = cupy.RawKernel(_RAW_AXPY, "axpy"), cuda.jit(_axpy)[blocks, THREADS]

    def pairs(number: int) -> list[tuple[Any, Any]]:
        return list(zip(*(memory.to_device(np.tile(each, (number, 1)), device.index) for each in _data()), strict=True))

    def ours(x: Any, y: Any) -> Any:
        return axpy.launch_async(2.0, x, y, over=ELEMENTS)

    def cupys(x: Any, y: Any) -> Any:
        return raw((blocks,), (THREADS,), (factor, x, y, count))

    bound_arrays = pairs(1)
    bound = axpy.bind(2.0, *bound_arrays[0], over=ELEMENTS)
    contenders = {
        "checked launch, the same arrays": _Contender(ours, pairs(1)),
        "checked launch, new arrays": _Contender(ours, pairs(DISTINCT_ARRAYS)),
        "bound launch": _Contender(lambda x, y: bound(), bound_arrays),
        "CuPy RawKernel": _Contender(cupys, pairs(1)),
        "CuPy RawKernel, new arrays": _Contender(cupys, pairs(DISTINCT_ARRAYS)),
        "Numba": _Contender(lambda x, y: numba(factor, x, y), [tuple(map(cuda.to_device, _data()))]),
    }
    if (torch := pytorch.torch(device)) is not None:
        rows = (torch.from_numpy(each).to(device.name).repeat(DISTINCT_ARRAYS, 1) for each in _data())
        contenders["checked launch, new PyTorch tensors"] = _Contender(ours, list(zip(*rows, strict=True)))
    return contenders


def _data(size: int = ELEMENTS) -> tuple[np.ndarray, np.ndarray]:
    return np.arange(size, dtype=np.float32), np.zeros(size, np.float32)


def _checked_call(name: str, contender: _Contender) -> Callable[[], Any]:
    cupy, (x, y) = streams.cupy(), contender.arrays[-1]
    contender.launch(x, y)
    cupy.cuda.runtime.deviceSynchronize()
    require(np.array_equal(cupy.asarray(y).get(), 2 * _data()[0]), f"{name}: y != 2x")
    return itertools.starmap(contender.launch, itertools.cycle(contender.arrays)).__next__


def graph(device: Device) -> Iterator[Result]:
    if not device.is_gpu:
        return
    x, y = (memory.to_device(each, device.index) for each in _data())
    with launch.capture(device) as recorded:
        for _ in range(GRAPH_NODES):
            axpy.launch_async(2.0, x, y, over=ELEMENTS)
    recorded.replay()
    require(np.array_equal(memory.to_host(y), 2 * GRAPH_NODES * _data()[0]), "the graph's sum is wrong")
    node = launch.measure(recorded.replay, repeats=REPEATS, device=device, clock="host").per(GRAPH_NODES)
    target = h200_target(device, 1.5)
    yield Result("kernel in a replayed graph", node.median_s * 1e6, "µs", "lower", node.spread_s * 1e6, **target)


def first(device: Device) -> Iterator[Result]:
    if not device.is_gpu:
        return
    axpy.report(2.0, *(memory.to_device(each, device.index) for each in _data()))  # so that the disk cache has it
    started = time.perf_counter()
    environment = {**os.environ, "WORKBENCH_DEVICE": device.name}
    child = subprocess.run(
        [sys.executable, "-m", __name__], capture_output=True, text=True, env=environment, check=True
    )
    process_s = time.perf_counter() - started
    launch_s, compiles = child.stdout.split()
    note = f"{compiles} compiled; the whole process, with imports, took {process_s:.1f} s"
    yield Result("first launch in a new process", float(launch_s) * 1e3, "ms", note=note)


def _report_first_launch() -> None:
    index = int(os.environ["WORKBENCH_DEVICE"].partition(":")[2])
    x, y = (memory.to_device(each, index) for each in _data())
    started = time.perf_counter()
    axpy.launch(2.0, x, y, over=ELEMENTS)
    print(time.perf_counter() - started, axpy.cache_info().compiles)


def simulator(device: Device) -> Iterator[Result]:
    """A first launch is watched for races, so it only checks the result."""
    if device.is_gpu:
        return
    x, y = _data(SIMULATED_THREADS)
    again = axpy.bind(2.0, x, y, over=x.size, device=device)
    again()
    require(np.array_equal(y, 2 * x), "simulator: y != 2x")
    yield _simulated_rate("simulated axpy", again, x.size, 50e6)

    x = x[: SIMULATED_THREADS // 16] % 7
    sums = np.zeros(x.size // THREADS, np.float32)
    again = block_sums.bind(x, sums, over=x.size, block=THREADS, device=device)
    again()
    require(np.array_equal(sums, x.reshape(-1, THREADS).sum(axis=1)), "simulator: wrong sums")
    yield _simulated_rate("simulated reduction in shared memory", again, x.size, 1e6)
    again = block_sums.bind(x, sums, over=x.size, block=THREADS, device=device, debug=True)
    yield _simulated_rate("simulated reduction, watched for races", again, x.size, 0.5e6)


def _simulated_rate(name: str, again: Callable[[], Any], threads: int, target: float) -> Result:
    seconds = launch.measure(again, repeats=5, warmup=0, device="cpu").median_s
    return Result(name, threads / seconds, "threads/s", "higher", None, "target", target, 1.0)


CASES = {"checked": checked, "graph": graph, "first": first, "boundscheck": boundscheck, "simulator": simulator}

if __name__ == "__main__":
    _report_first_launch()
