import itertools
import math

import numpy as np
import pytest

from tests.lab.samples import decay, fragile
from workbench import lab, tensor

pytestmark = pytest.mark.usefixtures("no_pictures")


def test_a_grid_gives_a_row_for_each_point_in_order():
    table = lab.sweep(decay, {"rate": np.array([0.5, 0.25]), "steps": range(2, 4), "seed": 7})
    points = [(0.5, 2), (0.5, 3), (0.25, 2), (0.25, 3)]
    assert list(zip(table["rate"], table["steps"], strict=True)) == points
    assert table["loss"].tolist() == [math.exp(-rate * (steps - 1)) for rate, steps in points]
    assert set(table["seed"]) == {7} and set(table["status"]) == {"finished"}


def test_a_failed_point_is_a_row_and_is_tried_again():
    first, second = (lab.sweep(fragile, {"x": [1, 0, 2]}, reuse=True) for _ in range(2))
    assert first["status"].tolist() == ["finished", "failed", "finished"]
    assert first["error"].tolist() == [None, "ZeroDivisionError: division by zero", None]
    assert (first["path"] == second["path"]).tolist() == [True, False, True]


def test_long_arrays_that_differ_in_the_middle_are_different_points(device):
    def total(values=None):
        yield {"total": values.sum()}

    arrays = [tensor.array(each, device=device) for each in (np.zeros(5000), np.eye(1, 5000, 2500)[0])]
    assert lab.sweep(total, {"values": arrays})["total"].tolist() == [0, 1]


@pytest.mark.parametrize(
    ("grid", "error", "message"),
    [
        ([0.1], TypeError, "grid must be a dict"),
        ({"rat": [1]}, ValueError, "no parameter 'rat'"),
        ({"rate": []}, ValueError, "at least one value"),
        ({"rate": [0.1, "fast"]}, TypeError, "rate must be a number"),
        ({"seed": itertools.count()}, ValueError, "at most 100,000 points"),
    ],
)
def test_a_bad_grid_is_refused_before_any_point_runs(grid, error, message):
    with pytest.raises(error, match=message):
        lab.sweep(decay, grid)
    assert lab.runs().empty


def test_an_executor_must_be_a_dask_client():
    with pytest.raises(TypeError, match="must be a Dask Client"):
        lab.sweep(decay, {}, executor=4)


def test_values_that_look_alike_are_different_points():
    def shifted(shift):
        yield {"y": shift()}

    alike = [eval("lambda: y", {"y": y}) for y in (1, 2)]
    for reuse in (False, True):
        assert lab.sweep(shifted, {"shift": alike}, reuse=reuse)["y"].tolist() == [1, 2]


def test_a_point_that_changes_its_list_leaves_the_next_one_alone():
    def stack(layers: list, top: int):
        layers.append(top)
        yield {"depth": len(layers)}

    table = lab.sweep(stack, {"layers": [[8]], "top": [1, 2]})
    assert table["depth"].tolist() == [2, 2]
    assert table["layers"].tolist() == [[8], [8]]


@pytest.mark.parametrize(
    ("grid", "points"),
    [
        ({"shape": (3, 4)}, 1),
        ({"shape": [(3, 4), (5, 6)]}, 2),
        ({"shape": ((3, 4), (5, 6))}, 2),
        ({"layers": [8, 16]}, 1),
        ({"layers": [None]}, 1),
        ({"layers": [None, [8, 16]]}, 2),
        ({"seed": (1, 2)}, 2),
    ],
)
def test_a_tuple_is_one_value_of_a_parameter_that_takes_a_tuple(grid, points):
    def shaped(shape=(1, 2), layers: list[int] | None = None, seed: int = 0):
        yield {"size": math.prod(shape) + sum(layers or [])}

    assert lab.sweep(shaped, grid)["status"].tolist() == ["finished"] * points
