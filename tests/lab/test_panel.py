import shutil
import threading
import time
import warnings
from pathlib import Path

import ipywidgets as widgets
import numpy as np
import pytest
from matplotlib.figure import Figure

from tests.lab.samples import PATIENCE_S, decay, endless, fragile, wait_until
from tests.lab.test_parameters import Mode, everything
from workbench import lab, tensor
from workbench._compile_notice import compiling
from workbench.lab._widgets import job
from workbench.lab._widgets.cells import Origin


def inside(widget):
    yield widget
    for child in getattr(widget, "children", ()):
        yield from inside(child)


def named(box, description):
    [found] = [each for each in inside(box) if getattr(each, "description", None) == description]
    return found


def text_of(box):
    return " ".join(each.value for each in inside(box) if isinstance(each, widgets.HTML)).partition("</style>")[2]


def picture_of(box):
    return bytes(next(each.value for each in inside(box) if isinstance(each, widgets.Image)))


def test_each_parameter_gets_a_fitting_control():
    panel = lab.panel(everything)
    assert {name: type(named(panel, name)).__name__ for name in panel.params} == {
        **{"flag": "Checkbox", "text": "Combobox"},
        **dict.fromkeys(("kind", "mode", "device"), "Dropdown"),
        **dict.fromkeys(("count", "rate", "plain", "size", "note", "layers"), "Text"),
    }
    for name, value in {"size": "1e3", "layers": "(4, 5)", "text": "a.txt"}.items():
        named(panel, name).value = value
    named(panel, "mode").label = "EXACT"
    assert [panel.params[name] for name in ("size", "layers", "text")] == [1000, (4, 5), Path("a.txt")]
    assert panel.params["mode"] is Mode.EXACT


def test_controls_give_back_exactly_what_they_were_given():
    given = {"count": 2**60 + 1, "rate": 12.3456789, "device": "cuda:7", "layers": [1, (2, "3")]}
    assert given.items() <= lab.panel(everything, given).params.items()
    panel = lab.panel(everything)
    panel.params = given
    assert given.items() <= panel.params.items()


def test_a_file_box_suggests_what_is_in_the_folder():
    Path("texts").mkdir()
    Path("texts/a.txt").touch()
    box = named(lab.panel(everything), "text")
    assert box.options == ("texts/",)
    box.value = "texts/"
    assert box.options == ("texts/a.txt",)


def test_start_runs_with_the_controls_values():
    panel = lab.panel(decay, {"steps": 3})
    named(panel, "rate").value = "0.5"
    named(panel, "Start").click()
    run = panel.wait(PATIENCE_S)
    assert (run.status, run.params, len(run.metrics)) == ("finished", {"rate": 0.5, "steps": 3, "seed": 0}, 3)
    assert picture_of(panel) == (run.path / "figure.png").read_bytes()
    assert "Finished" in text_of(panel) and not named(panel, "Start").disabled


def test_the_picture_moves_and_stop_closes_the_generator():
    closed = threading.Event()

    def tidy():
        try:
            yield from endless()
        finally:
            closed.set()

    panel = lab.panel(tidy)
    panel.start()
    panel.start()
    first = wait_until(lambda: picture_of(panel))
    wait_until(lambda: picture_of(panel) != first)
    named(panel, "Stop").click()
    assert panel.wait(PATIENCE_S).status == "stopped" and closed.is_set()
    assert len(lab.runs()) == 1


def test_a_new_panel_stops_the_job_that_it_replaces(no_pictures):
    panel = lab.panel(endless)
    panel.start()
    lab.panel(decay)
    with pytest.raises(TimeoutError):
        panel.wait(0.3)
    lab.panel(endless)
    assert panel.wait(PATIENCE_S).status == "stopped"


def test_in_jupyter_a_panel_replaces_only_those_of_its_own_cells_earlier_runs():
    earlier = Origin("decay", cell="a", execution="1")
    assert Origin("renamed", "a", "2").replaces(earlier)
    assert not Origin("decay", "b", "2").replaces(earlier)
    assert not Origin("decay", "a", "1").replaces(earlier)


def test_a_failure_shows_in_the_panel_and_is_raised_by_wait(no_pictures):
    panel = lab.panel(fragile)
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        panel.wait(PATIENCE_S)
    assert "Failed" in text_of(panel) and "1 / x" in text_of(panel)
    panel.params = {"x": 1}
    panel.start()
    assert panel.wait(PATIENCE_S).status == "finished" and "ZeroDivisionError" not in text_of(panel)


def test_a_mistyped_value_shows_and_starts_nothing():
    panel = lab.panel(everything)
    named(panel, "size").value = "many"
    named(panel, "Start").click()
    assert "wb-problem" in text_of(panel) and lab.runs().empty
    named(panel, "size").value = "3"
    assert "size must be a whole number" not in text_of(panel)


def test_a_mistyped_path_says_where_it_was_looked_for_until_it_is_corrected(no_pictures):
    def read(text: Path):
        yield {"length": len(text.read_text())}

    panel = lab.panel(read, {"text": "mistyped.txt"})
    with pytest.raises(RuntimeError, match="FileNotFoundError"):
        panel.wait(PATIENCE_S)
    assert f"Relative paths start in {Path.cwd()}" in text_of(panel)
    named(panel, "text").value = "right.txt"
    assert "FileNotFoundError" not in text_of(panel)


@tensor.elementwise
def never_ends(x):
    while x == x:
        x = -x
    return x


@pytest.mark.parametrize("loop", ["Python", "compiled"])
def test_stop_now_ends_a_step_that_has_no_end(no_pictures, monkeypatch, loop):
    def stuck():
        never_ends(np.full(1 << 20, np.nan, np.float32))
        yield {"step": 0, "state": lab.Artifact("state", Path.touch, at_end=True)}
        while loop == "Python":
            time.sleep(0.01)
        never_ends(np.ones(1 << 20, np.float32))

    monkeypatch.setattr(job, "_PATIENCE_S", PATIENCE_S)
    panel = lab.panel(stuck)
    stop = named(panel, "Stop")
    panel.start()
    wait_until(lambda: "1 row" in text_of(panel) and panel._job.recording.is_in_a_step)
    stop.click()
    stop.click()
    with pytest.raises(TimeoutError):
        panel.wait(0.5)
    monkeypatch.setattr(job, "_PATIENCE_S", 0)
    wait_until(lambda: stop.description == "Stop now" and not stop.disabled)
    stop.click()
    run = panel.wait(PATIENCE_S)
    assert (run.status, len(run.metrics), stop.description) == ("stopped", 1, "Stop")
    assert not (run.path / "state").exists()


def test_compiling_and_messages_show_as_a_status(no_pictures):
    may_go_on = threading.Event()

    def building():
        lab.status("building the network")
        with compiling():
            may_go_on.wait(PATIENCE_S)
        yield {"one": 1}

    panel = lab.panel(building)
    panel.start()
    wait_until(lambda: "Compiling" in text_of(panel) and "building the network" in text_of(panel))
    may_go_on.set()
    assert panel.wait(PATIENCE_S).metrics["one"].tolist() == [1]


def test_a_users_text_stays_text():
    def marked_up():
        """<b>bold</b>"""
        yield {"step": 0, r"$\nonsense$ <i>": 1.0, "sample": "<script>alert(1)</script>"}

    panel = lab.panel(marked_up)
    panel.wait(PATIENCE_S)
    assert "&lt;script&gt;" in text_of(panel)
    assert not any(tag in text_of(panel) for tag in ("<b>", "<i>", "<script>"))


@pytest.mark.slow
def test_a_million_rows_are_all_stored_and_few_are_drawn():
    drawn = []

    def draw(figure, metrics, latest):
        drawn.append(lab.plots.loss_curve(metrics, figure.subplots()).lines[0].get_ydata())

    @lab.experiment(figure=draw)
    def many():
        for step in range(1_000_000):
            yield {"step": step, "loss": 9 if step == 654_321 else step % 7}

    metrics = lab.panel(many).wait(5 * PATIENCE_S).metrics
    assert len(metrics) == 1_000_000 and metrics["step"].diff()[1:].eq(1).all()
    assert len(drawn) > 2 and max(map(len, drawn)) <= 2002 and drawn[-1].max() == 9


class TestBrowser:
    @pytest.fixture(autouse=True)
    def some_runs(self, no_pictures):
        lab.sweep(fragile, {"x": [0]})
        lab.sweep(decay, {"rate": [0.1, 0.2, 0.3], "steps": 9})

    @pytest.mark.parametrize(
        ("text", "rates"),
        [("", [0.3, 0.2, 0.1]), ("rate=0.2", [0.2]), ("rate > 0.1, loss>0.1", [0.2]), ("rate>1", [])],
    )
    def test_it_filters_by_parameters_and_last_values(self, text, rates):
        browser = lab.browser()
        named(browser, "filter").value = text
        assert [run.params["rate"] for run in browser.selected] == rates

    def test_it_filters_by_experiment_and_status(self):
        browser = lab.browser()
        named(browser, "status").value = "failed"
        assert browser.selected == []
        named(browser, "experiment").value = "fragile"
        assert [run.experiment for run in browser.selected] == ["fragile"]

    def test_a_mistyped_filter_gives_the_choices(self):
        browser = lab.browser()
        named(browser, "filter").value = "rat<1"
        assert "choose from step, loss, rate" in text_of(browser)

    def test_a_filter_that_finds_nothing_says_so_until_it_is_changed(self):
        def flagged(noisy: bool = False):
            yield {"step": 0}

        lab.sweep(flagged, {"noisy": [False, True]})
        browser = lab.browser()
        for text, wanted in {"noisy=1": [True], "noisy=no": [False], "noisy!=True": [False], "noisy=2": []}.items():
            named(browser, "filter").value = text
            assert [run.params["noisy"] for run in browser.selected] == wanted
        named(browser, "log scale").value = True
        assert "No run matches noisy=2; noisy is True, False" in text_of(browser)

    def test_a_deleted_run_leaves_the_list(self):
        browser = lab.browser()
        shutil.rmtree(browser.selected[0].path)
        named(browser, "log scale").value = True
        assert len(browser.selected) == 2 and "wb-problem" not in text_of(browser)

    def test_it_overlays_curves_named_by_what_differs(self, monkeypatch):
        figure = Figure()
        monkeypatch.setattr(lab._figures, "render", lambda draw, *rest: draw(figure) or b"")
        lab.browser()
        assert [line.get_label() for line in figure.axes[0].lines] == ["#3  rate=0.3", "#2  rate=0.2", "#1  rate=0.1"]

    def test_it_loads_parameters_into_a_given_panel_or_a_new_one(self):
        panel = lab.panel(decay)
        named(lab.browser(panel=panel), "Load into a panel").click()
        assert panel.params == {"rate": 0.3, "steps": 9, "seed": 0}
        browser = lab.browser()
        named(browser, "Load into a panel").click()
        assert named(browser, "rate").value == "0.3"

    def test_refresh_finds_new_runs_and_names_damaged_ones(self):
        browser = lab.browser("later")
        assert "No runs" in text_of(browser)
        damaged, _ = lab.sweep(decay, {"seed": [0, 1]}, directory="later")["path"]
        Path(damaged, "run.json").write_text("{")
        named(browser, "Refresh").click()
        assert len(browser.selected) == 1 and "is damaged" in text_of(browser)

    @pytest.mark.filterwarnings("error")
    def test_damaged_rows_are_named_for_as_long_as_their_run_is_selected(self):
        Path(lab.latest().path, "metrics.jsonl").write_text('{"step": 0, "loss": 1.0}\n')
        browser = lab.browser()
        assert "Run #3 is not drawn" in text_of(browser)
        named(browser, "log scale").value = True
        assert "holds 1 rows, but the run wrote 9" in text_of(browser)
        named(browser, "filter").value = "rate<0.3"
        assert "holds 1 rows" not in text_of(browser)

    def test_it_leaves_other_threads_warnings_alone(self, monkeypatch):
        job = threading.Thread(target=warnings.warn, args=["from a running job"])
        monkeypatch.setattr(lab._figures, "render", lambda *_: job.start() or job.join() or b"")
        with pytest.warns(match="from a running job"):
            assert "from a running job" not in text_of(lab.browser())

    @pytest.mark.filterwarnings("error")
    @pytest.mark.parametrize("values", [[0, -1], [False, False], [float("nan"), float("inf")]])
    def test_it_says_when_a_log_scale_has_nothing_to_show(self, monkeypatch, values):
        def reward():
            yield from ({"step": step, "reward": value} for step, value in enumerate(values))

        lab.run(reward, progress=False, figures=False)
        browser, figure = lab.browser(), Figure()
        monkeypatch.setattr(lab._figures, "render", lambda draw, *rest: draw(figure) or b"")
        named(browser, "log scale").value = True
        assert "reward has no values above zero" in text_of(browser) and figure.axes[0].get_yscale() == "linear"
