"""Digests of a function's own code, and of a parameter's value that JSON cannot hold."""

import contextlib
import hashlib
import inspect
import pickle
import secrets
import types
from typing import Any

_LARGEST_ARRAY_BYTES = 1 << 30


def source_of(function: Any) -> str | None:
    """None where Python keeps no text, as for a function that was typed at its prompt."""
    with contextlib.suppress(OSError, TypeError, SyntaxError):
        return inspect.getsource(function)
    return None


def of_value(value: Any) -> str:
    """A value that cannot be pickled, or holds a huge array, gets a random digest, and so equals no other."""
    digest = hashlib.sha256()
    try:
        _Pickler(types.SimpleNamespace(write=digest.update), protocol=5).dump(value)
    except Exception:
        return secrets.token_hex(10)
    return digest.hexdigest()[:20]


def of_code(function: Any) -> str:
    """The text alone would not do: it is read from a file, which may have been edited since Python imported it."""
    return of_value([source_of(function), getattr(inspect.unwrap(function), "__code__", None)])


class _Pickler(pickle.Pickler):
    """Pickle knows a function only by its name, which two lambdas share and which outlives an edit."""

    def persistent_id(self, value: Any) -> object:
        if isinstance(value, type | types.ModuleType):
            return repr(value)
        if isinstance(value, types.CodeType):
            return repr((value.co_code, value.co_names, [*map(of_value, value.co_consts)]))
        if isinstance(value, types.FunctionType):
            enclosed = [cell.cell_contents for cell in value.__closure__ or ()]
            return value.__qualname__, value.__code__, value.__defaults__, value.__kwdefaults__, enclosed
        if isinstance(value, set | frozenset):  # whose order differs between processes
            return sorted(map(of_value, value))
        if hasattr(value, "py_func"):  # a Numba function, whose pickle holds a random id
            return [value.py_func]
        if getattr(value, "nbytes", 0) > _LARGEST_ARRAY_BYTES:
            raise OverflowError
        return None
