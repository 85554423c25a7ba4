"""The sampling notebook's sliders, in a real browser."""

import nbformat
import pytest

from tests.jupyterlab import Notebook, chromium, serving
from tests.lab.samples import wait_until

pytest.importorskip("playwright.sync_api")


@pytest.mark.slow
def test_dragging_top_k_back_to_off_restores_the_uncut_picture(tmp_path, pytestconfig):
    cells = nbformat.read(pytestconfig.rootpath / "notebooks" / "06_sampling.ipynb", as_version=4).cells
    code = [cell.source for cell in cells if cell.cell_type == "code"]
    # An untrained model serves as well.
    untrained = code[0].replace("range(6)", "range(0)")
    with chromium() as browser, serving(tmp_path, tmp_path / ".home") as server:
        notebook = Notebook(browser, server, "sliders.ipynb", ["\n".join([untrained, *code[1:3]])], height=2600)
        notebook.command("notebook:run-all-cells")
        picture = notebook.page.locator("img.widget-image")
        slider = notebook.page.locator(".widget-slider", has_text="top_k")
        uncut = picture.screenshot()

        def drag_to(fraction):
            track = slider.locator(".noUi-base").bounding_box()
            slider.locator(".noUi-handle").hover()
            notebook.page.mouse.down()
            notebook.page.mouse.move(track["x"] + fraction * track["width"], track["y"], steps=5)
            notebook.page.mouse.up()

        drag_to(0.1)
        wait_until(lambda: picture.screenshot() != uncut)
        drag_to(1.1)
        wait_until(lambda: picture.screenshot() == uncut)
