"""The edits that docs/extending.md describes, made to a copy of the checkout and checked with its own commands."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs" / "extending.md").read_text(encoding="utf-8")
TITLES = ["Changing a built-in kernel", "Adding an operation"]


def blocks(title, language):
    section = PAGE.split(f"\n## {title}\n")[1].split("\n## ")[0]
    return re.findall(rf"```{language}\n(.*?)```", section, re.DOTALL)


def edited_files(title):
    """The new text of each file, by its path."""
    files = {}
    for patch in re.split(r"^--- ", "".join(blocks(title, "diff")), flags=re.MULTILINE)[1:]:
        path, _, hunks = patch.partition("\n")
        text = (ROOT / path).read_text(encoding="utf-8")
        for hunk in hunks.split("@@\n"):
            old, new = ("".join(line[1:] for line in hunk.splitlines(True) if line[0] != other) for other in "+-")
            assert text.count(old) == 1, f"{path} should have these lines once:\n{old}"
            text = text.replace(old, new)
        files[path] = text
    if title == "Adding an operation":
        files["workbench/tensor/ops/l2norm.py"] = blocks(title, "python")[0]
    return files


@pytest.mark.parametrize("title", TITLES)
def test_the_edits_fit_the_source_and_touch_at_most_three_files(title):
    assert 1 <= len(edited_files(title)) <= 3


@pytest.mark.slow
@pytest.mark.parametrize("title", TITLES)
def test_the_pages_command_passes_after_its_edits(title, tmp_path):
    for folder in "workbench", "kernels", "tests/tensor":
        shutil.copytree(ROOT / folder, tmp_path / folder)
    for name in "conftest.py", "pyproject.toml":
        shutil.copy(ROOT / name, tmp_path)
    for path, text in edited_files(title).items():
        (tmp_path / path).write_text(text, encoding="utf-8")
    command = [sys.executable, "-m", *shlex.split(blocks(title, "sh")[0])]
    child = subprocess.run(command, cwd=tmp_path, env={**os.environ, "PYTHONPATH": ""}, capture_output=True, text=True)
    assert child.returncode == 0, child.stdout
    assert int(re.search(r"(\d+) passed", child.stdout)[1]) >= 2
