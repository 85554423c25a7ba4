"""Execute notebooks and store them ready to commit: pictures kept and made small, widgets and timings gone.

python tools/notebooks.py [NOTEBOOK ...] [--pictures FOLDER] [--no-execute]

A line under the title says on which device the saved outputs were made. A cell that is tagged "no-saved-output" is
stored without its output, and one that is tagged "checks" is stored collapsed. That one comes last and holds the
test suite's assertions under `if "PYTEST_VERSION" in os.environ:`, so that they never interrupt a reader's edits.
"""

import argparse
import base64
import io
import sys
import tempfile
import time
from pathlib import Path

import nbformat
from nbclient import NotebookClient
from nbclient.exceptions import CellExecutionError
from PIL import Image

from workbench._files import replacing
from workbench.device import Device, resolve

NOTEBOOKS = Path(__file__).resolve().parent.parent / "notebooks"
WIDGET_VIEW = "application/vnd.jupyter.widget-view+json"
DEVICE_NOTE = "*The saved outputs were made on {}. Run the notebook to get your own.*"
METADATA = {
    "kernelspec": {"display_name": "Python 3 (ipykernel)", "language": "python", "name": "python3"},
    "language_info": {"name": "python"},
}


def execute(notebook: nbformat.NotebookNode) -> None:
    """In an empty folder, so that no stored run is reused and none is left behind."""
    with tempfile.TemporaryDirectory() as folder:
        client = NotebookClient(notebook, timeout=1800, kernel_name="python3", resources={"metadata": {"path": folder}})
        client.execute()
    name_the_device(notebook, resolve("auto"))


def name_the_device(notebook: nbformat.NotebookNode, device: Device) -> None:
    first = next(cell for cell in notebook.cells if cell.cell_type == "markdown")
    title, _, text = first.source.partition("\n")
    paragraphs = [each for each in text.strip("\n").split("\n\n") if not each.startswith(DEVICE_NOTE.partition("{")[0])]
    where = f"a GPU ({device.model})" if device.is_gpu else f"a CPU ({device.model}), with no GPU"
    first.source = "\n\n".join(filter(None, [title, DEVICE_NOTE.format(where), *paragraphs]))


def clean(notebook: nbformat.NotebookNode) -> None:
    notebook.metadata = nbformat.from_dict(METADATA)
    for cell in notebook.cells:
        tags = cell.metadata.get("tags", [])
        cell.metadata = nbformat.from_dict({"tags": tags} if tags else {})
        if cell.cell_type != "code":
            continue
        if "checks" in tags:
            cell.metadata["jupyter"] = {"source_hidden": True}
        cell.outputs = [] if "no-saved-output" in tags else list(filter(_shows_without_a_kernel, cell.outputs))
        for output in cell.outputs:
            data = output.get("data", {})
            data.pop(WIDGET_VIEW, None)
            if "image/png" in data:
                data["image/png"] = base64.b64encode(_small(base64.b64decode(data["image/png"]))).decode()
                output.metadata["needs_background"] = "light"  # which `workbench lab` adapts to the dark theme


def _shows_without_a_kernel(output: nbformat.NotebookNode) -> bool:
    if "data" not in output:
        return True
    # The notice that a cell is compiling leaves an empty output behind.
    return "image/png" in output.data if WIDGET_VIEW in output.data else bool(output.data)


def _small(png: bytes) -> bytes:
    """A palette of 256 colours takes a third of the room, and a plot looks the same."""
    picture = Image.open(io.BytesIO(png))
    if picture.mode == "P":
        return png
    opaque = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA")).convert("RGB")
    smaller = io.BytesIO()
    opaque.quantize(256, Image.Quantize.MAXCOVERAGE, dither=Image.Dither.NONE).save(smaller, "PNG", optimize=True)
    return smaller.getvalue()


def pictures(notebook: nbformat.NotebookNode) -> list[bytes]:
    bundles = [output.get("data", {}) for cell in notebook.cells for output in cell.get("outputs", [])]
    return [base64.b64decode(bundle["image/png"]) for bundle in bundles if "image/png" in bundle]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("notebooks", nargs="*", type=Path, default=sorted(NOTEBOOKS.glob("*.ipynb")))
    parser.add_argument("--pictures", type=Path, metavar="FOLDER", help="also write each picture there")
    parser.add_argument("--no-execute", action="store_true", help="only clean what was saved from JupyterLab")
    options = parser.parse_args()
    failures = 0
    for path in options.notebooks:
        began = time.monotonic()
        notebook = nbformat.read(path, as_version=4)
        try:
            if not options.no_execute:
                execute(notebook)
        except CellExecutionError as error:
            print(f"{path} failed, and is left as it was:\n{error}", file=sys.stderr)
            failures += 1
            continue
        clean(notebook)
        with replacing(path) as temporary:
            nbformat.write(notebook, temporary)
        found = pictures(notebook)
        for number, png in enumerate(found if options.pictures else [], 1):
            with replacing(options.pictures / f"{path.stem}-{number}.png") as temporary:
                temporary.write_bytes(png)
        print(f"{path}: {time.monotonic() - began:.0f} s, {len(found)} pictures, {path.stat().st_size // 1000} kB")
        for output in (output for cell in notebook.cells for output in cell.get("outputs", [])):
            if output.get("name") == "stderr":
                print(f"  it keeps this warning: {output.text.strip()[:300]}", file=sys.stderr)
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
