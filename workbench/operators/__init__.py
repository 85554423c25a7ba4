"""Python functions and kernels as operators in an ordinary `onnxruntime.InferenceSession`, with no C compiler."""

from typing import TYPE_CHECKING, Any

from workbench.operators._native.failures import last_traceback
from workbench.operators.context import Context
from workbench.operators.declaration import Operator, on_host, operator, optional, variadic
from workbench.operators.node import Node
from workbench.operators.registration import register

if TYPE_CHECKING:
    from workbench.operators._ready_made import READY_MADE

__all__ = [
    "READY_MADE",
    "Context",
    "Node",
    "Operator",
    "last_traceback",
    "on_host",
    "operator",
    "optional",
    "register",
    "variadic",
]


def __getattr__(name: str) -> Any:
    # These bring in Numba, which an operator made of NumPy calls need not wait for.
    if name == "READY_MADE":
        from workbench.operators._ready_made import READY_MADE

        return READY_MADE
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
