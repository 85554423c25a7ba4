import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.lib.stride_tricks import as_strided

from tests.launch.samples import axpy, copy, host
from workbench._runtime import aliasing, arrays
from workbench.launch import AliasingError, In, Out, kernel


@kernel
def add_pair(pair: tuple[In[np.float32], In[np.float32]], out: Out[np.float32]):
    out[0] = pair[0][0] + pair[1][0]


def test_a_written_array_may_not_overlap_another(xp, device):
    x = xp.ones(8, np.float32)
    with pytest.raises(AliasingError, match="'x' and 'y' share memory, and 'y' is written"):
        axpy.launch(1, x[:5], x[4:], over=4, device=device)
    with pytest.raises(AliasingError):
        copy.launch(x[::-1][:5], x[:4], over=4, device=device)
    with pytest.raises(AliasingError, match=r"'pair\[1\]' and 'out'"):
        add_pair.launch((x.copy(), x), x, over=1, device=device)
    assert host(x).tolist() == [1] * 8


def test_reads_neighbours_interleavings_and_empty_arrays_pass(xp, device):
    x = xp.arange(8, dtype=np.float32)
    copy.launch(x[1::2], x[0::2], over=4, device=device)
    add_pair.launch((x[4:], x[4:]), x[:4], grid=1, block=1, device=device)
    copy.launch(x, x[2:2], over=1, device=device)
    assert host(x).tolist() == [10, 1, 3, 3, 5, 5, 7, 7]


def test_the_opt_out_is_for_one_launch(xp, device):
    x = xp.ones(8, np.float32)
    axpy.launch(2, x, x, over=8, device=device, allow_aliasing=True)
    assert host(x).tolist() == [3] * 8
    with pytest.raises(AliasingError):
        axpy.launch(2, x, x, over=8, device=device)


def test_two_libraries_wrappers_of_one_allocation_count(xp, device):
    torch = pytest.importorskip("torch")
    x = xp.ones(8, np.float32)
    with pytest.raises(AliasingError):
        axpy.launch(1, torch.from_dlpack(x), x, over=8, device=device)


def test_a_written_broadcast_is_refused():
    with pytest.raises(AliasingError, match="'target' is written, but its elements share memory"):
        copy.launch(np.ones(4, np.float32), as_strided(np.ones(1, np.float32), (4,), (0,)), over=4)


def test_an_undecided_overlap_is_refused(monkeypatch):
    def too_hard(*_, **__):
        raise np.exceptions.TooHardError

    monkeypatch.setattr(np, "shares_memory", too_hard)
    x = np.ones(8, np.float32)
    with pytest.raises(AliasingError, match="too intricately"):
        copy.launch(x[1::2], x[0::2], over=4)


views = st.tuples(st.integers(100, 110), st.tuples(*[st.integers(0, 4)] * 2), st.tuples(*[st.integers(-7, 7)] * 2))


@given(st.lists(views, min_size=6, max_size=6))
def test_overlap_agrees_with_listing_the_elements(layouts):
    base = np.arange(256, dtype=np.int32)
    made = [as_strided(base[start:], shape, [4 * step for step in steps]) for start, shape, steps in layouts]
    for a in made:
        assert aliasing.overlaps_itself(arrays.inspect(a)) == (len(set(a.flat)) < a.size)
        for b in made:
            assert aliasing.share_memory(arrays.inspect(a), arrays.inspect(b)) == bool(set(a.flat) & set(b.flat))


@pytest.mark.gpu
def test_host_arrays_whose_copies_would_not_overlap_are_refused():
    x = np.ones(9, np.float32)
    with pytest.raises(AliasingError, match="their copies on the GPU would not"):
        axpy.launch(2, x[1:], x[:-1], over=8, device="cuda", allow_aliasing=True)
