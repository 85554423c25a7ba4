import contextlib

import pytest

from tests.tensor.cases import F, torch
from tests.tensor.reference import RELATIVE, assert_close, exact, normal
from workbench import launch, tensor

# Rows of one thread, of a power of two, with spare threads, of a whole warp, and two that take the separate kernels.
SHAPES = [("bfloat16", 16), ("bfloat16", 128), ("float16", 80), ("float32", 256), ("float32", 6), ("bfloat16", 528)]


def plain(x, weight, table, start):
    cos, sin = table[start : start + x.shape[-2]].unbind(1)
    low, high = F.rms_norm(x, weight.shape, weight, 1e-6).chunk(2, -1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], -1)


def check(dtype, width, device, length=7, context=contextlib.nullcontext):
    """On three of five packed heads, with dx written over d_out."""
    x, d_out = (normal((2, length, 5, width), dtype, device, seed=i)[:, :, 1:4].transpose(0, 2, 1, 3) for i in (0, 1))
    weight, table = normal((width,), dtype, device, seed=2), tensor.rope_table(length + 2, width, device=device)
    leaves = exact(x, grad=True), exact(weight, grad=True)
    wanted = plain(*leaves, exact(table), 2)
    gradients = torch.autograd.grad(wanted, leaves, exact(d_out))
    with context() as launches:
        _, dweight = tensor.rmsnorm_rope_backward(d_out, x, weight, table, 1e-6, start=2, out=(d_out, None))
        assert tensor.rmsnorm_rope(x, weight, table, 1e-6, start=2, out=x) is x
    for got, reference in zip((x, d_out, dweight), (wanted, *gradients), strict=True):
        assert_close(got, reference, a=max(RELATIVE[dtype], 1e-5))  # the separate steps round between them
    return launches


@pytest.mark.parametrize(("dtype", "width"), SHAPES)
def test_both_passes_match_pytorch(dtype, width, device):
    check(dtype, width, device, length=7 if device == "cpu" else 3001)


@pytest.mark.compiler
def test_the_kernels_on_the_simulator():
    launches = check("bfloat16", 80, "cpu", context=lambda: launch.dry_run("sm_86", simulate=True))
    assert [each.report().name for each in launches] == ["rmsnorm_rope_backward", "add_parts", "rmsnorm_rope"]


def test_no_rows_and_a_short_table(device):
    x, weight = tensor.zeros((0, 3, 16), device=device), tensor.zeros(16, device=device)
    table = tensor.rope_table(3, 16, device=device)
    assert tensor.rmsnorm_rope(x, weight, table).shape == x.shape
    assert not tensor.to_numpy(tensor.rmsnorm_rope_backward(x, x, weight, table)[1]).any()
    with pytest.raises(ValueError, match=r"rope_table\(4 or more, 16\)"):
        tensor.rmsnorm_rope(x, weight, table, start=1)
