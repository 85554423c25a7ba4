"""After a reader's edit, a notebook's verdicts and pictures belong to the code as it then stands."""

import nbformat
import pytest
from nbclient import NotebookClient

from tests.jupyterlab import Notebook, chromium, serving
from tools.notebooks import NOTEBOOKS

pytestmark = pytest.mark.slow


def cells_of(number, *markers):
    """For each marker, the first code cell of the notebook that holds it."""
    [path] = NOTEBOOKS.glob(f"{number}_*.ipynb")
    code = [cell.source for cell in nbformat.read(path, as_version=4).cells if cell.cell_type == "code"]
    return [next(source for source in code if marker in source) for marker in markers]


def edited(source, old, new):
    assert source.count(old) == 1
    return source.replace(old, new)


@pytest.fixture
def outputs_of(tmp_path):
    """Runs cells in a new kernel, and gives what each printed or raised."""

    def outputs_of(*sources):
        notebook = nbformat.v4.new_notebook(cells=[*map(nbformat.v4.new_code_cell, sources)])
        NotebookClient(notebook, kernel_name="python3", allow_errors=True, timeout=900).execute(cwd=tmp_path)
        return ["".join(each.get("text", each.get("evalue", "")) for each in cell.outputs) for cell in notebook.cells]

    return outputs_of


def test_an_operators_verdict_follows_a_later_formula_and_does_not_outlive_a_failure(outputs_of):
    setup, code, operator, models, verdict = cells_of("09", "import", "def formula", "def compute", "def load", "times")
    verdict = edited(verdict, "9 if on_gpu else 7", "2")
    redefined = "@njit\ndef formula(scale, bias, x):\n    return scale * x + bias"
    overrun = edited(code, "range(x.shape[1])", "range(x.shape[1] + 1)")
    setup = edited(setup, "len(workbench.devices()) > 1", "False")
    *_, at_first, _, after_redefining, _, after_overrun = outputs_of(
        setup, code, operator, models, verdict, redefined, verdict, overrun, verdict
    )
    assert "CPU loop matches" in at_first and "times as fast" in at_first
    assert after_redefining.count("DOES NOT MATCH") == 2 and "times as fast" not in after_redefining
    assert "IndexError" in after_overrun and "CPU loop matches" not in after_overrun


def test_a_changed_softmax_leaves_a_rows_padding_alone_and_needs_no_earlier_step(outputs_of):
    setup, change = cells_of("12", "import", "def adjusted")
    capped = edited(change, "return logit\n", "return 2 * math.tanh(logit / 2)\n")
    with_reference = edited(capped, "np.exp(x)", "np.exp(2 * np.tanh(x / 2))")
    gap = "print(abs(ax.lines[1].get_ydata() - ax.lines[2].get_ydata()).max())"
    _, alone, together, largest_gap = outputs_of(setup, capped, with_reference, gap)
    assert "WRONG" in alone and "right" in together
    assert float(largest_gap) < 1e-5


def test_learning_starts_afresh_each_time_with_the_neuron_as_it_now_stands(outputs_of):
    neuron, network, learning = cells_of("15", "class Neuron", "def network", "after learning")
    learning = edited(learning, "241", "11") + "\nprint(weights[0].sum(), weights[-1].sum())"
    silent = edited(neuron, "> -54", "> 54")
    *_, first, again, _, when_silent = outputs_of(neuron, network, learning, learning, silent, learning)
    before, after = first.split()
    assert again == first and after != before
    assert when_silent.split() == [before, before]


def test_a_typed_top_k_is_drawn_and_a_prompt_that_is_too_long_leaves_no_picture(tmp_path):
    expect = pytest.importorskip("playwright.sync_api").expect
    setup, picture, controls = cells_of("06", "import", "def picture", "interactive")
    cells = [edited(setup, "total_steps=600", "total_steps=1"), picture, controls]
    with chromium() as browser, serving(tmp_path, tmp_path / ".home") as server:
        notebook = Notebook(browser, server, "sampling.ipynb", cells, height=3000)
        notebook.command("notebook:run-all-cells")
        cell = notebook.cell(2)
        image = cell.locator("img")

        def type_in(label, text):
            cell.get_by_label(label).fill(text)
            cell.get_by_label(label).press("Enter")

        uncut = image.get_attribute("src")
        type_in("top_k", "3")
        expect(image).not_to_have_attribute("src", uncut)
        type_in("top_k", "0")
        expect(image).to_have_attribute("src", uncut)
        type_in("prompt", "a" * 3000)
        expect(cell.locator(".jp-Cell-outputArea")).to_contain_text("2,048")
        expect(image).to_have_count(0)
