"""Getting results out: a stored run's figure, and the mean and spread over seeds."""

import dataclasses
import io
import shutil
import threading
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure

from tests.lab.samples import decay, python_output
from workbench import lab
from workbench.lab._storage import figure_data

pytestmark = pytest.mark.filterwarnings("error")


def draw(figure, metrics, latest_row):
    figure.subplots().plot(latest_row["view"]["x"], [metrics["step"].max()] * 2)


@lab.experiment(figure=draw)
def viewed(is_plain_data: bool = True):
    for step in range(3):
        yield {"step": step, "y": 2 * step, "view": {"x": np.array([step, 7]), "by": is_plain_data or threading.Lock()}}


def stored(experiment, **params):
    return lab.run(experiment, params, progress=False, figures=False)


def points(figure):
    return figure.axes[0].lines[0].get_xydata().tolist()


def test_a_figure_can_be_restyled_and_saved_as_vectors():
    run = stored(decay, rate=0, steps=2)
    figure = run.figure()
    assert points(figure) == [[0, 1], [1, 1]] and figure._repr_png_()[0].startswith(b"\x89PNG")
    figure.axes[0].set_title("mine")
    for name in ("a.pdf", "a.svg"):
        figure.savefig(name)
    assert Path("a.pdf").read_bytes().startswith(b"%PDF") and run.figure().axes[0].get_title() == ""
    assert "mine" in Path("a.svg").read_text() and "<image" not in Path("a.svg").read_text()


def test_another_process_draws_ones_own_figure_once_it_has_the_function():
    assert points(stored(viewed).figure()) == [[2, 2], [7, 2]]
    output = python_output("""
        import warnings
        from workbench import lab
        with warnings.catch_warnings(record=True) as caught:
            print(lab.latest().figure().axes[0].get_ylabel(), caught[-1].message)
        import tests.lab.test_results
        print(lab.latest().figure().axes[0].lines[0].get_xdata())
    """)
    assert output.startswith("y these are the plain plots of viewed") and output.endswith("[2 7]\n")


def test_a_figure_can_be_given_and_one_that_lacks_its_values_says_so():
    @lab.experiment(figure=draw)
    def local():
        yield from viewed()

    run = stored(local)
    assert points(run.figure()) == points(run.figure(draw)) == points(run.figure(viewed)) == [[2, 2], [7, 2]]
    with pytest.warns(match="cannot be drawn from what the run stored .KeyError: 'view'"):
        assert points(stored(viewed, is_plain_data=False).figure()) == [[0, 0], [1, 2], [2, 4]]


@pytest.mark.parametrize("version", [1, 2, 3])
def test_runs_of_every_version_have_a_figure(version):
    run = lab.load(shutil.copytree(Path(__file__).parent / "stored" / f"version_{version}", "run"))
    assert len(points(run.figure())) == len(run.metrics)


def test_damaged_figure_data_is_refused():
    path = stored(viewed).path / "figure-data.npz"
    path.write_bytes(path.read_bytes().replace(b"\x07\0\0\0", b"\x08\0\0\0"))
    with pytest.raises(ValueError, match=r"figure-data\.npz is damaged"):
        lab.latest().figure()


def test_plain_data_comes_back_and_nothing_is_pickled():
    class Pair(NamedTuple):
        first: tuple
        second: dict

    table = pd.DataFrame({"n": [1, 2], "word": ["a", "b"]}, [5, 6])
    same = {"list": ["array", None, np.float32(1.5), 2**70], "eye": np.eye(2, dtype=np.int8), "table": table}
    same["column"] = table["word"]
    others = {"pair": Pair((1,), {2: np.inf}), "fields": dataclasses.make_dataclass("Fields", ["x"])(3)}
    left_out = {"function": draw, "objects": np.array([draw]), "huge": np.broadcast_to(0.0, 10**9)}
    back = figure_data.decode(figure_data.encode(left_out | same | others))
    assert back.keys() == same.keys() | others.keys() and all(repr(back[name]) == repr(same[name]) for name in same)
    assert (back["pair"][0], back["pair"].second, back["fields"].x) == ((1,), {2: np.inf}, 3)
    np.savez(pickled := io.BytesIO(), layout=np.array([draw]))
    with pytest.raises(ValueError, match="allow_pickle"):
        figure_data.decode(pickled.getvalue())


@lab.experiment(labels={"loss": "loss (nats)"})
def trial(variant: str = "a", rate: float = 1, seed: int = 0, every: int | None = None):
    for step in range(0, 5, every or 1):
        yield {"step": step, "loss": rate * step + seed + {"a": 0, "b": 10}[variant]}
    if seed == 9:
        raise FloatingPointError


def sweep(**grid):
    return lab.sweep(trial, grid, progress=False, figures=False)


def legend_of(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


@pytest.mark.parametrize(("spread", "half"), [("std", 13**0.5), ("sem", (13 / 3) ** 0.5), ("range", None)])
def test_a_mean_curve_has_a_band_for_each_variant(spread, half):
    ax = lab.plots.mean_curve(sweep(variant=["a", "b"], seed=[0, 2, 7, 9]), "loss", Figure().subplots(), spread=spread)
    assert [line.get_ydata().tolist() for line in ax.lines] == [[3, 4, 5, 6, 7], [13, 14, 15, 16, 17]]
    x, y = ax.collections[0].get_paths()[0].vertices.T
    assert sorted(set(y[x == 0])) == pytest.approx([3 - half, 3 + half] if half else [0, 7])
    assert legend_of(ax) == ["a (3 runs; 1 left out)", "b (3 runs; 1 left out)"]
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("step", "loss (nats)")


def test_runs_with_other_rows_are_compared_where_all_have_values():
    ax = lab.plots.mean_curve(sweep(every=[None, 3]), "loss", Figure().subplots(), over="every")
    assert points(ax.figure) == [[0, 0], [1, 1], [2, 2], [3, 3]]


def test_last_values_are_drawn_against_numbers_or_names_also_from_an_exported_table():
    table = sweep(variant=["a", "b"], rate=[2, 1, np.nan], seed=[0, 2]).dropna(subset="rate")
    ax = lab.plots.mean_final(table, "loss", Figure().subplots(), against="rate", spread="range")
    assert [line.get_xydata().tolist() for line in ax.lines] == [[[1, 5], [2, 9]], [[1, 15], [2, 19]]]
    assert ax.collections[0].get_segments()[0].tolist() == [[1, 4], [1, 6]]
    table.loc[0, "loss"] = np.inf
    table.to_csv("table.csv")
    shutil.rmtree("runs")
    ax = lab.plots.mean_final(pd.read_csv("table.csv"), "loss", Figure().subplots(), against="variant", by="rate")
    assert [text.get_text() for text in ax.get_xticklabels()] == ["a", "b"]
    assert ax.lines[0].get_ydata().tolist() == [10, 19]
    assert legend_of(ax) == ["rate = 2.0 (1 to 2 runs a point; 1 left out)", "rate = 1.0 (2 runs a point)"]


def test_only_seeds_are_averaged():
    table, ax = sweep(variant=["a", "b"], every=[None, 2], seed=[0]), Figure().subplots()
    assert legend_of(lab.plots.mean_curve(table, "loss", ax))[0] == "variant = a, every = auto"
    assert lab.plots.mean_final(table[:2], "loss", Figure().subplots(), against="every").get_legend() is None
    for wrong, options, message in [
        (table, {"by": "variant"}, "different values of every"),
        (pd.concat([table, table]), {}, "with the same seed"),
        (table, {"by": "varient"}, "by must name a column"),
        (table[:0], {}, "no finished run"),
    ]:
        with pytest.raises(ValueError, match=message):
            lab.plots.mean_curve(wrong, "loss", ax, **options)
