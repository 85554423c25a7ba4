"""Describes the public surface: names, signatures and the command line.

At a release, `python -m tests.release.surface > tests/release/surface.json` pins it.
"""

import argparse
import dataclasses
import importlib
import inspect
import json
import pkgutil

import workbench
from workbench import cli

MODULES = [
    "workbench",
    *(
        f"workbench.{name}"
        for name in [
            "bench",
            "device",
            "experiments",
            "lab",
            "lab.plots",
            "launch",
            "launch.intrinsics",
            "lm",
            "mining",
            "operators",
            "spiking",
            "tensor",
            "tensor.torch",
        ]
    ),
]
# The manual and the notebooks use these, although no `__all__` listed them.
DOCUMENTED = ["workbench.experiments.language_model.read_text"]
# Users are handed objects of these classes, but never import them, so they are found by name wherever they live.
RETURNED = [
    "CacheInfo",
    "Graph",
    "Handle",
    "Panel",
    "Population",
    "Projection",
    "Report",
    "Timing",
    "Tokenizer",
    "Variant",
]


def parameters_of(function):
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return None
    return [
        f"{each.kind.name} {each.name}" + ("" if each.default is each.empty else f" = {default_text(each.default)}")
        for each in parameters
    ]


def default_text(value):
    is_plain = value is None or isinstance(value, int | float | str | tuple)
    return repr(value) if is_plain else getattr(value, "__name__", type(value).__name__)


def describe(name, value, *, constructed=True):
    """Maps the name, and those of a class's members, to a list of parameters, or to None for a plain value."""
    if not inspect.isclass(value):
        is_ours = inspect.isfunction(value) or (callable(value) and type(value).__module__.startswith("workbench"))
        return {name: parameters_of(value) if is_ours else None}
    found = {name: parameters_of(value) if constructed else None}
    if dataclasses.is_dataclass(value):
        found |= {f"{name}.{field.name}": None for field in dataclasses.fields(value) if field.name[0] != "_"}
    for owner in reversed([each for each in value.__mro__ if each.__module__.startswith("workbench")]):
        for member in vars(owner):
            if not member.startswith("_"):
                method = getattr(value, member)
                found[f"{name}.{member}"] = parameters_of(method) if inspect.isroutine(method) else None
    return found


def returned_classes():
    for module in pkgutil.walk_packages(workbench.__path__, "workbench."):
        if module.name.split(".")[1] in ("_runtime", "lab", "launch", "lm", "spiking"):
            for name, value in vars(importlib.import_module(module.name)).items():
                if name in RETURNED and inspect.isclass(value) and value.__module__ == module.name:
                    yield name, value


def command_line():
    (commands,) = [each for each in cli._parser()._actions if isinstance(each, argparse._SubParsersAction)]
    return {
        f"workbench {command} {option}": None
        for command, parser in commands.choices.items()
        for action in parser._actions
        for option in action.option_strings or [action.metavar]
    }


def surface():
    found = command_line()
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            found |= describe(f"{module.__name__}.{name}", getattr(module, name))
    for name in DOCUMENTED:
        found |= describe(name, pkgutil.resolve_name(name))
    for name, value in returned_classes():
        found |= describe(name, value, constructed=False)
    return found


if __name__ == "__main__":
    print("{\n" + ",\n".join(f"{json.dumps(name)}: {json.dumps(each)}" for name, each in surface().items()) + "\n}")
