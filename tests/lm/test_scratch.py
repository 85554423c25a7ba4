import pytest

from workbench import device
from workbench._runtime import memory
from workbench.lm._memory import reusing


@pytest.mark.gpu
def test_later_blocks_get_the_first_ones_memory():
    gpu, scratch, arrays = device.resolve("cuda"), {}, []
    for _ in range(2):
        with reusing(gpu, scratch):
            arrays += [memory.empty((256,), "float32", gpu.index) for _ in range(2)]
    first, second, *later = (each.data.ptr for each in arrays)
    assert first != second and later == [first, second]
    assert memory.empty((256,), "float32", gpu.index).data.ptr not in later
