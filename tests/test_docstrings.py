"""What Shift-Tab shows: every public callable is documented, and the examples run."""

import doctest
import importlib
import inspect

import numpy as np
import pytest

import workbench

PACKAGES = "lab", "launch", "lm", "mining", "operators", "spiking", "tensor"
SUBMODULES = "bench", "device", "experiments", "lab.plots", "launch.intrinsics", "tensor.torch"
MODULES = ["workbench", *(f"workbench.{name}" for name in sorted(PACKAGES + SUBMODULES))]


def public_callables():
    found = {}
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            value = getattr(module, name)
            is_ours = getattr(value, "__module__", "").startswith("workbench")
            if callable(value) and is_ours and not any(value is each for each in found.values()):
                found[f"{module.__name__}.{name}".removeprefix("workbench.")] = value
    return found


def methods_of(value):
    if not inspect.isclass(value):
        return {}
    members = {name: getattr(value, name) for name in vars(value) if not name.startswith("_")}
    return {name: each for name, each in members.items() if inspect.isroutine(each) or isinstance(each, property)}


CALLABLES = public_callables()
DOCSTRINGS = {name: value.__doc__ or "" for name, value in CALLABLES.items()} | {
    f"{name}.{member}": inspect.getdoc(method) or ""
    for name, value in CALLABLES.items()
    for member, method in methods_of(value).items()
}


def test_every_public_callable_is_documented():
    assert [name for name, text in DOCSTRINGS.items() if not text.strip()] == []


@pytest.mark.parametrize("name", [name for name, text in DOCSTRINGS.items() if ">>>" in text])
def test_example_runs(name, device, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("WORKBENCH_DEVICE", device)
    monkeypatch.setenv("MPLBACKEND", "agg")
    owner = CALLABLES[name if name in CALLABLES else name.rpartition(".")[0]]
    scope = {"np": np, "workbench": workbench} | {each: getattr(workbench, each) for each in PACKAGES}
    scope = vars(importlib.import_module(owner.__module__)) | scope | {"__name__": "__main__"}
    example = doctest.DocTestParser().get_doctest(DOCSTRINGS[name], scope, name, None, 0)
    report = []
    runner = doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    assert not runner.run(example, out=report.append).failed, "".join(report)
