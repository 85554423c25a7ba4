"""Attention and RoPE are right in the last rows of an array of over 2^31 elements."""

import numpy as np
import pytest

from tests.tensor.reference import host, normal
from workbench import tensor
from workbench.device import resolve

pytestmark = pytest.mark.gpu


def ending_with(last):
    """Zeros, with `last` after the first 2^31 elements."""
    if resolve("cuda").memory_bytes < 32 * 2**30:
        pytest.skip("needs a GPU with 32 GiB")
    whole = tensor.zeros(((2**31 // last.size + 2) * len(last), *last.shape[1:]), last.dtype, "cuda")
    whole[-len(last) :] = last
    return whole


@pytest.mark.parametrize("width", [64, 62])
def test_rope_and_attention(width):
    def results(x):
        table, saved = tensor.rope_table(70, width, device="cuda"), tensor.zeros(x.shape[:-1], device="cuda")
        out = tensor.attention(tensor.rope(x, table, out=x), x, x, log_sum_exp=saved)
        return [host(each[-1:]) for each in (x, out, *tensor.attention_backward(x, x, x, x, out, saved))]

    last = normal((1, 2, 70, width), "bfloat16", "cuda")
    for got, wanted in zip(results(ending_with(last)), results(last), strict=True):
        np.testing.assert_array_equal(got, wanted)
