"""Models from ONNX's text format, and running a test in a child process."""

import faulthandler
import functools
import importlib
import multiprocessing
import os
import traceback

import numpy as np
import pytest

from workbench import operators

# The official builds otherwise report every session and failure to Microsoft.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
onnx = pytest.importorskip("onnx")
ort = pytest.importorskip("onnxruntime")

errors = ort.capi.onnxruntime_pybind11_state
RELEASE = tuple(map(int, ort.__version__.split(".")[:2]))
F32 = np.float32
X = np.arange(6, dtype=F32)
ONE_NODE = "(float[N] x) => (float[N] y) { [mine] y = test.Op(x) }"
BETWEEN_BUILT_INS = "(float[N] x) => (float[N] y) { a = Neg(x) [mine] b = test.Op(a) y = Neg(b) }"
_CHILD_LIMIT_S = 240


def model(graph, version=1):
    header = f'<ir_version: 9, opset_import: ["": 17, "test": {version}, "workbench": 1]> graph '
    return onnx.parser.parse_model(header + graph)


def options_with(*declared, **settings):
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    for name, value in settings.items():
        setattr(options, name, value)
    if declared:
        operators.register(options, *declared)
    return options


def load(graph, options, device="cpu", **provider_options):
    data = (model(graph) if isinstance(graph, str) else graph).SerializeToString()
    if device == "cpu":
        return ort.InferenceSession(data, options, providers=["CPUExecutionProvider"])
    _load_cuda_libraries()
    loaded = ort.InferenceSession(data, options, providers=[("CUDAExecutionProvider", provider_options)])
    assert loaded.get_providers()[0] == "CUDAExecutionProvider"
    loaded.disable_fallback()
    return loaded


@functools.cache
def _load_cuda_libraries():
    ort.preload_dlls()


def session(declared, graph=ONE_NODE, device="cpu", **settings):
    return load(graph, options_with(*filter(None, [declared]), **settings), device)


def declare(create, inputs=(F32,), outputs=(F32,), **keywords):
    return operators.operator("test", "Op", inputs=inputs, outputs=outputs, **keywords)(create)


def computing(compute, *signature, **keywords):
    return declare(lambda node: compute, *signature, **keywords)


def double(context):
    x = context.input(0)
    np.multiply(x, 2, out=context.output(0, x.shape))


def run(loaded, x=X, **others):
    return loaded.run(None, {"x": x, **others})[0]


def assert_doubles(loaded):
    np.testing.assert_array_equal(run(loaded), 2 * X)


def in_child(test):
    """For tests that would end the process if they failed. Their arguments must pickle."""

    @functools.wraps(test)
    def parent(**arguments):
        # The server has only imported things, so its forks start quickly and clean.
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload([__name__, "llvmlite.binding", "workbench.tensor"])
        reader, writer = context.Pipe(duplex=False)
        child = context.Process(target=_child, args=(test.__module__, test.__name__, arguments, writer))
        child.start()
        writer.close()
        try:
            failure = reader.recv()
        except EOFError:
            failure = "the child process died"
        child.join()
        if failure or child.exitcode:
            pytest.fail(f"exit code {child.exitcode}: {failure}", pytrace=False)

    return parent


def _child(module, name, arguments, writer):
    faulthandler.enable()
    faulthandler.dump_traceback_later(_CHILD_LIMIT_S, exit=True)
    try:
        getattr(importlib.import_module(module), name).__wrapped__(**arguments)
    except BaseException:
        writer.send(traceback.format_exc())
    else:
        writer.send(None)
