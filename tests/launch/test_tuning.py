import time

import numpy as np
import pytest
from numba import cuda

from tests.launch.samples import axpy, host
from workbench.launch import Const, In, InOut, Out, kernel, measure


@kernel
def add_some(each: Const[int], x: In[np.float32], y: InOut[np.float32]):
    first = cuda.grid(1) * each
    for i in range(first, min(first + each, y.size)):
        y[i] += x[i]


def test_variants_are_checked_and_the_callers_arrays_left_alone(xp, device):
    x, y = xp.arange(128, dtype=np.float32), xp.ones(128, np.float32)
    # 64 threads of one element each miss half of the array.
    search = {"grid": 1, "block": [64, 128, 2048], "constants": {"each": [2, 1]}, "device": device}
    table = add_some.tune(2, x, y, reference=lambda each, x, y: np.add(x, y, out=y), **search)
    status = table.set_index(["block", "each"]).status
    assert status[64, 1] == "wrong output in y"
    assert status[2048, 1].startswith("refused")
    assert table.status[:3].tolist() == ["ok"] * 3
    assert table.time_us[3:].isna().all()
    assert table.time_us[:3].is_monotonic_increasing if device == "cuda" else table.time_us.isna().all()
    assert host(y).tolist() == [1] * 128


def test_a_reference_function_and_a_shape_that_follows_the_constants(device):
    def reference(each, x, y):
        y += 2 * x

    x, y = np.ones(32, np.float32), np.ones(32, np.float32)
    search = {"over": lambda row: 32 // row["each"], "block": 8, "constants": {"each": [1, 2]}, "device": device}
    assert set(add_some.tune(1, x, y, **search).status) == {"ok"}
    assert set(add_some.tune(1, x, y, reference=reference, **search).status) == {"wrong output in y"}


def test_without_a_reference_no_side_of_a_disagreement_is_taken(device):
    x, y = np.arange(128, dtype=np.float32), np.ones(128, np.float32)
    table = add_some.tune(1, x, y, grid=1, block=[2048, 64, 128, 256], device=device)
    advice = "needs reference=, as variants disagree on y"
    assert table.status[:3].tolist() == [f"{advice} ({each} the first)" for each in ("like", "unlike", "unlike")]
    assert table.status[3].startswith("refused") and table.time_us.isna().all()


@pytest.mark.parametrize(
    ("block", "each"), [(lambda row: 32 // row["each"], [1, 2]), ([32, 16], lambda row: 32 // row["block"])]
)
def test_the_block_and_a_constant_can_be_tied(block, each, device):
    x = np.ones(32, np.float32)
    table = add_some.tune(1, x, x.copy(), grid=1, block=block, constants={"each": each}, device=device)
    assert sorted(zip(table.block, table.each, table.status, strict=True)) == [(16, 2, "ok"), (32, 1, "ok")]


def test_mistakes_are_raised():
    x = np.ones(4, np.float32)
    with pytest.raises(ValueError, match="can be tuned: each"):
        add_some.tune(1, x, x.copy(), over=4, constants={"eech": [1]})
    with pytest.raises(ValueError, match="block"):
        axpy.tune(1, x, x.copy(), over=4, block=[4096])


def test_measure_leaves_out_the_warm_up(device):
    calls = []
    timing = measure(lambda: calls.append(time.sleep(0.003)), repeats=4, warmup=2, device=device)
    assert len(timing.samples_s) == 4
    assert len(calls) >= 2 + 4
    assert timing.median_s > 0
    assert timing.device.name.startswith(device)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"constants": {"each": 2}}, r"constants\['each'\] must be a list"),
        ({"constants": ["each"]}, "constants must be a dict"),
        ({"tolerance": "tight"}, "tolerance must be a number"),
        ({"reference": np.ones(8)}, "reference must be a function"),
        ({"reference": lambda each, x, y: x + y}, "only returned an array"),
    ],
)
def test_a_mistaken_argument_of_tune_is_named(keywords, message):
    x = np.ones(8, np.float32)
    with pytest.raises((TypeError, ValueError), match=message):
        add_some.tune(2, x, x.copy(), grid=1, block=np.array([4, 8]), device="cpu", **keywords)


def test_a_variant_that_overruns_its_array_is_refused_and_the_others_go_on(device):
    @kernel
    def unguarded(y: Out[np.float32]):
        y[cuda.grid(1)] = 1

    table = unguarded.tune(
        np.zeros(64, np.float32), over=64, block=[128, 64], debug=True, progress=False, device=device
    )
    assert table.block.tolist() == [64, 128]
    assert table.status[0] == "ok" and "is out of bounds for y" in table.status[1]
