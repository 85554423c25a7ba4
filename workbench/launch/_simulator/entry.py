"""The simulator's one entry point."""

import functools
from collections.abc import Callable
from typing import Any

from workbench.launch._call.checks import Call
from workbench.launch._call.geometry import Geometry
from workbench.launch._simulator import interpreter


def prepare(source: Any, call: Call, shape: Geometry, *, debug: bool = False) -> Callable[[], None]:
    """Compile or refuse this launch now, and give a function that runs it."""
    interpreter.refuse_unsupported(source, call, shape)
    return functools.partial(interpreter.simulate, source, call, shape)
