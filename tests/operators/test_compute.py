import threading
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest

from tests.operators.support import (
    BETWEEN_BUILT_INS,
    F32,
    X,
    assert_doubles,
    computing,
    double,
    in_child,
    onnx,
    ort,
    run,
    session,
)
from workbench.operators import optional, variadic

ANY_SHAPE = "(float[] x) => (float[] y) { y = test.Op(x) }"


def identity(context):
    x = context.input(0)
    context.output(0, x.shape)[...] = x


@in_child
def test_a_node_between_built_in_ones(device):
    assert_doubles(session(computing(double, provider=device), BETWEEN_BUILT_INS, device))


@in_child
def test_tensors_are_not_copied_and_inputs_are_read_only():
    seen = []

    def compute(context):
        x = context.input(0)
        seen.extend([x.ctypes.data, context.output(0, x.shape).ctypes.data, context.stream])
        for write in (lambda: x.fill(0), lambda: x.setflags(write=True)):
            with pytest.raises(ValueError, match=r"read-only|WRITEABLE"):
                write()
        double(context)

    loaded, y = session(computing(compute)), np.empty_like(X)
    binding = loaded.io_binding()
    binding.bind_cpu_input("x", X)
    binding.bind_output("y", "cpu", 0, F32, y.shape, y.ctypes.data)
    loaded.run_with_iobinding(binding)
    assert seen == [X.ctypes.data, y.ctypes.data, None]
    np.testing.assert_array_equal(y, 2 * X)


@in_child
def test_every_element_type(device):
    declared = computing(identity, ["any"], ["any"], provider=device)
    for name in "bool uint8 int8 uint16 int16 uint32 int32 uint64 int64 float16 float double".split():  # noqa: SIM905
        x = X.astype(onnx.helper.tensor_dtype_to_np_dtype(getattr(onnx.TensorProto, name.upper())))
        np.testing.assert_array_equal(
            run(session(declared, ANY_SHAPE.replace("float", name), device), x), x, strict=True
        )


@in_child
def test_bfloat16():
    graph = "(float[N] x) => (float[N] y) { a = Cast<to=16>(x) b = test.Op(a) y = Cast<to=1>(b) }"
    assert_doubles(session(computing(double, [ml_dtypes.bfloat16], [ml_dtypes.bfloat16]), graph))


@in_child
def test_scalar_empty_and_many_axes(device):
    loaded = session(computing(identity, provider=device), ANY_SHAPE, device)
    for shape in [(), (0,), (3, 0, 2), (1,), (2, 1, 3, 1, 2, 2, 1, 2)]:
        x = np.random.default_rng(0).random(shape, F32)
        np.testing.assert_array_equal(run(loaded, np.asarray(x)), x, strict=True)


@in_child
def test_an_output_shaped_by_the_data():
    def positives(context):
        x = context.input(0)
        context.output(0, np.count_nonzero(x > 0))[...] = x[x > 0]

    loaded = session(computing(positives), ANY_SHAPE)
    assert run(loaded, X - 3).tolist() == [1, 2]
    assert run(loaded, -X).shape == (0,)


@pytest.mark.parametrize(
    ("node", "counts", "present"),
    [
        ("y = test.Op(x)", (1, 1), [False, False, False, False]),
        ('y, "", b = test.Op(x, "", x)', (3, 3), [False, True, False, True]),
        ("y, a = test.Op(x, x)", (2, 2), [True, False, True, False]),
    ],
)
@in_child
def test_omitted_arguments_are_none(node, counts, present):
    def compute(context):
        others = [context.input(1), context.input(2), context.output(1, 1), context.output(2, 1)]
        assert [each is not None for each in others] == present
        assert (context.input_count, context.output_count) == counts
        double(context)

    signature = [F32, optional(F32), optional(F32)]
    assert_doubles(session(computing(compute, signature, signature), f"(float[N] x) => (float[N] y) {{ {node} }}"))


@in_child
def test_variadic_arguments(device):
    def running_sums(context):
        total = 0
        for index in range(context.input_count):
            total = total + context.input(index)
            context.output(index, total.shape)[...] = total

    graph = "(float[N] x) => (float[N] a, float[N] b, float[N] c) { a, b, c = test.Op(x, x, x) }"
    loaded = session(computing(running_sums, [variadic(F32)], [variadic(F32)], provider=device), graph, device)
    np.testing.assert_array_equal(loaded.run(None, {"x": X}), [X, 2 * X, 3 * X])


@in_child
def test_variadic_inputs_of_different_types():
    def add(context):
        context.output(0, X.shape)[...] = context.input(0) + context.input(1)

    graph = "(float[N] x, int64[N] n) => (float[N] y) { y = test.Op(x, n) }"
    loaded = session(computing(add, [variadic("any", same_type=False)]), graph)
    np.testing.assert_array_equal(run(loaded, n=np.arange(6)), 2 * X)


@in_child
def test_scratch_arrays(device):
    def compute(context):
        x = context.input(0)
        first, second = context.scratch(x.shape, F32), context.scratch(x.shape, np.float64)
        first[...], second[...] = x, x
        assert context.scratch((0, 3), np.int8).shape == (0, 3)
        context.output(0, x.shape)[...] = first + second

    loaded = session(computing(compute, provider=device), device=device)
    for _ in range(3):
        assert_doubles(loaded)


@in_child
def test_several_threads_inside_one_node():
    together = threading.Barrier(3)
    loaded = session(computing(lambda context: (together.wait(30), double(context))))
    with ThreadPoolExecutor(3) as pool:
        found = list(pool.map(lambda factor: run(loaded, factor * X), range(30)))
    np.testing.assert_array_equal(found, [2 * factor * X for factor in range(30)])


@in_child
def test_parallel_execution_and_run_async():
    graph = "(float[N] x) => (float[N] y) { a = test.Op(x) n = Neg(x) b = test.Op(n) c = test.Op(a) y = Add(b, c) }"
    settings = {"execution_mode": ort.ExecutionMode.ORT_PARALLEL, "inter_op_num_threads": 2, "intra_op_num_threads": 2}
    loaded, results, done = session(computing(double), graph, **settings), [], threading.Event()
    assert_doubles(loaded)
    loaded.run_async(["y"], {"x": X}, lambda outputs, _, error: (results.append((outputs, error)), done.set()), None)
    assert done.wait(30)
    np.testing.assert_equal(results, [([2 * X], "")])


@in_child
def test_a_run_inside_an_operator():
    inner = session(computing(double))

    def compute(context):
        context.output(0, X.shape)[...] = run(inner, context.input(0))

    assert_doubles(session(computing(compute)))


@in_child
def test_a_node_in_a_subgraph():
    graph = """(float[N] x, bool c) => (float[N] y) { y = If<
        then_branch = a () => (float[N] p) { p = test.Op(x) },
        else_branch = b () => (float[N] q) { q = Neg(x) }>(c) }"""
    np.testing.assert_array_equal(run(session(computing(double), graph), c=np.array(True)), 2 * X)


@pytest.mark.parametrize("node", ["c = test.Op(k)", "c = test.Op()"])
@in_child
def test_a_node_that_the_runtime_may_fold_into_a_constant(node):
    def compute(context):
        context.logger.verbose("folding")
        spare, y = context.scratch(6, F32), context.output(0, 6)
        spare[...] = X
        context.par_for(6, lambda index: y.put(index, spare[index]))

    graph = f"(float[6] x) => (float[6] y) <float[1] k = {{1.0}}> {{ {node} y = Add(x, c) }}"
    assert_doubles(session(computing(compute, [optional(F32)]), graph))


@in_child
def test_variadic_outputs_take_the_type_of_the_input():
    def split(context):
        for index in range(context.output_count):
            context.output(index, ())[...] = context.input(0)[index]

    graph = "(double[N] x) => (double y) { a, b, c = test.Op(x) y = Add(b, c) }"
    assert run(session(computing(split, ["any"], [variadic("any")]), graph), X.astype(float)) == 3


@in_child
def test_a_bound_output_of_another_shape_is_an_error():
    loaded, y = session(computing(double)), np.empty(3, F32)
    binding = loaded.io_binding()
    binding.bind_cpu_input("x", X)
    binding.bind_output("y", "cpu", 0, F32, y.shape, y.ctypes.data)
    with pytest.raises(RuntimeError, match=r"(?i)shape"):
        loaded.run_with_iobinding(binding)
