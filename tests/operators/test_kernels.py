"""Kernels inside compute: on the CUDA provider's stream, and on the CPU provider by way of copies."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numba import cuda

from tests.operators.support import (
    BETWEEN_BUILT_INS,
    F32,
    X,
    assert_doubles,
    computing,
    declare,
    errors,
    in_child,
    load,
    options_with,
    ort,
    run,
    session,
)
from workbench import tensor
from workbench.launch import In, Out, kernel
from workbench.operators import on_host


@kernel
def scale(factor: np.float32, x: In[np.float32], y: Out[np.float32]):
    i = cuda.grid(1)
    if i < y.size:
        y[i] = factor * x[i]


def double_through_scratch(context):
    x = context.input(0)
    middle = context.scratch(x.shape, F32)
    scale.launch_async(4.0, x, middle, over=x.size)
    scale.launch_async(0.5, middle, context.output(0, x.shape), over=x.size)


@pytest.mark.parametrize("copy", [False, True])
@in_child
def test_a_kernel_on_the_cpu_provider(copy):
    loaded = session(computing(double_through_scratch, copy=copy), BETWEEN_BUILT_INS)
    assert_doubles(loaded)
    assert_doubles(loaded)


@pytest.mark.gpu
@in_child
def test_a_gpu_kernel_on_the_cpu_provider_copies_in_and_out():
    def compute(context):
        x = context.input(0)
        scale.launch_async(2.0, x, context.output(0, x.shape), over=x.size, device="cuda")

    loaded, x = session(computing(compute), BETWEEN_BUILT_INS), np.arange(1 << 20, dtype=F32)
    for step in range(5):
        np.testing.assert_array_equal(run(loaded, x + step), 2 * (x + step))


@pytest.mark.gpu
@in_child
def test_tensors_are_cupy_arrays_on_the_runtimes_stream():
    import cupy

    stream = cupy.cuda.Stream(non_blocking=True)

    def create(node):
        assert node.device.name == "cuda:0"

        def compute(context):
            x, factor = context.input(0), context.input(1)
            assert isinstance(x, cupy.ndarray) and isinstance(factor, np.ndarray)
            assert cupy.cuda.get_current_stream().ptr == context.stream.ptr == context.resource("stream") == stream.ptr
            assert context.resource("cublas")
            with pytest.raises(ValueError, match="no resource"):
                context.resource(99_999)
            tensor.scale(x, float(factor), out=context.output(0, x.shape))

        return compute

    graph = "(float[N] x, float f) => (float[N] y) { a = Neg(x) b = test.Op(a, f) y = Neg(b) }"
    options = options_with(declare(create, [F32, on_host(F32)], provider="cuda"))
    loaded = load(graph, options, "cuda", user_compute_stream=str(stream.ptr))
    np.testing.assert_array_equal(run(loaded, f=np.array(3, F32)), 3 * X)
    assert cupy.cuda.get_current_stream().ptr == 0


@pytest.mark.gpu
@in_child
def test_queued_work_and_its_scratch_stay_in_order():
    nodes = " ".join(f"a{i} = test.Op(v{i}) v{i + 1} = Neg(a{i})" for i in range(8))
    graph = f"(float[N] x) => (float[N] v8) {{ v0 = Neg(x) {nodes} }}"
    loaded, x = (
        session(computing(double_through_scratch, provider="cuda"), graph, "cuda"),
        np.arange(1 << 22, dtype=F32),
    )

    def check(step):
        np.testing.assert_array_equal(run(loaded, x + step), -256 * (x + step))

    check(0)
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(check, range(24)))


@pytest.mark.gpu
@in_child
def test_launches_go_on_after_a_session_and_its_stream_have_gone():
    for _ in range(4):
        loaded = session(computing(double_through_scratch, provider="cuda"), BETWEEN_BUILT_INS, "cuda")
        assert_doubles(loaded)
        assert_doubles(loaded)
        del loaded
        assert tensor.to_numpy(tensor.scale(tensor.array(X, device="cuda"), 2.0)).tolist() == (2 * X).tolist()


@pytest.mark.gpu
@in_child
def test_a_view_kept_in_a_later_run_is_noticed_before_it_can_be_used():
    kept, runs = [], []

    def compute(context):
        if len(runs) == 2:
            kept.append(context.input(0))
        runs.append(None)
        double_through_scratch(context)

    loaded = session(computing(compute, provider="cuda"), BETWEEN_BUILT_INS, "cuda")
    for _ in range(3):
        assert_doubles(loaded)
    with pytest.raises(errors.Fail, match=r"kept input 0.*from an earlier run"):
        run(loaded)
    kept.clear()
    assert_doubles(loaded)


@pytest.mark.gpu
@in_child
def test_the_runtimes_cuda_graph_replays_our_kernels():
    options = options_with(computing(double_through_scratch, provider="cuda"))
    loaded = load(BETWEEN_BUILT_INS.replace("[N]", "[6]"), options, "cuda", enable_cuda_graph="1")
    x, y = (ort.OrtValue.ortvalue_from_numpy(X, "cuda", 0) for _ in range(2))
    binding = loaded.io_binding()
    binding.bind_ortvalue_input("x", x)
    binding.bind_ortvalue_output("y", y)
    for step in range(5):
        x.update_inplace(X + step)
        loaded.run_with_iobinding(binding)
        np.testing.assert_array_equal(y.numpy(), 2 * (X + step))


@pytest.mark.gpu
@in_child
def test_scratch_goes_back_to_the_runtime():
    addresses = set()

    def compute(context):
        addresses.add(context.scratch(1 << 18, F32).data.ptr)
        double_through_scratch(context)

    loaded = session(computing(compute, provider="cuda"), device="cuda")
    for _ in range(300):
        assert_doubles(loaded)
    assert len(addresses) < 30
