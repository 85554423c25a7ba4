"""The layout's rules: which way imports point, and which modules are private."""

import ast
import graphlib
import importlib
import inspect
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
PACKAGES = sorted({*HEIGHT, "lab"} - {"device", "cli", "doctor"})
FILES = {
    ".".join(path.relative_to(top).with_suffix("").parts).removesuffix(".__init__"): path
    for top, package in ((ROOT, "workbench"), (ROOT / "kernels", "workbench_kernels"))
    for path in (top / package).rglob("*.py")
}


def names_imported(module):
    """Full names, wherever the import stands. A type checker's imports count too."""
    for node in ast.walk(ast.parse(FILES[module].read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


IMPORTS = {module: {name for name in names_imported(module) if name.startswith("workbench")} for module in FILES}


def part_of(name):
    """The package or module directly under `workbench`, or "kernels"."""
    top, part, *_ = [*name.split("."), ""]
    return part if top == "workbench" else "kernels"


def parts_imported(part):
    """Leaving out the shared low modules and the kernels, which anyone may import."""
    parts = {part_of(name) for module, names in IMPORTS.items() if part_of(module) == part for name in names}
    return {each for each in parts if not each.startswith("_")} - {part, "kernels"}


@pytest.mark.parametrize("part", sorted(set(PACKAGES) - {"lab"}))
def test_imports_point_down(part):
    allowed = {name for name, height in HEIGHT.items() if height < HEIGHT[part]}
    if part in ("experiments", "bench"):
        allowed |= {"lab", "experiments"}
    assert parts_imported(part) <= allowed


def test_the_laboratory_the_runtime_and_the_kernels_stand_alone():
    assert parts_imported("lab") | parts_imported("_runtime") <= {"device"}
    assert {part_of(name) for module in FILES if part_of(module) == "kernels" for name in IMPORTS[module]} == {
        "kernels"
    }


def test_there_is_no_import_cycle():
    def module_of(name):
        return name if name in FILES else name.rpartition(".")[0]

    graphlib.TopologicalSorter({module: set(map(module_of, IMPORTS[module])) - {module} for module in FILES}).prepare()


def test_no_package_uses_anothers_private_names():
    def is_public(name):
        package = importlib.import_module(f"workbench.{part_of(name)}")
        return not any(each.startswith("_") for each in name.split(".")) and (
            name == package.__name__
            or name.split(".")[2] in package.__all__
            or name.rpartition(".")[2] in package.__all__
        )

    foreign = [(module, name) for module in FILES for name in IMPORTS[module] if part_of(name) != part_of(module)]
    assert [(module, name) for module, name in foreign if part_of(name) in PACKAGES and not is_public(name)] == []


@pytest.mark.parametrize("part", PACKAGES)
def test_a_folder_shows_its_public_face(part):
    """A module without an underscore defines public names, and no function hides a module."""
    package = importlib.import_module(f"workbench.{part}")
    public = [getattr(package, name) for name in package.__all__]
    homes = {each.__name__ if inspect.ismodule(each) else getattr(each, "__module__", None) for each in public}
    inside = [module for module in FILES if part_of(module) == part and FILES[module].name != "__init__.py"]
    shown = [module for module in inside if "._" not in module and module != "workbench.tensor.torch"]
    subpackages = homes - {package.__name__}
    assert [module for module in shown if module not in homes and module.rpartition(".")[0] not in subpackages] == []
    children = {module.split(".")[2] for module in inside}
    assert [name for name in children & set(package.__all__) if not inspect.ismodule(getattr(package, name))] == []
