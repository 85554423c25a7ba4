"""Adding operators to a session's options."""

import functools
import threading
import weakref
from collections.abc import Iterable
from ctypes import c_void_p
from dataclasses import dataclass, field
from typing import Any

from workbench._extras import require
from workbench.operators import _instance
from workbench.operators._borrowed import DanglingViews
from workbench.operators._native import custom_op, guard, loader
from workbench.operators._native.api import api, check, fetch
from workbench.operators.declaration import Declaration, Operator, check_overload


@dataclass
class _Registered:
    """What one SessionOptions has been given. The runtime takes a domain only once, so later operators join it."""

    address: int
    domains: dict[str, int] = field(default_factory=dict)
    declarations: list[Declaration] = field(default_factory=list)


_lock = threading.Lock()
_registered: weakref.WeakKeyDictionary[Any, _Registered] = weakref.WeakKeyDictionary()


def register(options: Any, *operators: Operator | Iterable[Operator]) -> None:
    """Make operators, or lists of them, available to sessions made with these `onnxruntime.SessionOptions`.

    It may be called again to add more. If it raises over an argument, nothing has been added.
    """
    loader.require_known_platform()
    runtime = require("onnxruntime", "operators")
    if not isinstance(options, runtime.SessionOptions):
        raise TypeError(f"options must be an onnxruntime.SessionOptions, got {options!r}")
    wanted = _declarations(operators)
    with _lock:
        if options not in _registered:
            _registered[options] = _Registered(loader.native_options(options))
            errors = runtime.capi.onnxruntime_pybind11_state
            guard.let_interrupts_overtake(errors.Fail, errors.RuntimeException)
        registered = _registered[options]
        new = [each for each in wanted if each not in registered.declarations]
        for index, each in enumerate(new):
            check_overload(each, registered.declarations + new[:index])
        for each in new:
            _add(registered, each)


def _declarations(operators: tuple[Any, ...]) -> list[Declaration]:
    groups = [each if isinstance(each, Iterable) and not isinstance(each, str) else [each] for each in operators]
    found = [operator for group in groups for operator in group]
    for each in found or [None]:
        if not isinstance(each, Operator):
            raise TypeError(f"operators must be made with @operators.operator(...), got {each!r}")
    return list(dict.fromkeys(declaration for each in found for declaration in each._declarations))


def _add(registered: _Registered, declaration: Declaration) -> None:
    if declaration.domain not in registered.domains:
        # Never released: sessions, and copies of the options, point at it for as long as they last.
        domain = fetch(c_void_p, api.CreateCustomOpDomain, declaration.domain.encode())
        check(api.AddCustomOpDomain(registered.address, domain))
        registered.domains[declaration.domain] = domain
    check(api.CustomOpDomain_Add(registered.domains[declaration.domain], _struct(declaration)))
    registered.declarations.append(declaration)


@functools.cache
def _struct(declaration: Declaration) -> int:
    return custom_op.build(declaration, functools.partial(_instance.create, declaration, DanglingViews()))
