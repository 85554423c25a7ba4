"""The cost of launching a kernel that does almost nothing, beside Numba's launcher and CuPy's RawKernel."""

import os
import subprocess
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numba import cuda

from workbench import launch
from workbench._runtime import streams
from workbench.bench._results import NO_SLOWER, Result, require
from workbench.device import Device
from workbench.launch import In, InOut, Timing

ELEMENTS, THREADS = 1024, 256
LAUNCHES, NUMBA_LAUNCHES, GRAPH_NODES, REPEATS = 5000, 300, 1000, 9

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


def run(device: Device) -> Iterator[Result]:
    if not device.is_gpu:
        yield _simulator_rate()
        return
    with streams.using(device.index), warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*Grid size")  # Numba's advice on so small a launch
        timings = _time_launchers(device)

    def row(name: str, peer: str, bar: float) -> Result:
        ours = timings[name]
        baseline = timings[peer].median_s * 1e6
        return Result(name, ours.median_s * 1e6, "µs", "lower", ours.spread_s * 1e6, peer, baseline, bar)

    yield row("checked asynchronous launch", "Numba", 5.0)
    yield row("checked asynchronous launch", "CuPy RawKernel", 1 / 2.5)
    yield row("bound launch", "CuPy RawKernel", NO_SLOWER)
    node = timings["graph"]
    median_us, spread_us = (each / GRAPH_NODES * 1e6 for each in (node.median_s, node.spread_s))
    yield Result("kernel in a replayed graph", median_us, "µs", "lower", spread_us, "target", 1.5, 1.0)
    yield _first_launch(device)


def _time_launchers(device: Device) -> dict[str, Timing]:
    cupy = streams.cupy()
    x, y = cupy.arange(ELEMENTS, dtype=np.float32), cupy.zeros(ELEMENTS, np.float32)
    a, count, blocks = np.float32(2), np.int32(ELEMENTS), ELEMENTS // THREADS
    raw, numba = cupy.RawKernel(_RAW_AXPY, "axpy"), cuda.jit(_axpy)[blocks, THREADS]
    bound = axpy.bind(2.0, x, y, over=ELEMENTS)
    with launch.capture(device) as graph:
        for _ in range(GRAPH_NODES):
            bound()
    launchers: dict[str, tuple[Callable[[], Any], int]] = {
        "checked asynchronous launch": (lambda: axpy.launch_async(2.0, x, y, over=ELEMENTS), LAUNCHES),
        "bound launch": (lambda: bound(), LAUNCHES),  # the same lambda's cost as the others
        "CuPy RawKernel": (lambda: raw((blocks,), (THREADS,), (a, x, y, count)), LAUNCHES),
        "Numba": (lambda: numba(a, x, y), NUMBA_LAUNCHES),
        "graph": (graph.replay, LAUNCHES // GRAPH_NODES),
    }
    wait = cupy.cuda.runtime.deviceSynchronize
    for name, (call, _) in launchers.items():
        y.fill(0)
        call()
        wait()
        require(np.array_equal(y.get(), 2 * x.get() * (GRAPH_NODES if name == "graph" else 1)), f"{name}: y != 2x")
    samples: dict[str, list[float]] = {name: [] for name in launchers}
    for _ in range(REPEATS):
        for name, (call, calls) in launchers.items():
            started = time.perf_counter()
            for _ in range(calls):
                call()
            wait()
            samples[name].append((time.perf_counter() - started) / calls)
    return {name: Timing(tuple(each), device) for name, each in samples.items()}


def _first_launch(device: Device) -> Result:
    started = time.perf_counter()
    environment = {**os.environ, "WORKBENCH_DEVICE": device.name}
    child = subprocess.run(
        [sys.executable, "-m", __name__], capture_output=True, text=True, env=environment, check=True
    )
    process_s = time.perf_counter() - started
    launch_s, compiles = child.stdout.split()
    note = f"{compiles} compiled; the whole process, with imports, took {process_s:.1f} s"
    return Result("first launch in a new process", float(launch_s) * 1e3, "ms", note=note)


def _report_first_launch() -> None:
    cupy = streams.cupy()
    with cupy.cuda.Device(int(os.environ["WORKBENCH_DEVICE"].partition(":")[2])):
        x, y = (cupy.asarray(np.ones(ELEMENTS, np.float32)) for _ in range(2))
    started = time.perf_counter()
    axpy.launch(2.0, x, y, over=ELEMENTS)
    print(time.perf_counter() - started, axpy.cache_info().compiles)


def _simulator_rate() -> Result:
    x, y = np.arange(ELEMENTS, dtype=np.float32), np.zeros(ELEMENTS, np.float32)
    again = axpy.bind(2.0, x, y, over=ELEMENTS, device="cpu")
    again()
    require(np.array_equal(y, 2 * x), "simulator: y != 2x")
    seconds = launch.measure(again, repeats=3, warmup=0, device="cpu").median_s
    return Result("simulated launch", ELEMENTS / seconds, "threads/s", "higher")


if __name__ == "__main__":
    _report_first_launch()


CASES = {"all": run}
