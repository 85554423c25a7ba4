import base64
import io

import nbformat
from PIL import Image

from tools import notebooks


def test_cleaning_keeps_a_panels_picture_and_drops_what_needs_a_kernel():
    png = io.BytesIO()
    Image.new("RGBA", (4, 3), "red").save(png, "PNG")
    widget = {notebooks.WIDGET_VIEW: {"model_id": "1"}, "text/plain": "a widget"}
    bundles = [widget, widget | {"image/png": base64.b64encode(png.getvalue()).decode()}]
    cell = nbformat.v4.new_code_cell(outputs=[nbformat.v4.new_output("display_data", each) for each in bundles])
    notebook = nbformat.v4.new_notebook(cells=[cell], metadata={"widgets": {}})
    notebooks.clean(notebook)
    assert [sorted(output.data) for output in cell.outputs] == [["image/png", "text/plain"]]
    assert Image.open(io.BytesIO(*notebooks.pictures(notebook))).convert("RGB").getpixel((3, 2)) == (255, 0, 0)
    assert "widgets" not in notebook.metadata
