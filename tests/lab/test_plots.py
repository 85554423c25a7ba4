import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.figure import Figure

from workbench.lab import _figures, _plot_parts, plots


@pytest.fixture
def ax():
    return Figure().subplots()


@pytest.mark.parametrize("spikes", [[[2, 7], [4, 1]], pd.DataFrame({"neuron": [7, 1], "step": [2, 4]})])
def test_a_raster_has_a_dot_for_each_spike(ax, spikes):
    assert plots.raster(spikes, ax, step_ms=0.5).lines[0].get_xydata().tolist() == [[1, 7], [2, 1]]
    assert ax.get_xlabel() == "time (ms)"


def test_a_lone_spike_shows_among_a_million(ax):
    busy = np.random.default_rng(0).integers([10_000, 50], size=(1_000_000, 2))
    [image] = plots.raster(np.vstack([busy, [[5000, 99]]]), ax).images
    ink = image.get_array()[..., 3]
    assert ink[:50].all() and np.count_nonzero(ink[50:]) == 1 and ink[99].max() >= 0.15


def test_a_loss_curve_joins_values_that_come_now_and_then(ax):
    plots.loss_curve({"step": [1, 2, 3], "loss": [3, 2, 1], "validation_loss": [4, np.nan, 2]}, ax)
    assert [line.get_label() for line in ax.lines] == ["training", "validation"]
    assert ax.lines[1].get_xydata().tolist() == [[1, 4], [3, 2]]


def test_a_hash_rate_takes_a_fitting_unit(ax):
    plots.hash_rate({"seconds": [1, 2], "hashes_per_s": [2e6, 4e6]}, ax)
    assert ax.get_ylabel() == "hash rate (MH/s)" and ax.lines[0].get_ydata().tolist() == [2, 4]


@pytest.mark.parametrize("plot", [plots.raster, plots.loss_curve, plots.hash_rate])
def test_no_data_is_an_empty_plot_and_wrong_data_is_explained(plot, ax):
    assert plot([], ax) is ax
    with pytest.raises(ValueError, match=r"must have a column.*but has \['other'\]"):
        plot({"other": [1]}, ax)


@given(st.integers(1, 30_000), st.integers(0, 99))
def test_thinning_keeps_the_ends_and_the_extremes(length, seed):
    y = np.random.default_rng(seed).normal(size=length)
    kept_x, kept_y = _plot_parts.thinned(np.arange(length), y)
    assert {0, length - 1, y.argmin(), y.argmax()} <= set(kept_x)
    assert len(kept_x) <= 2002 and (kept_y == y[kept_x]).all()


@pytest.mark.parametrize("rows", [[{"word": "a"}], [{"y": 1}], [{"x": 0, "y": np.inf}], [{"x": 0, "y": 1}, {"y": "a"}]])
def test_the_plain_figure_copes_with_any_rows(rows):
    assert _figures.render(_figures.plain_drawing({}), pd.DataFrame(rows), {}).startswith(b"\x89PNG")


def test_a_first_column_of_text_is_not_the_x_axis(ax):
    plots.loss_curve({"phase": ["warm-up", None], "loss": [3, 2]}, ax)
    assert ax.lines[0].get_xydata().tolist() == [[0, 3], [1, 2]]
