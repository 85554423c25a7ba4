"""The rules that hold for every elementwise and row operation."""

import numpy as np
import pytest

from tests.tensor import cases
from tests.tensor.cases import CASES, LAYOUTS, ROW_CASES, assert_same_bits
from tests.tensor.reference import DTYPES, normal
from workbench import launch, tensor
from workbench.tensor import copy

each_case = pytest.mark.parametrize("name", CASES)


def as_out(arrays):
    return tuple(arrays) if len(arrays) > 1 else arrays[0]


@each_case
@pytest.mark.parametrize("dtype", DTYPES)
def test_matches_pytorch(name, dtype, device):
    for shape in [(1, 1), (5, 3), (7, 8), (2, 3, 65), (37, 384), (9, 577), (3, 4096), (3, 4097), (16,)]:
        arguments = cases.inputs(name, shape, dtype, device)
        results = cases.check(name, arguments)
        assert results[0].dtype.name == ("float32" if name == "cross_entropy" else dtype)
        assert all(type(each) is type(arguments[0]) for each in results)


@pytest.mark.parametrize("name", ROW_CASES)
@pytest.mark.parametrize(("width", "dtype"), [(50257, "bfloat16"), (131072, "float32"), (262145, "float16")])
def test_wide_rows(name, width, dtype, device):
    cases.check(name, cases.inputs(name, (3, width), dtype, device))


@pytest.mark.parametrize("name", ["add_rmsnorm", "rmsnorm_backward_with_residual", "softmax", "cross_entropy_backward"])
def test_rows_too_wide_for_shared_memory(name, device):
    cases.check(name, cases.inputs(name, (2, 500_003), "float32", device))


@each_case
def test_many_rows_give_the_same_bits_each_time(name, device):
    arguments = cases.inputs(name, (9001, 41), "bfloat16", device)
    assert_same_bits(cases.check(name, arguments), cases.run(name, arguments))


@each_case
def test_inputs_are_unchanged(name, device):
    arguments = cases.inputs(name, (5, 65), "bfloat16", device)
    cases.run(name, arguments)
    assert_same_bits(tuple(arguments), tuple(cases.inputs(name, (5, 65), "bfloat16", device)))


@each_case
def test_empty_arrays_give_empty_results(name, device):
    for shape in [(0, 8), (3, 0, 5)] + [(4, 0)] * ("entropy" not in name):
        cases.check(name, cases.inputs(name, shape, "bfloat16", device))


@each_case
@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout_gives_the_answer_of_a_contiguous_copy(name, layout, device):
    arguments = cases.inputs(name, (2, 3, 24), "bfloat16", device)
    wanted = cases.run(name, arguments)
    for moved in range(len(arguments)):
        given = [layout(each, device) if i == moved else each for i, each in enumerate(arguments)]
        assert_same_bits(cases.run(name, given), wanted)
    out = [layout(tensor.zeros(each.shape, each.dtype, device), device) for each in wanted]
    results = cases.run(name, arguments, out=as_out(out))
    assert all(got is given for got, given in zip(results, out, strict=True))
    assert_same_bits(results, wanted)


def test_broadcast_and_read_only_inputs(device):
    row = normal(65, "float32", device)
    module = np if device == "cpu" else pytest.importorskip("cupy")
    x = module.broadcast_to(row, (2, 3, 65))
    assert_same_bits(tensor.softmax(x), tensor.softmax(tensor.array(x, device=device)))
    with pytest.raises(ValueError, match="out must be writable"):
        tensor.silu(normal((2, 3, 65), "float32", device), out=x)


@each_case
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_an_output_may_lie_in_an_input(name, dtype, device):
    """It is the input itself where the two are alike, and otherwise the start of its memory."""
    first, *others = wanted = cases.run(name, cases.inputs(name, (5, 578), dtype, device))
    positions = [i for i, each in enumerate(cases.inputs(name, (5, 578), dtype, "cpu")) if each.nbytes >= first.nbytes]
    assert positions
    for position in positions:
        arguments = cases.inputs(name, (5, 578), dtype, device)
        reused = arguments[position].reshape(-1).view(first.dtype)[: first.size].reshape(first.shape)
        assert_same_bits(cases.run(name, arguments, out=as_out([reused, *[None] * len(others)])), wanted)


@pytest.mark.parametrize("operation", [tensor.silu, tensor.softmax])
def test_partial_overlap_gives_the_right_answer(operation, device):
    both = normal((9, 64), "float32", device)
    wanted = operation(both[:8])
    assert_same_bits(operation(both[:8], out=both[1:]), wanted)


def test_two_outputs_must_not_overlap(device):
    dy, x, u = cases.inputs("swiglu_backward", (4, 8), "float32", device)
    with pytest.raises(ValueError, match="du and dx are both written"):
        tensor.swiglu_backward(dy, x, u, out=(dy, dy))


@each_case
def test_a_graph_reads_its_inputs_at_each_replay(name, device):
    fresh = cases.inputs(name, (5, 64), "bfloat16", device)
    arguments = [tensor.zeros(each.shape, each.dtype, device) for each in fresh]
    with launch.capture(device) as graph:
        results = cases.run(name, arguments)
    for source, target in zip(fresh, arguments, strict=True):
        copy(source, target)
    graph.replay()
    assert_same_bits(results, cases.run(name, fresh))


@each_case
def test_wrong_types_and_shapes_are_refused(name, device):
    arguments = cases.inputs(name, (4, 8), "float16", device)
    for position, given in enumerate(arguments):
        wrong = [tensor.zeros(given.shape, "float32" if given.dtype.kind == "i" else "int32", device), [1.0]]
        if len(arguments) > 1 and "cross_entropy" not in name:
            wrong += [tensor.zeros(given.shape, "bfloat16", device), tensor.zeros((4, 6), given.dtype, device)]
        for value in wrong:
            with pytest.raises((TypeError, ValueError), match="must "):
                cases.run(name, [*arguments[:position], value, *arguments[position + 1 :]])


def test_errors_name_the_argument_what_came_and_what_fits():
    x = tensor.zeros((2, 8), device="cpu")
    with pytest.raises(TypeError, match="silu: x must be float32 or float16 or bfloat16, got float64"):
        tensor.silu(np.zeros(3))
    with pytest.raises(ValueError, match=r"rmsnorm: weight must have shape \(8,\), got \(2, 8\)"):
        tensor.rmsnorm(x, x)
    with pytest.raises(ValueError, match=r"out must have shape \(2, 8\), got \(8,\)"):
        tensor.softmax(x, out=x[0])
    with pytest.raises(ValueError, match="x must have 1 or more axes"):
        tensor.softmax(tensor.zeros((), device="cpu"))
    with pytest.raises(ValueError, match="stream= needs arrays on a GPU"):
        tensor.silu(x, stream=1)
    with pytest.raises(TypeError, match=r"out must be a tuple \(dx, dweight\)"):
        tensor.rmsnorm_backward(x, x, x[0], out=x)


@pytest.mark.gpu
def test_arrays_on_two_devices_are_refused():
    with pytest.raises(ValueError, match="b must be on cuda:0 like the other arrays, not on the CPU"):
        tensor.add(tensor.zeros(4, device="cuda:0"), tensor.zeros(4, device="cpu"))


@pytest.mark.gpu
def test_work_on_other_streams_stays_in_order():
    cuda = pytest.importorskip("cupy").cuda
    x = normal((256, 1024), "bfloat16", "cuda")
    wanted = tensor.softmax(tensor.gemm(tensor.silu(x), x))
    first, second = cuda.Stream(non_blocking=True), cuda.Stream(non_blocking=True)
    assert_same_bits(tensor.softmax(tensor.gemm(tensor.silu(x, stream=first), x, stream=second)), wanted)


def test_a_numpy_matrix_is_read_like_an_array():
    x = normal((3, 5), "float32", "cpu")
    for operation in (tensor.silu, tensor.argmax, tensor.gradient_norm):
        np.testing.assert_array_equal(operation(x.view(np.matrix)), operation(x))


@pytest.mark.compiler
@pytest.mark.slow
@pytest.mark.parametrize("name", ["rmsnorm_backward_with_residual", "softmax"])
@pytest.mark.parametrize("width", [9001, 30001])
def test_wide_rows_on_a_card_with_no_clusters_and_little_shared_memory(name, width):
    arguments = cases.inputs(name, (5, width), "float32", "cpu")
    with launch.dry_run(arch="sm_75", simulate=True) as launches:
        cases.check(name, arguments)
    assert launches
