"""Parameters in run.json, and back again exactly.

JSON has no tuples, arrays or paths. `params` holds the plain form that people and tables read, and `param_forms` says,
for each value that this form does not give back, how to rebuild it or at least how to recognise it.
"""

import ast
import enum
import os
import reprlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from workbench.lab._storage import identity
from workbench.lab._storage.layout import Record
from workbench.lab.definition import Experiment, Params
from workbench.lab.parameters import REQUIRED, Parameter, Signature, has_literal

_LONGEST_STORED_LIST = 1000
_LONGEST_LITERAL = 100_000


def plain(value: Any) -> Any:
    """A parameter as JSON can hold it; what JSON cannot is kept as a short description."""
    if isinstance(value, enum.Enum):
        return value.name
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    if isinstance(value, list | tuple) and len(value) <= _LONGEST_STORED_LIST:
        return [plain(item) for item in value]
    if isinstance(value, Mapping) and len(value) <= _LONGEST_STORED_LIST:
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, np.ndarray | np.generic) and value.size <= _LONGEST_STORED_LIST:
        return plain(value.tolist())
    return getattr(value, "__qualname__", None) or reprlib.repr(value)


def forms(function: Experiment, params: Params) -> dict[str, dict[str, Any]]:
    return {name: form for name, value in params.items() if (form := _form(function, value))}


def _form(function: Experiment, value: Any) -> dict[str, Any]:
    if isinstance(value, Path):
        return {"path": True}
    if type(value) is np.ndarray and value.dtype.kind in "biuf" and value.size <= _LONGEST_STORED_LIST:
        return {"dtype": value.dtype.name, "shape": list(value.shape)}
    if value is None or type(value) in (bool, int, float, str):
        return {}
    if has_literal(value) and len(repr(value)) <= _LONGEST_LITERAL:
        return {} if repr(plain(value)) == repr(value) else {"literal": repr(value)}
    return {"digest": identity.point_digest(function, {"": value})}


def restore(record: Record, function: Experiment, at_hand: Params) -> tuple[dict[str, Any], dict[str, str]]:
    """A stored run's parameters as it received them, and the reason for each one that cannot be given back.

    A value that was stored only as a description is taken from `at_hand` or the defaults, if it is the same there.
    """
    signature = Signature(function)
    restored, refused = {}, {}
    for name, stored in record["params"].items():
        try:
            parameter = signature[name]
            if record["version"] < 2:
                value = _guess(parameter, stored)
            else:
                form = (record.get("param_forms") or {}).get(name, {})
                value = _rebuild(function, parameter, stored, form, at_hand.get(name, REQUIRED))
            restored[name] = parameter.check(value)
        except (ValueError, TypeError, SyntaxError, OverflowError, RecursionError) as error:
            refused[name] = str(error)
    return restored, refused


def _rebuild(function: Experiment, parameter: Parameter, stored: Any, form: dict[str, Any], at_hand: Any) -> Any:
    if "path" in form:
        return Path(stored)
    if "dtype" in form:
        return np.array(stored, form["dtype"]).reshape(form.get("shape", -1))
    if "literal" in form:
        return ast.literal_eval(form["literal"])
    if "digest" not in form:
        return stored
    for candidate in (at_hand, parameter.default):
        if candidate is not REQUIRED and _form(function, candidate) == form:
            return candidate
    if any(plain(choice) == stored for choice in parameter.choices):
        return stored
    raise _only_described(parameter, stored)


def _guess(parameter: Parameter, stored: Any) -> Any:
    """Version 1 does not say whether a list was a tuple, or whether a text is the value or only describes it."""
    if plain(parameter.default) == stored and not (isinstance(stored, str) and "..." in stored):
        return parameter.default
    if isinstance(stored, list) and isinstance(parameter.default, tuple):
        return tuple(stored)
    if isinstance(stored, list) and isinstance(parameter.default, np.ndarray):
        return np.array(stored)
    if isinstance(stored, str) and parameter.kind is object and not parameter.choices:
        raise _only_described(parameter, stored)
    return stored


def _only_described(parameter: Parameter, stored: Any) -> ValueError:
    return ValueError(f"the run keeps only a description of {parameter.name} ({reprlib.repr(stored)})")
