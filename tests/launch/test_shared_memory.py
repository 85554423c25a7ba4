import numpy as np
import pytest
from numba import cuda

from workbench.launch import Out, Shared, kernel
from workbench.launch._call.checks import check


@kernel
def three(a: Shared[np.uint8], b: Shared[np.float64], c: Shared[np.int16], out: Out[np.float64]):
    fixed = cuda.shared.array(1024, np.int32)
    if cuda.threadIdx.x == 0:
        fixed[1023] = 9
        a[:] = 1
        b[:] = 2
        c[:] = 3
    cuda.syncthreads()
    if cuda.threadIdx.x == 1:
        out[:] = 0
        for value in a:
            out[0] += value
        for real in b:
            out[1] += real
        for number in c:
            out[2] += number
        out[3] = fixed[1023]


def sums(lengths, device):
    out = np.zeros(4)
    three.launch(*lengths, out, grid=1, block=2, device=device)
    return out.tolist()


def test_arrays_are_laid_out_in_order_and_aligned():
    call = check(three._signature, (3, 2, 5, np.zeros(4)), allow_aliasing=False, specialize=True)
    assert [each.value.offset for each in call.arguments[:3]] == [0, 8, 24]
    assert call.shared_bytes == 34


def test_arrays_have_their_own_lengths_and_share_one_variant(device):
    assert sums((3, 2, 5), device) == [3, 4, 15, 9]
    before = three.cache_info()
    assert sums((0, 1, 7), device) == [0, 2, 21, 9]
    assert three.cache_info()[1:] == before[1:]


@pytest.mark.parametrize("doubles", [5800, 7500])  # the first passes 48 KiB only with the static array
def test_more_than_48_kib(device, doubles):
    assert sums((1, doubles, 1), device) == [1, 2 * doubles, 3, 9]


def test_impossible_lengths_are_refused(device):
    with pytest.raises(ValueError, match=r"needs 80\d{4} bytes of shared memory a block; the limit is \d+"):
        sums((0, 100_000, 0), device)
    with pytest.raises(ValueError, match="'b' expects a length of zero or more"):
        sums((1, -1, 1), device)
    with pytest.raises(TypeError, match="'a' expects the shared array's length"):
        sums((1.0, 1, 1), device)
