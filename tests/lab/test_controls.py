"""The value that a user gave is the value that runs, is stored and loads again."""

import enum
import json
import math
import shutil
from pathlib import Path
from typing import Annotated, Literal

import ipywidgets as widgets
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.lab.samples import PATIENCE_S, counting, decay, wait_until
from tests.lab.test_panel import inside, named, text_of
from workbench import lab
from workbench.lab._widgets.slider import Scale

pytestmark = pytest.mark.usefixtures("no_pictures")


class Own:
    def __init__(self, size):
        self.size = size


class Colour(enum.Enum):
    RED = 1


def loose(lr=1, flag=False, word="a", anything=None):
    yield {"step": 0}


def slid(
    rate: Annotated[float, lab.Range(0, 1)] = 0.999,
    span: Annotated[tuple, lab.Range(0, 1)] = (0, 1),
    size: Annotated[int, lab.Range(10, 1000, log=True)] = 123,
    variant: Literal["a", "b"] | Own = "a",
):
    yield {"step": 0}


def sliders(panel):
    return [each for each in inside(panel) if isinstance(each, widgets.IntSlider | widgets.IntRangeSlider)]


def loaded_into(panel):
    browser = lab.browser(panel=panel)
    named(browser, "Load into a panel").click()
    return text_of(browser)


@pytest.mark.parametrize(
    "params",
    [
        {"lr": 0.5, "flag": 2, "word": "two\r\nlines"},
        {"lr": math.inf, "flag": None, "word": 7},
        {"anything": ((1, 2), [3], {4: "5"})},
        {"anything": np.linspace(0, 1, 50, dtype=np.float32).reshape(5, 10)},
        {"anything": Path("a b.txt")},
        {"anything": "[1]"},
    ],
)
def test_a_stored_run_loads_into_a_panel_exactly(params):
    lab.run(loose, params)
    panel = lab.panel(loose)
    assert "Loaded all" in loaded_into(panel)
    assert {name: repr(panel.params[name]) for name in params} == {name: repr(each) for name, each in params.items()}


@pytest.mark.parametrize("make", [lambda: np.arange(5000), lambda: Own(3), lambda: Colour.RED])
def test_a_value_that_was_only_described_is_kept_if_it_is_there_and_otherwise_refused(make):
    lab.run(loose, {"anything": make(), "lr": 2})
    panel = lab.panel(loose)
    assert "only a description of anything" in loaded_into(panel)
    assert (panel.params["anything"], panel.params["lr"]) == (None, 2)
    assert "Loaded all" in loaded_into(lab.panel(loose, {"anything": make()}))


def test_the_browser_follows_a_panel_that_was_made_again():
    lab.run(decay, {"rate": 0.7})
    browser = lab.browser(panel=lab.panel(decay))
    newer = lab.panel(decay)
    named(browser, "Load into a panel").click()
    assert newer.params["rate"] == 0.7


@pytest.mark.parametrize(("text", "value"), [("1e1", 10), ("1,000,000", 10**6), (str(2**64 - 1), 2**64 - 1)])
def test_a_typed_whole_number_keeps_its_meaning(text, value):
    panel = lab.panel(decay)
    named(panel, "steps").value = text
    assert panel.params["steps"] == value
    named(panel, "steps").value = "2.9"
    assert "steps must be a whole number" in text_of(panel)


def test_a_slider_changes_only_the_number_whose_handle_moved():
    panel = lab.panel(slid, {"span": (0.12345, 1)})
    rate, span, size = sliders(panel)
    assert (rate.value, span.value, panel.params["rate"], panel.params["size"]) == (100, (12, 100), 0.999, 123)
    rate.value, span.value, size.value = 30, (12, 70), size.max // 2
    assert panel.params == {"rate": 0.3, "span": (0.12345, 0.7), "size": 100, "variant": "a"}
    named(panel, "rate").value = "7.125"
    assert (rate.value, panel.params["rate"]) == (100, 7.125)


@given(st.floats(-1e3, 1e3), st.floats(1e-3, 1e3), st.floats(0, 1))
def test_every_position_has_its_own_value_within_the_range(low, length, share):
    scale = Scale(lab.Range(low, low + length), is_whole=False)
    position = round(share * scale.last)
    assert low <= scale.value_at(position) <= low + length
    assert abs(scale.position_near(scale.value_at(position)) - position) <= (position == scale.last)


def test_an_object_of_the_declared_class_joins_the_choices():
    own = Own(3)
    panel = lab.panel(slid, {"variant": own})
    assert panel.params["variant"] is own and len(named(panel, "variant").options) == 3
    with pytest.raises(ValueError, match="one of a, b"):
        panel.params = {"variant": "c"}


def test_a_changed_control_says_that_the_run_is_not_of_its_value():
    panel = lab.panel(decay)
    panel.wait(PATIENCE_S)
    named(panel, "rate").value = "0.2"
    assert "the run below has rate = 0.1" in text_of(panel)
    named(panel, "rate").value = "0.10"
    assert "Not applied" not in text_of(panel)


def test_continue_takes_the_stored_values_and_those_changed_since():
    panel = lab.panel(counting, {"pause_s": 0.02})
    assert named(panel, "Continue").layout.display == "none"
    panel.start()
    wait_until(lambda: "0 rows" not in text_of(panel) and " stored in" in text_of(panel))
    panel.stop()
    rows = len(panel.wait(PATIENCE_S).metrics)

    after_a_restart = lab.panel(counting)
    assert named(after_a_restart, "Continue").layout.display is None
    named(after_a_restart, "to").value = str(rows + 2)
    named(after_a_restart, "Continue").click()
    run = after_a_restart.wait(PATIENCE_S)
    assert run.metrics["count"].tolist() == [*range(1, rows + 3)]
    assert run.params == after_a_restart.params == {"to": rows + 2, "pause_s": 0.02, "every_s": 30}


def test_tiles_show_labels_and_no_nan():
    @lab.experiment(labels={"cv": "irregularity (CV)", "hidden": None})
    def labelled():
        yield {"seed": 20240101, "cv": math.nan, "hidden": 77}

    panel = lab.panel(labelled)
    assert panel.wait(PATIENCE_S).metrics["hidden"].tolist() == [77]
    assert "irregularity (CV)" in text_of(panel) and "20,240,101" in text_of(panel)
    assert not any(word in text_of(panel) for word in (">nan<", "hidden"))


def limited(limit: int | None = None, shape=(1, 2), seed: int = 0, note: str = ""):
    yield {"loss": 1 / (limit or 1) if limit != 1 else 1 / 0}


@pytest.mark.parametrize(
    ("text", "limits"),
    [
        ("limit>8", [9]),
        ("limit<8", [1]),
        ("limit=auto", [None]),
        ("limit!=auto", [9, 1]),
        ("failed", [1]),
        ("status=finished shape=(1, 2)", [9, None]),
        ("note='two words' limit<1,000", [9, 1]),
    ],
)
def test_the_filter_understands_what_the_controls_show(text, limits):
    lab.sweep(limited, {"limit": [None, 1, 9], "note": "two words"})
    browser = lab.browser()
    named(browser, "filter").value = text
    assert [run.params["limit"] for run in browser.selected] == limits


def test_the_list_tells_runs_apart_and_shows_parameters_first():
    notes = [f"{'a long common start ' * 5}{end}" for end in ("one", "two")]
    lab.sweep(limited, {"seed": [20240101, 20240102], "note": notes})
    [listing] = [each for each in inside(lab.browser()) if isinstance(each, widgets.SelectMultiple)]
    first, *_ = lines = [line.replace("\N{ZERO WIDTH SPACE}", "") for line, _ in listing.options]
    assert len({line.partition("finished")[2] for line in lines}) == 4
    assert first.index("seed=20240102") < first.index("start two") < first.index("loss")
    assert "In every run listed: limit=auto shape=[1, 2]" in text_of(lab.browser())


def test_continue_takes_a_finished_run_further():
    panel = lab.panel(counting, {"to": 2})
    panel.wait(PATIENCE_S)
    assert named(panel, "Continue").layout.display is None
    named(panel, "Continue").click()
    assert "raise the parameter that sets its length" in text_of(panel)
    named(panel, "to").value = "3"
    named(panel, "Continue").click()
    assert panel.wait(PATIENCE_S).metrics["count"].tolist() == [1, 2, 3]
    assert "continued after count 2 (to 2 -&gt; 3)" in text_of(panel)


def test_continue_with_no_step_left_is_refused_and_offered_again():
    panel = lab.panel(counting, {"to": 2})
    panel.wait(PATIENCE_S)
    panel.params = {"pause_s": 0}
    panel.resume()
    with pytest.raises(RuntimeError, match="no step left"):
        panel.wait(PATIENCE_S)
    panel.params = {"to": 3}
    named(panel, "Continue").click()
    assert panel.wait(PATIENCE_S).continued[0]["changed"] == {"to": (2, 3), "pause_s": (0.01, 0)}


def test_a_start_that_fails_does_not_take_continue_away():
    panel = lab.panel(counting, {"to": 2})
    panel.wait(PATIENCE_S)
    panel.params = {"pause_s": -1}
    panel.start()
    with pytest.raises(RuntimeError, match="ValueError"):
        panel.wait(PATIENCE_S)
    assert named(panel, "Continue").layout.display is None


def test_a_deleted_run_is_no_longer_offered():
    panel = lab.panel(counting, {"to": 2})
    shutil.rmtree(panel.wait(PATIENCE_S).path)
    named(panel, "Continue").click()
    assert "moved or deleted" in text_of(panel) and named(panel, "Continue").layout.display == "none"


def test_a_run_of_version_1_loads_by_its_defaults():
    def shaped(shape=(1, 2), weights=np.zeros(2), colour=Colour.RED, anything=None):  # noqa: B008
        yield {"step": 0}

    file = lab.run(shaped, {"shape": (3, 4), "weights": np.ones(2), "anything": Own(3)}).path / "run.json"
    record = json.loads(file.read_text()) | {"version": 1}
    file.write_text(json.dumps({name: record[name] for name in record.keys() - {"crc32", "param_forms"}}))
    panel = lab.panel(shaped)
    assert "left as they are: anything." in loaded_into(panel)
    assert repr([*panel.params.values()]) == repr([(3, 4), np.ones(2), Colour.RED, None])
