"""Real JupyterLab, in a real browser."""

import pytest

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


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def open_notebook(browser, tmp_path):
    with serving(tmp_path, tmp_path / ".home") as server:
        yield lambda name, cells=None: Notebook(browser, server, name, cells)


def watch_the_picture_change(notebook):
    picture = notebook.page.locator(".wb-picture").first
    expect(picture).to_be_visible()
    first = picture.screenshot()
    wait_until(lambda: picture.screenshot() != first)


def press_stop(notebook):
    notebook.button("Stop").click()
    expect(notebook.page.locator(".wb-status")).to_have_text("Stopped")


def test_start_shows_a_moving_raster_and_stop_stores_the_run(open_notebook, tmp_path):
    notebook = open_notebook("01_spiking_network.ipynb")
    notebook.run_through("lab.panel(")
    notebook.page.get_by_label("duration_s").fill("9000")
    notebook.button("Start").click()
    watch_the_picture_change(notebook)
    press_stop(notebook)
    [row] = lab.runs(tmp_path / "runs").itertuples()
    run = lab.load(row.path)
    assert (run.status, run.params["duration_s"]) == ("stopped", 9000)
    assert len(run.metrics) > 1 and (run.path / "figure.png").exists()


def test_stop_answers_during_run_all_and_spares_the_next_run(open_notebook, tmp_path):
    notebook = open_notebook("all.ipynb", [PANEL, "first = panel.wait()", "input()", "panel.start()"])
    notebook.command("notebook:run-all-cells")
    watch_the_picture_change(notebook)
    press_stop(notebook)
    notebook.page.locator(".jp-Stdin-input").press("Enter")
    expect(notebook.page.locator(".wb-status")).to_have_text("Running")
    notebook.wait_until_idle()
    watch_the_picture_change(notebook)
    assert lab.runs(tmp_path / "runs")["status"].tolist() == ["stopped", "running"]


def test_running_the_cell_again_stops_its_job_and_the_browser_reloads_it(open_notebook, tmp_path):
    notebook = open_notebook("again.ipynb", [PANEL, "lab.browser(panel=panel)"])
    notebook.run(0)
    rate = notebook.page.get_by_label("rate")
    rate.fill("0.25")
    notebook.button("Start").click()
    watch_the_picture_change(notebook)
    notebook.run(0)
    wait_until(lambda: lab.runs(tmp_path / "runs")["status"].tolist() == ["stopped"])
    expect(rate).to_have_value("0.1")
    notebook.run(1)
    notebook.button("Load into a panel").click()
    expect(rate).to_have_value("0.25")
