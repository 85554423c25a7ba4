"""Noticing that a user has changed the architecture in transformer.py, on disk or in the running process.

Fused kernels have the shipped architecture built in, and a recording skips plain NumPy lines. Once the code differs in
any way, both are set aside, and the model runs that code itself at every step.
"""

import hashlib
import re
from types import FunctionType, ModuleType

# The `fingerprint` of the transformer.py that the fused kernels were checked against. A test holds the two together.
SHIPPED_FINGERPRINT = "21dfa53b92b1e79f"


def fingerprint(source: str) -> str:
    """Comments, blank lines and the kind of line end make no difference."""
    lines = (re.sub(r"\s*(#.*)?$", "", line) for line in source.splitlines())
    return hashlib.sha256("\n".join(filter(None, lines)).encode()).hexdigest()[:16]


class Watch:
    """Remembers what a module held when it had just been imported, and what the packages that it calls held."""

    def __init__(self, module: ModuleType, *called: ModuleType) -> None:
        source = module.__loader__.get_source(module.__name__)  # type: ignore[union-attr]
        self.fingerprint = fingerprint(source or "")
        own = [each for each in vars(module).values() if getattr(each, "__module__", None) == module.__name__]
        namespaces = [*map(vars, (module, *called)), *(vars(each) for each in own if isinstance(each, type))]
        self._bindings = [
            (names, name, value)
            for names in namespaces
            for name, value in names.items()
            if callable(value) or any(value is each for each in called)
        ]
        # IPython's autoreload gives a function new code, and leaves its name bound as it was.
        self._codes = [(value, value.__code__) for *_, value in self._bindings if isinstance(value, FunctionType)]

    def is_edited(self) -> bool:
        return (
            self.fingerprint != SHIPPED_FINGERPRINT
            or any(names.get(name) is not value for names, name, value in self._bindings)
            or any(function.__code__ != code for function, code in self._codes)
        )
