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

from workbench.lab._storage import digests
from workbench.lab._storage.record import Record
from workbench.lab.definition import Experiment, Params
from workbench.lab.parameters import REQUIRED, Parameter, Signature, has_literal

_LONGEST_STORED_LIST = 1000
_LONGEST_LITERAL = 100_000


def plain(value: Any) -> Any:
    """A parameter as JSON can hold it; what JSON cannot is kept as a short description."""
    if isinstance(value, enum.Enum):
        return value.name
    if isinstance(value, np.ndarray | np.generic) and value.size <= _LONGEST_STORED_LIST:
        value = value.tolist()
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    if isinstance(value, list | tuple) and len(value) <= _LONGEST_STORED_LIST:
        return [plain(item) for item in value]
    if isinstance(value, Mapping) and len(value) <= _LONGEST_STORED_LIST:
        return {str(key): plain(item) for key, item in value.items()}
    return getattr(value, "__qualname__", None) or reprlib.repr(value)


def form_of(value: Any) -> dict[str, Any]:
    if isinstance(value, Path):
        return {"path": True}
    if type(value) is np.ndarray and value.dtype.kind in "biuf" and value.size <= _LONGEST_STORED_LIST:
        return {"dtype": value.dtype.name, "shape": list(value.shape)}
    if value is None or type(value) in (bool, int, float, str):
        return {}
    if has_literal(value) and len(repr(value)) <= _LONGEST_LITERAL:
        return {} if repr(plain(value)) == repr(value) else {"literal": repr(value)}
    return {"digest": digests.of_value(value)}


def restore(record: Record, function: Experiment, at_hand: Params) -> tuple[dict[str, Any], dict[str, str]]:
    """A stored run's parameters as it received them, and the reason for each one that cannot be given back.

    A value that was stored only as a description is taken from `at_hand` or the defaults, if it is the same there.
    """
    signature = Signature(function)
    restored, refused = {}, {}
    for name, stored in record.params.items():
        try:
            parameter = signature[name]
            form = record.param_forms.get(name, {}) if record.version > 1 else _form_in_version_1(parameter, stored)
            if "digest" in form:
                value = _recognised(record, parameter, at_hand.get(name, REQUIRED))
            else:
                value = _rebuilt(stored, form)
            restored[name] = parameter.check(value)
        except (ValueError, TypeError, SyntaxError, OverflowError, RecursionError) as error:
            refused[name] = str(error)
    return restored, refused


def is_same(record: Record, name: str, value: Any) -> bool:
    """Whether the run's parameter `name` had this value."""
    if name not in record.params:
        return False
    form, stored = record.param_forms.get(name, {}), repr(record.params[name])
    if record.version == 1 or (record.version == 2 and "digest" in form):
        # Only the description can be compared, and one that was shortened fits many values.
        return repr(plain(value)) == stored and (isinstance(value, str) or "..." not in stored)
    return form_of(value) == form and ("digest" in form or repr(plain(value)) == stored)


def _rebuilt(stored: Any, form: dict[str, Any]) -> Any:
    if "path" in form:
        return Path(stored)
    if "dtype" in form:
        return np.array(stored, form["dtype"]).reshape(form.get("shape", np.shape(stored)))
    return ast.literal_eval(form["literal"]) if "literal" in form else stored


def _recognised(record: Record, parameter: Parameter, at_hand: Any) -> Any:
    for candidate in (at_hand, parameter.default, *parameter.choices):
        if candidate is not REQUIRED and is_same(record, parameter.name, candidate):
            return candidate
    description = reprlib.repr(record.params[parameter.name])
    raise ValueError(f"the run keeps only a description of {parameter.name} ({description})")


def _form_in_version_1(parameter: Parameter, stored: Any) -> dict[str, Any]:
    """Version 1 does not say whether a list was a tuple, or whether a text is the value or only describes it."""
    if isinstance(stored, str) and parameter.kind is object:
        return {"digest": None}
    if plain(parameter.default) == stored:
        return form_of(parameter.default)
    if isinstance(stored, list) and isinstance(parameter.default, tuple):
        return form_of(tuple(stored))
    return {"dtype": None} if isinstance(stored, list) and isinstance(parameter.default, np.ndarray) else {}
