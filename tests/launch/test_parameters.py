import pickle
from typing import Annotated, NamedTuple, TypeVar

import ml_dtypes
import numpy as np
import pytest
from numba import cuda

from tests.launch.samples import axpy, copy, host
from workbench.launch import Atomic, CompileError, In, InOut, Out, Rank, Shared, Strided, kernel

T = TypeVar("T", np.float32, np.int32, np.float16, ml_dtypes.bfloat16)
X = np.arange(8, dtype=np.float32)


@pytest.mark.parametrize("size", [0, 1, 255, 257])
def test_over_covers_every_element(xp, device, size):
    x, y = xp.arange(size, dtype=np.float32), xp.ones(size, np.float32)
    for _ in range(2):
        axpy.launch(2, x, y, over=size, device=device)
    assert host(y).tolist() == [1 + 4 * i for i in range(size)]


def test_host_arrays_are_uploaded_and_copied_back(device):
    y = np.ones(8, np.float32)
    axpy.launch(2.0, X, y, grid=2, block=4, device=device)
    axpy[2, 4](1.0, X, y)
    assert y.tolist() == (1 + 3 * X).tolist()


def test_a_bound_launch_sees_new_contents(xp, device):
    x, y = xp.ones(8, np.float32), xp.zeros(8, np.float32)
    again = axpy.bind(2.0, x, y, over=8, device=device)
    again()
    x += 1
    again().wait()
    assert host(y).tolist() == [6] * 8


def test_each_launch_has_its_own_scalars(xp, device):
    x, y = xp.ones(8, np.float32), xp.zeros(8, np.float32)
    again = axpy.bind(1000, x, y, over=8, device=device)
    for a in (1, 10, 100):
        axpy.launch_async(a, x, y, over=8, device=device)
    again().wait()
    assert host(y).tolist() == [1111] * 8
    with pytest.raises(TypeError, match="'a'"):
        axpy.launch("1", x, y, over=8, device=device)
    with pytest.raises(TypeError, match="over"):
        axpy.launch(1, x, y, over=8.0, device=device)


class Affine(NamedTuple):
    scale: np.float32
    shift: np.int8


RECORD = np.dtype([("low", np.int16), ("high", np.uint64)])


@kernel
def every_value(
    small: np.int8,
    big: np.uint64,
    flag: bool,
    real: float,
    z: np.complex64,
    pair: tuple[np.int16, In[np.float32]],
    affine: Affine,
    record: RECORD,
    out: Out[np.float64],
    exact: Out[np.uint64],
):
    out[0], out[1], out[2], out[3], out[4] = small, flag, real, z.real, z.imag
    out[5], out[6], out[7] = pair[1][pair[0]], affine.scale + affine.shift, record.low
    exact[0], exact[1] = big, record.high


def call_every_value(device, **changes):
    values = {"small": -128, "big": 2**64 - 1, "flag": True, "real": 0.1, "z": 1 - 2j, "pair": (3, X)}
    values |= {"affine": Affine(0.5, -3), "record": np.array([(-7, 2**63 + 1)], RECORD)[0]} | changes
    out, exact = np.zeros(8), np.zeros(2, np.uint64)
    every_value.launch(*values.values(), out, exact, grid=1, block=1, device=device)
    return out.tolist(), exact.tolist()


def test_scalars_tuples_and_records_arrive_exactly(device):
    assert call_every_value(device) == ([-128, 1, 0.1, 1, -2, 3, -2.5, -7], [2**64 - 1, 2**63 + 1])


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"small": 128}, ValueError, "every_value: parameter 'small' expects an integer from -128 to 127.*got 128"),
        ({"big": -1}, ValueError, "'big'"),
        ({"big": 2**64}, ValueError, "'big'"),
        ({"small": 1.0}, TypeError, "'small' expects a scalar of type int8, got float 1.0"),
        ({"flag": 2}, TypeError, "'flag'"),
        ({"real": X}, TypeError, "'real'.*got an array"),
        ({"real": 10**400}, ValueError, "'real'"),
        ({"affine": (1e39, 0)}, ValueError, "'affine.scale'"),
        ({"pair": (1,)}, TypeError, "'pair' expects a tuple of 2"),
        ({"pair": (2**15, X)}, ValueError, r"'pair\[0\]'"),
        ({"record": Affine(1, 1)}, TypeError, "fields"),
    ],
)
def test_wrong_values_are_refused(device, change, error, message):
    with pytest.raises(error, match=message):
        call_every_value(device, **change)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((1, X), TypeError, r"axpy takes 3 arguments \(a, x, y\), got 2"),
        ((1, X.astype(np.float64), X.copy()), TypeError, "axpy: parameter 'x' expects .*float32, got .*float64"),
        ((1, X.astype(">f4"), X.copy()), TypeError, "'x'"),
        ((1, [1.0], X.copy()), TypeError, "'x' expects .* array, got list"),
        ((1, None, X.copy()), TypeError, "'x'"),
        ((1, X[::2], X.copy()), ValueError, "'x' expects a C-contiguous array.*Strided"),
        ((1, X.reshape(2, 4).T, X.copy()), ValueError, "C-contiguous"),
        ((1, X, np.frombuffer(bytes(32), np.float32)), ValueError, "'y' expects a writable array"),
    ],
)
def test_wrong_arrays_are_refused(device, arguments, error, message):
    with pytest.raises(error, match=message):
        axpy.launch(*arguments, over=1, device=device)


@pytest.mark.parametrize(
    ("shape", "error"),
    [
        ({}, TypeError),
        ({"grid": 1}, TypeError),
        ({"over": 1, "grid": 1, "block": 1}, TypeError),
        ({"grid": 1.0, "block": 1}, TypeError),
        ({"over": -1}, ValueError),
        ({"grid": 0, "block": 1}, ValueError),
        ({"grid": (1, 1, 1, 1), "block": 1}, ValueError),
        ({"grid": (1, 65536), "block": 1}, ValueError),
        ({"grid": 1, "block": (64, 32)}, ValueError),
        ({"grid": 1, "block": (1, 1, 65)}, ValueError),
    ],
)
def test_wrong_shapes_are_refused(device, shape, error):
    with pytest.raises(error, match="axpy"):
        axpy.launch(1, X, X.copy(), **shape, device=device)


def test_the_kernels_own_thread_limit_holds(device):
    @kernel(max_threads=64)
    def threads(out: Out[np.int32]):
        out[0] = cuda.blockDim.x

    out = np.zeros(1, np.int32)
    threads.launch(out, over=1, device=device)
    assert out[0] == 64
    with pytest.raises(ValueError, match="limit is 64"):
        threads.launch(out, grid=1, block=65, device=device)


@pytest.mark.parametrize("on_host", [False, True])
def test_strided_views_are_right(xp, device, on_host):
    xp = np if on_host else xp
    source, target = xp.arange(8, dtype=np.float32), xp.zeros((4, 2), np.float32)
    copy.launch(source[::-2], target[:, 1], over=4, device=device)
    assert host(target).tolist() == [[0, 7], [0, 5], [0, 3], [0, 1]]


@kernel
def scale_matrix(factor: T, x: Annotated[In[T], Rank(2), Strided], bias: In[T] | None, y: Out[T]):
    i, j = cuda.grid(2)
    if i < y.shape[0] and j < y.shape[1]:
        y[i, j] = factor * x[i, j]
        if bias is not None:
            y[i, j] += bias[j]


@pytest.mark.parametrize("dtype", [np.int32, np.float16, ml_dtypes.bfloat16])
def test_type_variables_and_none_specialise(device, dtype):
    x, y = np.arange(6).reshape(3, 2).astype(dtype).T, np.zeros((2, 3), dtype)
    scale_matrix.launch(2, x, None, y, over=y.shape, device=device)
    assert y.tolist() == [[0, 4, 8], [2, 6, 10]]
    scale_matrix.launch(2, x, np.ones(3, dtype), y, over=y.shape, device=device)
    assert y.tolist() == [[1, 5, 9], [3, 7, 11]]


def test_type_variables_and_ranks_are_checked():
    x = X.reshape(2, 4)
    with pytest.raises(TypeError, match=r"'y' expects an array of float32, like 'x'"):
        scale_matrix.launch(2, x, None, x.astype(np.int32), over=1)
    with pytest.raises(TypeError, match="float32 or int32"):
        scale_matrix.launch(2, x.astype(np.int8), None, x.copy(), over=1)
    with pytest.raises(ValueError, match="'x' expects an array of rank 2"):
        scale_matrix.launch(2, X, None, x.copy(), over=1)


def test_atomic_arrays_keep_their_start_values(device):
    @kernel
    def histogram(values: In[np.int64], counts: Atomic[np.int32]):
        cuda.atomic.add(counts, values[cuda.grid(1)], 1)

    counts = np.array([100, 0, 0], np.int32)
    histogram.launch(np.arange(64) % 3, counts, grid=2, block=32, device=device)
    assert counts.tolist() == [122, 21, 21]


def _zero(array):
    cuda.atomic.add(array, 0, 1)


def stores(x: In[np.float32]):
    x[1:][0] = 0


def adds_atomically(x: In[np.float32]):
    cuda.atomic.add(x, 0, 1)


def adds_in_a_helper(x: In[np.float32]):
    _zero(x)


@pytest.mark.parametrize("function", [stores, adds_atomically, adds_in_a_helper])
def test_an_in_parameter_is_never_written(device, function):
    x = X.copy()
    with pytest.raises(CompileError, match="In parameter"):
        kernel(function).launch(x, over=1, device=device)
    assert np.array_equal(x, X)


def test_a_compile_error_points_at_the_line(device):
    @kernel
    def misspelt(x: InOut[np.float32]):
        x[0] = x.sise

    with pytest.raises(CompileError, match=r"(?s)misspelt.*test_parameters\.py\", line \d+.*x\.sise"):
        misspelt.launch(X.copy(), over=1, device=device)


def test_bad_declarations_are_refused():
    def bare(x): ...
    def text(x: str): ...
    def default(n: int = 1): ...
    def loose(a: T, tile: Shared[np.float32]): ...

    for function, message in [(bare, "annotation"), (text, "number type"), (default, "default"), (loose, "no array")]:
        with pytest.raises(TypeError, match=message):
            kernel(function)
    with pytest.raises(ValueError, match="the lints are"):
        kernel(lints={"spills": "deny"})
    with pytest.raises(TypeError, match="launch shape"):
        axpy(1, X, X)


def test_pytorch_tensors_pass_uncopied(device):
    torch = pytest.importorskip("torch")
    x, y = torch.arange(8.0, device=device, requires_grad=True), torch.ones(8, device=device)
    axpy.launch(2, x, y, over=8, device=device)
    assert y.tolist() == (1 + 2 * X).tolist()
    x, y = torch.ones(2, 3, dtype=torch.bfloat16, device=device), torch.zeros(3, 2, dtype=torch.bfloat16, device=device)
    scale_matrix.launch(3, x.T, None, y, over=(3, 2), device=device)
    assert y.tolist() == [[3, 3]] * 3


@pytest.mark.gpu
def test_numba_arrays_and_streams_pass_uncopied():
    stream = cuda.stream()
    x, y = cuda.to_device(X, stream=stream), cuda.to_device(np.ones(8, np.float32))
    axpy[1, 8, stream](2, x, y)
    copy.launch(x[::2], y[4:], over=4)
    assert y.copy_to_host().tolist() == [1, 3, 5, 7, 0, 2, 4, 6]


@pytest.mark.gpu
def test_a_device_array_is_refused_on_the_cpu(cupy):
    with pytest.raises(ValueError, match=r"'x' expects an array on cpu.*cuda:0"):
        axpy.launch(1, cupy.asarray(X), X.copy(), over=8, device="cpu")


def test_a_kernel_can_be_sent_to_a_worker(device):
    cloudpickle = pytest.importorskip("cloudpickle")
    y = np.zeros(8, np.float32)
    axpy.launch(1, X, y, over=8, device=device)
    pickle.loads(cloudpickle.dumps(axpy)).launch(1, X, y, over=8, device=device)
    assert np.array_equal(y, 2 * X)


def test_an_array_on_another_makers_gpu_is_refused_by_name():
    class OnMetal:
        device = "mps:0"
        __dlpack__ = None

        def __dlpack_device__(self):
            return 8, 0

    with pytest.raises(TypeError, match="on mps:0, which the workbench cannot use"):
        axpy.launch(1, OnMetal(), np.zeros(1, np.float32), over=1)
