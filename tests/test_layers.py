import ast
import importlib
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
LAYERS = [
    {"device"},
    {"launch"},
    {"tensor", "spiking", "mining", "doctor"},
    {"lm", "operators"},
    {"experiments", "bench"},
    {"cli"},
]
HEIGHT = {name: height for height, names in enumerate(LAYERS) for name in names}


def parts_imported(folder):
    """The parts of `workbench` that a package imports, leaving out private helper modules."""
    names = []
    for node in (node for path in folder.rglob("*.py") for node in ast.walk(ast.parse(path.read_bytes()))):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            names += [f"{node.module}.{alias.name}" for alias in node.names]
    parts = {[*name.split("."), ""][1] for name in names if name.split(".")[0] == "workbench"}
    return {part for part in parts if not part.startswith("_")} - {folder.name}


@pytest.mark.parametrize("part", sorted(set(HEIGHT) - {"device", "cli", "doctor"}))
def test_imports_point_down(part):
    allowed = {name for name, height in HEIGHT.items() if height < HEIGHT[part]}
    if part in ("experiments", "bench"):
        allowed |= {"lab", "experiments"}
    assert parts_imported(ROOT / "workbench" / part) <= allowed


def test_the_laboratory_and_the_kernels_stand_alone():
    assert parts_imported(ROOT / "workbench" / "lab") <= {"device"}
    assert not parts_imported(ROOT / "kernels" / "workbench_kernels")


@pytest.mark.parametrize("part", sorted({*HEIGHT, "lab"} - {"cli", "doctor"}))
def test_every_public_name_exists(part):
    module = importlib.import_module(f"workbench.{part}")
    assert [name for name in module.__all__ if not hasattr(module, name)] == []
