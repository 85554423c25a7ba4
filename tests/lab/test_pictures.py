"""Pictures are made beside the work, and in any script."""

import io
import itertools
import os
import threading
import warnings
from concurrent.futures import Future

import matplotlib
import pytest
from matplotlib.figure import Figure

from tests.lab.samples import PATIENCE_S, decay, endless, wait_until
from tests.lab.test_panel import picture_of
from workbench import lab
from workbench.lab import _figures, _fonts, _plotter


def test_the_experiment_goes_on_while_its_picture_is_rendered(monkeypatch):
    rendering = Future()
    monkeypatch.setattr(_plotter, "render_in_worker", lambda figure: rendering)
    panel = lab.panel(endless)
    panel.start()
    wait_until(lambda: panel._job.recording.rows > 20)
    assert not picture_of(panel)
    rendering.set_result(b"a picture")
    assert wait_until(lambda: picture_of(panel)) == b"a picture"


def test_the_worker_renders_what_this_process_would_and_is_replaced_if_it_dies():
    def draw(figure, metrics, latest):
        figure.subplots().yaxis.set_major_formatter(lambda value, _: f"{value} V")

    def rendered():
        return wait_until(lambda: _plotter.render_in_worker(_figures.compose(draw, None, {}))).result(PATIENCE_S)

    with matplotlib.rc_context({"font.family": "serif"}):
        assert rendered() == _figures.render(draw, None, {})
    assert _plotter._worker().submit(os._exit, 1).exception(PATIENCE_S)
    assert rendered() == _figures.render(draw, None, {})


def test_a_figure_that_cannot_be_sent_is_rendered_here():
    @lab.experiment(figure=lambda figure, *_: setattr(figure, "lock", threading.Lock()))
    def unsendable():
        yield from endless()

    panel = lab.panel(unsendable)
    panel.start()
    assert wait_until(lambda: picture_of(panel)).startswith(b"\x89PNG")


def test_a_sweep_can_be_told_not_to_draw():
    paths = [lab.load(lab.sweep(decay, {}, figures=each)["path"][0]).path for each in (False, True)]
    assert [(path / "figure.png").exists() for path in paths] == [False, True]
    assert lab.load(paths[0])._repr_png_()[0].startswith(b"\x89PNG")


@pytest.mark.parametrize("text", ["Привет, Ελλάδα", "中文 かな 한글", "\U00013000"])
def test_no_letter_becomes_a_box(text):
    figure = Figure()
    title = figure.suptitle(lab.plots.printable(text))
    with warnings.catch_warnings(action="error"):  # Matplotlib warns of each box
        _figures.to_png(figure)
    assert title.get_text() == "".join(each if _fonts._family_with(each) else f"[U+{ord(each):04X}]" for each in text)
    assert _fonts._family_with("П") == "DejaVu Sans"


def test_ones_own_figure_has_no_boxes_for_letters_without_a_font():
    text = "Привет 中文 தமிழ் \U0010fffd"
    with matplotlib.rc_context(), warnings.catch_warnings(action="error"):
        lab.plots.use_style()
        ax = lab.plots.label(Figure().subplots(), text, text)
        lab.plots.curve(ax, [0, 1], [0, 1], label=text)
        lab.plots.legend(ax)
        ax.set_xticks([0], [lab.plots.drawable(text)])
        ax.figure.savefig(io.BytesIO())
    shown = ax.get_xticklabels()[0].get_text()
    assert shown.startswith("Привет ") and shown.endswith("[U+10FFFD]")


@pytest.mark.parametrize(
    ("text", "family", "lines"),
    [
        ("a loss\n\n  per token", None, ["a loss", "  per token"]),
        ("the loss of a model on text that it has never seen", None, ["the loss of a model", "on text that it has…"]),
        ("漢" * 12, "Some Sans", ["漢" * 10, "漢" * 2]),
        ("漢" * 12, None, ["[U+6F22]" * 2, "[U+6F22]" * 2 + "…"]),
        (" " * 30, None, [""]),
    ],
)
def test_text_is_wrapped_by_the_width_that_it_is_drawn_in(monkeypatch, text, family, lines):
    monkeypatch.setattr(_fonts, "_family_with", lambda letter: "DejaVu Sans" if letter == "…" else family)
    assert lab.plots.wrapped(text, 20, most_lines=2).split("\n") == lines


@pytest.mark.parametrize("metrics", [1, 3, 9])
@pytest.mark.parametrize("name", ["the validation loss after each step of training " * 3, "\U0010fffd" * 13])
def test_long_names_stay_inside_the_plain_figure_and_the_browsers(monkeypatch, name, metrics):
    def long_winded(note: str = ""):
        for step in range(2):
            yield {name: step} | {f"{name}{each}": 1.0 + step for each in range(metrics)}

    drawn = []
    monkeypatch.setattr(_figures, "to_png", lambda figure: drawn.append(figure) or b"")
    table = lab.sweep(long_winded, {"note": [name, name[::-1] + "!"]}, figures=False)
    lab.load(table["path"][0])._repr_png_()
    lab.browser()
    assert [len(figure.axes) for figure in drawn] == [metrics, 1]
    for figure in drawn:
        figure.draw_without_rendering()
        texts = [label for ax in figure.axes for label in (ax.xaxis.label, ax.yaxis.label, ax.get_legend()) if label]
        boxes = [text.get_window_extent() for text in texts]
        assert all(figure.bbox.contains(*corner) for box in boxes for corner in box.corners())
        assert not any(first.overlaps(second) for first, second in itertools.combinations(boxes, 2))
