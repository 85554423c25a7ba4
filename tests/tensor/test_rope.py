import numpy as np
import pytest

from tests.tensor.reference import DTYPES, assert_close, host, normal
from workbench import tensor


def rotated(x, start=0, theta=10000.0, sign=1):
    """As complex numbers, in float64."""
    x = host(x)
    length, half = x.shape[-2], x.shape[-1] // 2
    angles = np.outer(start + np.arange(length), theta ** (-np.arange(half) / half))
    turned = (x[..., :half] + 1j * x[..., half:]) * np.exp(sign * 1j * angles)
    return np.concatenate([turned.real, turned.imag], -1)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(1, 2), (5, 6), (3, 65, 64), (2, 33, 7, 128), (2, 1, 2, 3, 578)])
def test_both_directions(device, dtype, shape):
    x, table = normal(shape, dtype, device, scale=8), tensor.rope_table(80, shape[-1], device=device)
    assert_close(tensor.rope(x, table, start=9), rotated(x, 9))
    assert_close(tensor.rope_backward(x, table, start=9), rotated(x, 9, sign=-1))


@pytest.mark.slow
def test_matches_transformers_and_its_gradient():
    torch = pytest.importorskip("torch")
    llama = pytest.importorskip("transformers.models.llama.modeling_llama")
    x, dy = (normal((1, 2, 9, 8), "float32", "cpu", seed=seed) for seed in range(2))
    angles = torch.outer(torch.arange(9.0, dtype=torch.float64), 1e5 ** -torch.arange(0, 1, 0.25, dtype=torch.float64))
    angles, exact = angles.repeat(1, 2)[None], torch.tensor(host(x), requires_grad=True)
    y, _ = llama.apply_rotary_pos_emb(exact, exact, angles.cos(), angles.sin())
    table = tensor.rope_table(9, 8, 1e5, "cpu")
    assert_close(tensor.rope(x, table), y)
    assert_close(tensor.rope_backward(dy, table), torch.autograd.grad(y, exact, torch.tensor(host(dy)))[0])


def test_far_positions_keep_their_precision(device):
    x, table = normal((4, 64), "float32", device), tensor.rope_table(131072, 64, 1e5, device)
    assert_close(tensor.rope(x, table, start=131068), rotated(x, 131068, 1e5))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_view_turns_in_place_and_leaves_its_neighbours(device, dtype):
    packed, table = normal((2, 9, 5, 64), dtype, device), tensor.rope_table(9, 64, device=device)
    before, heads = host(packed), packed.transpose(0, 2, 1, 3)[:, :3]
    wanted = rotated(heads)
    assert tensor.rope(heads, table, out=heads) is heads
    assert_close(heads, wanted)
    np.testing.assert_array_equal(host(packed)[:, :, 3:], before[:, :, 3:])


def test_awkward_layouts(device):
    flat, table = normal(1 + 6 * 16, "bfloat16", device), tensor.rope_table(6, 16, device=device)
    for x in (flat[1:].reshape(6, 16), flat[:-1].reshape(16, 6).T, flat[:-1].reshape(6, 16)[::-1]):
        assert_close(tensor.rope(x, table), rotated(x))


@pytest.mark.parametrize("shape", [(0, 3, 4), (2, 0, 4), (3, 0)])
def test_empty_arrays(device, shape):
    table = tensor.rope_table(3, shape[-1], device=device)
    assert tensor.rope(tensor.zeros(shape, device=device), table).shape == shape


def test_wrong_arguments_are_refused():
    table = tensor.rope_table(4, 8, device="cpu")
    with pytest.raises(ValueError, match=r"rope_table\(5 or more, 8\)"):
        tensor.rope(np.zeros((4, 8), np.float32), table, start=1)
    with pytest.raises(ValueError, match="even head width"):
        tensor.rope(np.zeros((4, 7), np.float32), table)
    with pytest.raises(ValueError, match="head_width must be even"):
        tensor.rope_table(4, 7)
    with pytest.raises(ValueError, match="theta must be over 0"):
        tensor.rope_table(4, 8, 0)
    with pytest.raises(ValueError, match="at most 2"):
        tensor.rope_table(10**12, 8)
