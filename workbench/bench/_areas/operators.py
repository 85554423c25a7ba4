"""What a Python operator costs beside a built-in node: on a large tensor, and for each node on a tiny one."""

import os
from collections.abc import Iterator
from typing import Any

import numpy as np
from numba import cuda

from workbench import operators
from workbench._extras import require as require_module
from workbench.bench._results import Result, require, timed
from workbench.device import Device
from workbench.launch import In, Out, Timing, kernel, measure_interleaved

LARGE, TINY = 16 * 2**20 // 4, 4
CHAIN = 101


@kernel
def _negate(x: In[np.float32], y: Out[np.float32]) -> None:
    i = cuda.grid(1)
    if i < y.size:
        y[i] = -x[i]


@operators.operator("bench", "Neg", inputs=[np.float32], outputs=[np.float32], provider=["cpu", "cuda"])
def _negation(node: operators.Node) -> Any:
    def on_cpu(context: operators.Context) -> None:
        x = context.input(0)
        np.negative(x, context.output(0, x.shape))

    def on_gpu(context: operators.Context) -> None:
        x = context.input(0)
        _negate.launch_async(x, context.output(0, x.shape), over=x.size)

    return on_gpu if node.device.is_gpu else on_cpu


def _runtime() -> tuple[Any, str]:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # the official builds otherwise report to Microsoft
    runtime = require_module("onnxruntime", "operators")
    return runtime, f"onnxruntime {runtime.__version__}"


def _on_cpu(device: Device) -> Iterator[Result]:
    runtime, note = _runtime()
    large, tiny = (_times(runtime, "CPUExecutionProvider", *sizes) for sizes in ((1, LARGE), (CHAIN, TINY)))
    yield timed("16 MiB through a Python operator", "ms", large, bar=1 / 1.2, note=f"{note}, one CPU thread")
    yield timed("fixed cost a node", "µs", tiny, CHAIN, note=f"{note}, CPU")


def _on_cuda(device: Device) -> Iterator[Result]:
    runtime, note = _runtime()
    if device.is_gpu and "CUDAExecutionProvider" in runtime.get_available_providers():
        runtime.preload_dlls()
        tiny = _times(runtime, ("CUDAExecutionProvider", {"device_id": device.index}), CHAIN, TINY)
        yield timed("fixed cost a node, with a launch", "µs", tiny, CHAIN, note=f"{note}, CUDA provider")


def _times(runtime: Any, provider: Any, nodes: int, size: int) -> dict[str, Timing]:
    """Whole runs of an odd number of negations in a row: ours, and the built-in ones."""
    options = runtime.SessionOptions()
    options.intra_op_num_threads = 1
    options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_DISABLE_ALL
    operators.register(options, _negation)
    feeds, calls = {"v0": np.random.default_rng(0).random(size, np.float32)}, {}
    for who, name in (("ours", "bench.Neg"), ("built-in Neg", "Neg")):
        session = runtime.InferenceSession(_chain(name, nodes), options, providers=[provider])
        require(np.array_equal(session.run(None, feeds)[0], -feeds["v0"]), f"{name} did not negate its input")
        calls[who] = lambda session=session: session.run(None, feeds)
    return measure_interleaved(calls, repeats=101, device="cpu")


def _chain(name: str, nodes: int) -> bytes:
    body = " ".join(f"v{i + 1} = {name}(v{i})" for i in range(nodes))
    text = (
        f'<ir_version: 9, opset_import: ["": 17, "bench": 1]> chain (float[N] v0) => (float[N] v{nodes}) {{ {body} }}'
    )
    return bytes(require_module("onnx", "operators").parser.parse_model(text).SerializeToString())


CASES = {"cpu": _on_cpu, "cuda": _on_cuda}
