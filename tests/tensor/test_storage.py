import numpy as np
import pytest

from tests.tensor import cases
from tests.tensor.reference import DTYPES, host
from workbench import launch, tensor
from workbench.tensor import _widening


@pytest.mark.parametrize(
    ("data", "dtype"),
    [
        ([1.5], "float32"),
        ([1], "int32"),
        (np.ones(2, np.float16), "float16"),
        ([1, 2**63 + 1], "uint64"),
        (2.0, "float32"),
    ],
)
def test_array_keeps_the_type_but_narrows_64_bits(data, dtype, device):
    made = tensor.array(data, device=device)
    assert made.dtype == dtype
    assert tensor.to_numpy(made).tolist() == np.asarray(data, dtype).tolist()


def test_array_and_to_numpy_copy(device):
    data = np.ones(3, np.float32)
    made = tensor.array(data, device=device)
    again, back = tensor.array(made, device=device), tensor.to_numpy(made)
    data.fill(2)
    assert (host(made) == 1).all()
    made.fill(3)
    assert (host(again) == 1).all()
    assert (back == 1).all()


@pytest.mark.parametrize("source", DTYPES)
@pytest.mark.parametrize("target", DTYPES)
def test_casts_are_pytorchs_exactly(source, target, device):
    bits = np.arange(2**16, dtype=np.uint32)
    # Every 16-bit pattern; as float32, ties and their neighbours for both narrow types.
    ties = (bits[::7, None] << 16 | np.array([0x8000, 0x7FFF, 0x8001, 0x1000, 0x3000], np.uint32)).view(np.float32)
    values = ties.ravel() if source == "float32" else bits.astype(np.uint16).view(tensor.zeros(0, source, "cpu").dtype)
    with np.errstate(invalid="ignore"):
        wanted = cases.torch.from_numpy(values.astype(np.float32)).to(getattr(cases.torch, target)).double()
        got = host(tensor.array(tensor.array(values, device=device), target, device))
    np.testing.assert_array_equal(got, wanted)
    if "float32" in (source, target) and source != target:
        # The same conversions as the CPU's kernels make them.
        converted = _widening.widened(values) if target == "float32" else tensor.zeros(values.shape, target, "cpu")
        if source == "float32":
            _widening.round_into(converted, values)
        np.testing.assert_array_equal(host(converted), wanted)


def test_bad_data_is_refused():
    with pytest.raises(ValueError, match="data holds 2147483648, but int32 holds"):
        tensor.array([2**31], device="cpu")
    with pytest.raises(TypeError, match="must hold real numbers"):
        tensor.array(["a"], device="cpu")
    with pytest.raises(TypeError, match="dtype must be"):
        tensor.zeros(3, "float8", "cpu")
    with pytest.raises(ValueError, match="shape must be at least 0"):
        tensor.zeros((2, -1), device="cpu")
    with pytest.raises(TypeError, match="x must be an array"):
        tensor.to_numpy([1])


def test_a_graph_makes_its_zeros_and_arrays_anew_at_each_replay(device):
    x = tensor.array([1.0, 2.0], device=device)
    with launch.capture(device) as graph:
        made = tensor.zeros(2, device=device), tensor.array([10.0, 20.0], device=device), tensor.array(x, "f2", device)
        for each in made:
            tensor.add(each, tensor.array(x, each.dtype, device), out=each)
    graph.replay()
    tensor.scale(x, 2, out=x)
    graph.replay()
    assert [host(each).tolist() for each in made] == [[2, 4], [12, 24], [4, 8]]


def test_numpy_cannot_change_what_a_cpu_graph_uses_unnoticed():
    x = np.ones(4, np.float32)
    with pytest.raises(ValueError, match="read-only"), launch.capture("cpu"):
        y = tensor.silu(x)
        y *= 0
    with pytest.raises(launch.CaptureError, match="made by NumPy"), launch.capture("cpu"):
        tensor.silu(np.tanh(x))
    assert x.flags.writeable


def test_copy_takes_overlapping_views_and_refuses_another_shape(device):
    x = tensor.array(np.arange(5000), device=device)
    tensor.copy(x[:-1], x[1:])
    assert host(x).tolist() == [0, *range(4999)]
    with pytest.raises(ValueError, match="target must have shape"):
        tensor.copy(x[:2], x)


def test_separate_error_flags_neither_raise_nor_clear_the_shared_ones(device):
    table, own = tensor.zeros((4, 8), device=device), tensor.DataErrors()
    tensor.embedding(table, tensor.array([4], device=device), check=False)
    with own:
        tensor.cross_entropy(table, tensor.array([0, 0, 0, 8], device=device), check=False)
    with pytest.raises(ValueError, match=r"^cross_entropy: [^;]*$"):
        own.check()
    with pytest.raises(ValueError, match=r"^embedding: [^;]*$"):
        tensor.check()
