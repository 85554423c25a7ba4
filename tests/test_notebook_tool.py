import base64
import io
import re

import nbformat
import pytest
from PIL import Image

from tools import notebooks
from workbench import Device


def test_cleaning_keeps_a_panels_picture_and_drops_what_needs_a_kernel():
    png = io.BytesIO()
    Image.new("RGBA", (4, 3), "red").save(png, "PNG")
    widget = {notebooks.WIDGET_VIEW: {"model_id": "1"}, "text/plain": "a widget"}
    bundles = [{}, widget, widget | {"image/png": base64.b64encode(png.getvalue()).decode()}]
    cell = nbformat.v4.new_code_cell(outputs=[nbformat.v4.new_output("display_data", each) for each in bundles])
    notebook = nbformat.v4.new_notebook(cells=[cell], metadata={"widgets": {}})
    notebooks.clean(notebook)
    assert [sorted(output.data) for output in cell.outputs] == [["image/png", "text/plain"]]
    assert Image.open(io.BytesIO(*notebooks.pictures(notebook))).convert("RGB").getpixel((3, 2)) == (255, 0, 0)
    assert "widgets" not in notebook.metadata


@pytest.mark.parametrize("path", sorted(notebooks.NOTEBOOKS.glob("*.ipynb")), ids=lambda path: path.stem)
def test_a_committed_notebook_reads_well_unopened_and_opens_with_no_question(path):
    notebook, advice = nbformat.read(path, as_version=4), f"run: python tools/notebooks.py {path}"
    assert notebook.metadata.get("kernelspec", {}).get("name") == "python3", advice
    assert notebooks.pictures(notebook), advice
    assert notebooks.WIDGET_VIEW not in path.read_text(encoding="utf-8"), advice


def test_the_device_is_named_once_under_the_title_and_checks_are_collapsed():
    output = nbformat.v4.new_output("stream", text="cuda:0 (somebody else's)")
    checks = nbformat.v4.new_code_cell(outputs=[output], metadata={"tags": ["checks", "no-saved-output"]})
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_markdown_cell("# Title\n\nText."), checks])
    for device in (Device("cpu", "Old Chip", 0, 1), Device("cuda:0", "New Card", 0, 1)):
        notebooks.name_the_device(notebook, device)
    notebooks.clean(notebook)
    assert notebook.cells[0].source == f"# Title\n\n{notebooks.DEVICE_NOTE.format('a GPU (New Card)')}\n\nText."
    assert (checks.outputs, checks.metadata["jupyter"]) == ([], {"source_hidden": True})


def test_the_course_lists_every_notebook_once_and_each_leads_to_the_next():
    def links_at_the_end(name):
        cells = nbformat.read(notebooks.NOTEBOOKS / name, as_version=4).cells
        return re.findall(r"\((\w+\.ipynb)\)", [cell for cell in cells if cell.cell_type == "markdown"][-1].source)

    start, *others = sorted(path.name for path in notebooks.NOTEBOOKS.glob("*.ipynb"))
    course = links_at_the_end(start)
    assert sorted(course) == others
    assert [links_at_the_end(name)[-1] for name in course] == [*course[1:], start]
