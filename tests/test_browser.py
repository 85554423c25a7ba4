"""Real JupyterLab, in a real browser."""

import io
import json
import shutil
from pathlib import Path

import pytest
from PIL import Image

from tests.jupyterlab import Notebook, chromium, serving
from tests.lab.samples import wait_until
from workbench import lab

expect = pytest.importorskip("playwright.sync_api").expect

pytestmark = pytest.mark.slow

PANEL = """\
from tests.lab.samples import endless
from workbench import lab
panel = lab.panel(endless)
panel"""


AWKWARD = """\
from typing import Annotated
from workbench import lab

def awkward(
    decay: Annotated[float, lab.Range(0, 1)] = 0.999,
    tiny: Annotated[float, lab.Range(0, 1)] = 1e-4,
    drive: Annotated[float, lab.Range(0, 4, step=0.25)] = 1.0,
    span: Annotated[tuple[float, float], lab.Range(0, 1)] = (0, 1),
    count: int = 3,
    seed: int = 0,
    lr=1,
):
    yield {"step": 0, "total": count * 2, "loss": 0.25}

panel = lab.panel(awkward, {"drive": 1.1})
panel"""
IMAGE_WIDGET = """\
import ipywidgets
png = (panel.wait().path / "figure.png").read_bytes()
ipywidgets.VBox([ipywidgets.Image(value=png).add_class("jp-needs-light-background")])"""
LONG_NOTE = """\
def wordy():
    yield {f"a metric with quite a long name, number {n}": n for n in range(4)}
lab.run(wordy, figures=False);"""
SCALED = "def scaled(x=1): yield dict(y=2 * x)"
COUNTING = PANEL.replace("endless", "counting")


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("work"), tmp_path_factory.mktemp("home")) as server:
        yield server


@pytest.fixture
def runs(server):
    folder = Path(server["root_dir"], "runs")
    shutil.rmtree(folder, ignore_errors=True)
    return folder


@pytest.fixture
def open_notebook(browser, server, runs):
    opened = []

    def open_notebook(name, cells=None):
        opened.append(Notebook(browser, server, name, cells, height=2000))
        return opened[-1]

    yield open_notebook
    for notebook in opened:
        notebook.page.evaluate("() => window.jupyterapp.serviceManager.sessions.shutdownAll()")
        notebook.page.close()


def records(runs):
    """Each run.json, oldest first."""
    return sorted((json.loads(path.read_text()) for path in runs.glob("2*/run.json")), key=lambda each: each["started"])


def wait_for_statuses(runs, *statuses):
    wait_until(lambda: [record["status"] for record in records(runs)] == list(statuses))


def watch_the_picture_change(notebook):
    picture = notebook.page.locator(".wb-picture").first
    expect(picture).to_be_visible()
    first = picture.screenshot()
    wait_until(lambda: picture.screenshot() != first)


def press_stop(notebook):
    notebook.button("Stop").click()
    expect(notebook.page.locator(".jp-Notebook .wb-status")).to_have_text("Stopped")


def test_start_shows_a_moving_raster_and_stop_stores_the_run(open_notebook, runs):
    notebook = open_notebook("01_spiking_network.ipynb")
    notebook.run_through("lab.panel(")
    notebook.page.get_by_label("duration_s").first.fill("9000")
    notebook.button("Start").click()
    watch_the_picture_change(notebook)
    press_stop(notebook)
    [row] = lab.runs(runs).itertuples()
    run = lab.load(row.path)
    assert (run.status, run.params["duration_s"]) == ("stopped", 9000)
    assert len(run.metrics) > 1 and (run.path / "figure.png").exists()


def test_stop_answers_during_run_all_and_spares_the_next_run(open_notebook, runs):
    notebook = open_notebook("all.ipynb", [PANEL, "first = panel.wait()", "input()", "panel.start()"])
    notebook.command("notebook:run-all-cells")
    watch_the_picture_change(notebook)
    press_stop(notebook)
    notebook.page.locator(".jp-Stdin-input").press("Enter")
    expect(notebook.page.locator(".wb-status")).to_have_text("Running")
    notebook.wait_until_idle()
    watch_the_picture_change(notebook)
    assert lab.runs(runs)["status"].tolist() == ["stopped", "running"]


def test_running_the_cell_again_stops_its_job_and_the_browser_reloads_it(open_notebook, runs):
    notebook = open_notebook("again.ipynb", [PANEL, "lab.browser(panel=panel)"])
    notebook.run(0)
    rate = notebook.page.get_by_label("rate")
    rate.fill("0.25")
    notebook.button("Start").click()
    watch_the_picture_change(notebook)
    notebook.run(0)
    wait_until(lambda: lab.runs(runs)["status"].tolist() == ["stopped"])
    expect(rate).to_have_value("0.1")
    notebook.run(1)
    notebook.button("Load into a panel").click()
    expect(rate).to_have_value("0.25")


def test_the_values_on_screen_are_those_that_run_and_those_that_load_again(open_notebook, runs):
    notebook = open_notebook("values.ipynb", [AWKWARD, "lab.browser(panel=panel)"])
    page = notebook.page
    notebook.run(0)
    page.get_by_label("count").press_sequentially(".9")
    notebook.button("Start").click()
    expect(page.locator(".wb-problem")).to_contain_text("count must be a whole number")
    for name, text in {"count": "1,000,000", "seed": "18446744073709551615", "lr": "0.5"}.items():
        page.get_by_label(name, exact=True).fill(text)
    notebook.control("span").locator(".noUi-handle").last.press("ArrowLeft")
    expect(page.get_by_label("span")).to_have_value("(0, 0.99)")
    notebook.button("Start").click()
    wait_for_statuses(runs, "finished")
    wanted = {
        "decay": 0.999,
        "tiny": 1e-4,
        "drive": 1.1,
        "span": [0, 0.99],
        "count": 10**6,
        "seed": 2**64 - 1,
        "lr": 0.5,
    }
    assert records(runs)[0]["params"] == wanted
    expect(page.locator(".wb-value")).to_have_text([f"{value:,}" for value in records(runs)[0]["last"].values()])

    notebook.control("drive").locator(".noUi-handle").press("ArrowRight")
    expect(page.get_by_label("drive")).to_have_value("1.25")
    expect(page.locator(".wb-hint")).to_contain_text("the run below has drive = 1.1.")

    notebook.run(1)
    expect(notebook.button("Load into a panel")).to_be_enabled()
    notebook.run(0)  # the browser must now load into the new panel, not the one that it was given
    expect(page.get_by_label("seed")).to_have_value("0")
    notebook.button("Load into a panel").click()
    expect(page.get_by_label("seed")).to_have_value("18446744073709551615")
    notebook.button("Start").click()
    wait_for_statuses(runs, "finished", "finished")
    assert records(runs)[1]["params"] == wanted


def test_a_running_job_always_has_a_stop_button(open_notebook, runs):
    failing_later = f"assert 'panel' not in dir()\n{PANEL}"
    notebook = open_notebook("orphans.ipynb", [failing_later, "lab.browser()", "panel.start()"])
    notebook.run(0)
    notebook.button("Start").click()
    wait_for_statuses(runs, "running")
    notebook.run(0)
    wait_for_statuses(runs, "stopped")
    # The job stops as the cell begins, and Jupyter drops whatever is queued behind a cell that then fails.
    expect(notebook.cell(0)).to_contain_text("AssertionError")
    notebook.wait_until_idle()

    notebook.run(1)
    notebook.button("Load into a panel").click()
    notebook.button("Start").click()
    wait_for_statuses(runs, "stopped", "running")
    notebook.run(1)
    wait_for_statuses(runs, "stopped", "stopped")

    notebook.run(2)  # a panel that is out of sight comes into view
    press_stop(notebook)
    wait_for_statuses(runs, "stopped", "stopped", "stopped")


def test_a_job_whose_panel_is_gone_can_be_stopped_above_the_notebook(open_notebook, runs):
    notebook = open_notebook("gone.ipynb", [PANEL, "panel.start()", "panel.wait();", "pass"])
    page, reminder = notebook.page, notebook.page.locator(".wb-reminder")

    def stop_above():
        expect(reminder.locator(".wb-status")).to_have_text("Running")
        reminder.get_by_role("button", name="Stop").click()
        wait_until(lambda: {record["status"] for record in records(runs)} == {"stopped"})
        expect(reminder).to_have_count(0)

    notebook.run_through("panel.wait")
    watch_the_picture_change(notebook)
    expect(reminder).to_have_count(0)
    notebook.reload()  # unsaved, and with a cell still running
    stop_above()

    notebook.run(0)
    expect(notebook.button("Start")).to_be_enabled()
    notebook.save()
    notebook.run_through("panel.start")
    wait_for_statuses(runs, "stopped", "running")
    notebook.reload()  # the saved panel is an earlier one, and shows the one that took its place
    expect(notebook.cell(0).locator(".wb-status")).to_have_text("Running")

    notebook.command("notebook:clear-all-cell-outputs")
    expect(reminder).to_be_visible()
    notebook.run(3)
    expect(notebook.cell(3).locator(".wb-status")).to_have_text("Running")
    expect(reminder).to_have_count(0)
    page.evaluate("() => window.jupyterapp.shell.currentWidget.model.sharedModel.deleteCell(3)")
    stop_above()


def test_start_runs_the_function_as_it_was_last_defined(open_notebook, runs):
    two_panels = f"{SCALED}\nfirst = lab.panel(scaled)\n{SCALED.replace('2 *', '5 *')}\nfirst.wait();"
    notebook = open_notebook("edit.ipynb", [SCALED, "from workbench import lab\nlab.panel(scaled)", two_panels])
    notebook.run_through("lab.panel")
    notebook.page.get_by_label("x", exact=True).fill("10")
    notebook.button("Start").click()
    expect(notebook.page.locator(".wb-value")).to_have_text("20")
    notebook.type_into(0, SCALED.replace("x=1", "x=1, more=1").replace("2 * x", "3 * x + more"))
    notebook.run(0)
    expect(notebook.page.locator(".wb-hint")).to_contain_text("The run below is of the earlier one")
    expect(notebook.page.get_by_label("more", exact=True)).to_have_value("1")
    notebook.button("Start").click()
    expect(notebook.page.locator(".wb-value")).to_have_text("31")
    notebook.run(2)
    wait_for_statuses(runs, "finished", "finished", "finished")
    assert records(runs)[2]["last"] == {"y": 2}


def test_a_run_survives_a_reload_and_continues_after_a_restart(open_notebook, runs):
    notebook = open_notebook("restart.ipynb", [COUNTING, "panel.wait()"])
    page = notebook.page
    notebook.command("notebook:run-all-cells")
    watch_the_picture_change(notebook)
    notebook.save()
    notebook.reload()
    expect(page.locator(".wb-status")).to_have_text("Running")
    watch_the_picture_change(notebook)
    press_stop(notebook)

    notebook.button("Continue").click()
    wait_until(lambda: len(records(runs)) == 2 and records(runs)[1]["artifacts"])
    notebook.restart_kernel()
    expect(page.locator(".wb-orphaned")).to_be_visible()
    expect(page.locator(".wb-status")).to_be_hidden()

    notebook.wait_until_idle()
    notebook.run(0)
    notebook.button("Continue").click()
    watch_the_picture_change(notebook)
    press_stop(notebook)
    counted = lab.latest("counting", runs).metrics["count"].tolist()
    assert counted == [*range(1, len(counted) + 1)] and len(counted) > records(runs)[0]["rows"]
    expect(page.locator(".wb-kept")).to_contain_text("continued after count")
    expect(page.locator(".wb-value")).to_have_text([f"{records(runs)[-1]['last']['count']:,}"])


def test_the_manual_and_the_command_are_in_reach_and_pictures_suit_a_dark_narrow_window(open_notebook, server):
    plot = "import matplotlib.pyplot as plt\nlab.plots.use_style()\nplt.plot([1, 2]);"
    link = "from IPython.display import Markdown\nMarkdown('[the manual](workbench-docs/lab.md)')"
    cells = [PANEL.replace("endless", "decay"), "panel.wait();", plot, IMAGE_WIDGET, LONG_NOTE, link]
    notebook = open_notebook("looks.ipynb", cells)
    page = notebook.page
    notebook.command("notebook:run-all-cells")
    pictures = page.locator(".wb-picture, .jp-RenderedImage img, .widget-image")
    expect(pictures).to_have_count(3)
    expect(notebook.cell(4)).to_contain_text("100%")
    notebook.use_dark_theme()
    page.set_viewport_size({"width": 800, "height": 2000})
    for picture in pictures.all():
        assert picture.bounding_box()["width"] >= 690
        assert Image.open(io.BytesIO(picture.screenshot())).convert("L").resize((1, 1)).getpixel((0, 0)) < 60
    assert notebook.cell(4).locator(".progress").bounding_box()["width"] > 100

    page.get_by_role("link", name="the manual").click()
    expect(page.locator(".jp-MarkdownViewer h1")).to_contain_text("The laboratory")
    notebook.command("terminal:create-new")
    page.locator(".jp-Terminal .xterm-screen").click()
    answer = Path(server["root_dir"], "version.txt")
    page.keyboard.type(f"workbench --version > {answer}\n")
    wait_until(lambda: answer.exists() and "gpu-workbench" in answer.read_text())
