import dataclasses
import itertools
import math
from pathlib import Path

import numba
import numpy as np
import pandas as pd
import pytest

from tests.lab.samples import decay, fragile, python_output
from workbench import lab, tensor

pytestmark = pytest.mark.usefixtures("no_pictures")

CELL = """
SCALE = 2
TABLE = pd.DataFrame({"offset": [0]})
ARRAY = np.zeros(3)
@numba.njit
def one():
    return 1
def helper(x):
    return x + one.py_func() + TABLE["offset"][0] + ARRAY[0]
def scaled(x: int = 0):
    yield {"y": SCALE * helper(x)}
"""


def defined_by(source):
    namespace = {"__name__": "a_notebook", "np": np, "pd": pd, "numba": numba}
    exec(source, namespace)
    return namespace["scaled"]


def test_a_grid_gives_a_row_for_each_point_in_order():
    table = lab.sweep(decay, {"rate": np.array([0.5, 0.25]), "steps": range(2, 4), "seed": 7})
    points = [(0.5, 2), (0.5, 3), (0.25, 2), (0.25, 3)]
    assert list(zip(table["rate"], table["steps"], strict=True)) == points
    assert table["loss"].tolist() == [math.exp(-rate * (steps - 1)) for rate, steps in points]
    assert set(table["seed"]) == {7} and set(table["status"]) == {"finished"}


def test_a_failed_point_is_a_row_and_is_tried_again():
    first, second = (lab.sweep(fragile, {"x": [1, 0, 2]}) for _ in range(2))
    assert first["status"].tolist() == ["finished", "failed", "finished"]
    assert first["error"].tolist() == [None, "ZeroDivisionError: division by zero", None]
    assert (first["path"] == second["path"]).tolist() == [True, False, True]


def test_finished_runs_are_reused_however_they_were_asked_for():
    earlier = lab.run(decay, {"rate": 1, "steps": 5})
    table = lab.sweep(decay, {"rate": [1.0, 2.0, 2]})
    assert table["path"][0] == str(earlier.path) and len(table) == len(lab.runs()) == 2
    lab.sweep(decay, {"rate": [1.0]}, reuse=False)
    assert len(lab.runs()) == 3


def test_another_process_reuses_them_too():
    """Both are new processes, since this one holds modules that other tests wrote, and a run notes every module."""
    sweep = "from tests.lab.samples import decay; from workbench import lab; print(lab.sweep(decay, {})['path'][0])"
    first, again = (python_output(sweep).strip() for _ in range(2))
    assert first == again == str(lab.runs()["path"][0])


def test_a_sweep_cut_short_goes_on_where_it_was():
    calls = []

    def counted(x: int = 0):
        calls.append(x)
        if len(calls) == 2:
            raise KeyboardInterrupt
        yield {"y": x}

    with pytest.raises(KeyboardInterrupt):
        lab.sweep(counted, {"x": [0, 1, 2]})
    assert lab.sweep(counted, {"x": [0, 1, 2]})["y"].tolist() == [0, 1, 2]
    assert calls == [0, 1, 1, 2]


@pytest.mark.parametrize(
    ("edit", "y", "runs"),
    [
        (("def scaled", "# a comment\n\ndef scaled"), 4, 1),
        (("SCALE = 2", "SCALE = 3"), 6, 2),
        (("return 1", "return 2"), 6, 2),
        (("[0]})", "[1]})"), 6, 2),
        (("zeros", "ones"), 6, 2),
        (("SCALE * ", "SCALE ** 2 * "), 8, 2),
    ],
)
def test_an_edit_that_can_change_the_result_runs_again(edit, y, runs):
    lab.sweep(defined_by(CELL), {"x": [1]})
    assert lab.sweep(defined_by(CELL.replace(*edit)), {"x": [1]})["y"].tolist() == [y]
    assert len(lab.runs()) == runs


def test_long_arrays_that_differ_in_the_middle_are_different_points(device):
    def total(values=None):
        yield {"total": values.sum()}

    arrays = [tensor.array(each, device=device) for each in (np.zeros(5000), np.eye(1, 5000, 2500)[0])]
    assert lab.sweep(total, {"values": arrays})["total"].tolist() == [0, 1]


def test_reuse_after_a_file_has_changed_warns():
    def length(text: Path):
        yield {"length": len(text.read_text())}

    Path("a.txt").write_text("one")
    lab.sweep(length, {"text": "a.txt"})
    Path("a.txt").write_text("three")
    with pytest.warns(UserWarning, match=r"before a\.txt changed; pass reuse=False"):
        lab.sweep(length, {"text": "a.txt"})


def test_a_run_that_lost_rows_is_not_reused():
    [path] = lab.sweep(decay, {})["path"]
    Path(path, "metrics.jsonl").write_text("")
    assert lab.sweep(decay, {})["path"][0] != path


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


@dataclasses.dataclass
class Shape:
    widths: list

    def __call__(self, extra=0):
        yield {"total": sum(self.widths) + extra}


@dataclasses.dataclass(frozen=True)
class FrozenShape:
    widths: list


@pytest.mark.parametrize("make", [Shape, FrozenShape, lambda widths: lambda: widths])
def test_parameters_that_differ_only_in_a_list_are_different_points(make):
    def total(shape):
        yield {"total": sum(shape.widths if hasattr(shape, "widths") else shape())}

    tables = [lab.sweep(total, {"shape": [make([1]), make([2])]}) for _ in range(2)]
    assert tables[0]["total"].tolist() == [1, 2]
    assert tables[0]["path"].equals(tables[1]["path"])


def test_an_object_as_the_experiment_is_known_by_all_that_it_holds():
    shapes = Shape([1]), Shape([2])
    for shape in shapes:
        shape.itself = shape
    assert [lab.sweep(shape, {})["total"][0] for shape in shapes] == [1, 2]


def test_a_change_to_a_list_inside_a_tuple_is_noticed():
    stages = ([1], [2])

    def total():
        yield {"total": sum(map(sum, stages))}

    lab.sweep(total, {})
    stages[0].append(3)
    with pytest.warns(UserWarning, match="before stages changed"):
        lab.sweep(total, {})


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
