"""A program written against a release keeps working: its names and signatures, its examples and its notebooks."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.release.surface import surface
from tests.test_docs import run_page

HERE = Path(__file__).parent
POSITIONAL = "POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD"


def parsed(parameters):
    return [(*head.split(), default) for head, _, default in (each.partition(" = ") for each in parameters)]


def breaks(released, current):
    """The ways in which a call that fitted the released parameters can fail, or mean something else, now."""
    old, new = parsed(released), parsed(current)
    positions = {name: position for position, (_, name, _) in enumerate(new)}
    for position, (kind, name, default) in enumerate(old):
        if kind.startswith("VAR_"):
            continue
        if name not in positions:
            yield f"{name} is gone"
            continue
        new_kind, _, new_default = new[positions[name]]
        if new_kind not in (kind, "POSITIONAL_OR_KEYWORD") or (kind in POSITIONAL and positions[name] != position):
            yield f"{name} has moved"
        if default and new_default != default:
            yield f"{name}'s default was {default}"
    old_kinds, new_kinds = ({kind for kind, _, _ in each} for each in (old, new))
    if "VAR_POSITIONAL" in old_kinds - new_kinds:
        yield "it no longer takes any number of arguments"
    known = {name for _, name, _ in old}
    for kind, name, default in new:
        if name not in known and not default and not kind.startswith("VAR_"):
            yield f"{name} is new and required"


def test_every_released_name_is_there_and_takes_the_same_calls():
    released, current = json.loads((HERE / "surface.json").read_text()), surface()
    assert [name for name in released if name not in current] == []
    changed = {name: list(breaks(old, current[name] or [])) for name, old in released.items() if old is not None}
    assert {name: how for name, how in changed.items() if how} == {}


@pytest.mark.parametrize(
    ("current", "broken"),
    [
        (["POSITIONAL_OR_KEYWORD x", "POSITIONAL_OR_KEYWORD n = 1", "KEYWORD_ONLY more = None"], False),
        (["POSITIONAL_OR_KEYWORD x"], True),
        (["POSITIONAL_OR_KEYWORD y", "POSITIONAL_OR_KEYWORD n = 1"], True),
        (["POSITIONAL_OR_KEYWORD x", "POSITIONAL_OR_KEYWORD n = 2"], True),
        (["POSITIONAL_OR_KEYWORD x", "KEYWORD_ONLY n = 1"], True),
        (["POSITIONAL_OR_KEYWORD x", "POSITIONAL_OR_KEYWORD more = 0", "POSITIONAL_OR_KEYWORD n = 1"], True),
        (["POSITIONAL_OR_KEYWORD x", "POSITIONAL_OR_KEYWORD n = 1", "KEYWORD_ONLY more"], True),
    ],
)
def test_a_changed_signature_is_noticed(current, broken):
    assert bool(list(breaks(["POSITIONAL_OR_KEYWORD x", "POSITIONAL_OR_KEYWORD n = 1"], current))) == broken


@pytest.mark.slow
@pytest.mark.parametrize("page", sorted((HERE / "examples").glob("*.md")), ids=lambda page: page.name)
def test_the_released_examples_run(page, device, tmp_path):
    run_page(page, device, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("notebook", sorted((HERE / "notebooks").glob("*.ipynb")), ids=lambda path: path.name)
def test_the_released_notebooks_run(notebook):
    pytest.importorskip("nbval")
    command = [sys.executable, "-m", "pytest", "--nbval-lax", "--nbval-current-env", notebook]
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    child = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert child.returncode == 0, child.stdout[-4000:]
