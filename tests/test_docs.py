"""The README and the docs: `python` blocks run, page by page, and links lead somewhere. `py` blocks are only shown."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def code_of(page):
    """The blocks at their own line numbers, so that a traceback points into the page."""
    lines, inside = [], False
    for line in page.read_text(encoding="utf-8").splitlines():
        is_fence = line.startswith("```")
        lines.append(line if inside and not is_fence else "")
        if is_fence:
            inside = line == "```python"
    return "\n".join(lines)


def run_page(page, device, folder):
    script = folder / "page.py"
    script.write_text(code_of(page), encoding="utf-8")
    environment = {**os.environ, "WORKBENCH_DEVICE": device, "MPLBACKEND": "agg"}
    child = subprocess.run([sys.executable, script], cwd=folder, env=environment, capture_output=True, text=True)
    assert child.returncode == 0, child.stderr


@pytest.mark.parametrize("page", [page for page in PAGES if code_of(page).strip()], ids=lambda page: page.name)
def test_code_runs(page, device, tmp_path):
    run_page(page, device, tmp_path)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_to_headings_keep_their_letter_case_as_jupyterlab_needs(page):
    for target, fragment in re.findall(r"\]\(([\w./-]*)#([^)]+)\)", page.read_text(encoding="utf-8")):
        text = (page.parent / target if target else page).read_text(encoding="utf-8")
        assert fragment in [heading.replace(" ", "-") for heading in re.findall(r"^#+ (.*)", text, flags=re.MULTILINE)]


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text(encoding="utf-8")
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []
