"""Python functions and kernels as operators in an ordinary `onnxruntime.InferenceSession`, with no C compiler."""

from workbench.operators._failures import last_traceback
from workbench.operators._ready_made import READY_MADE
from workbench.operators.context import Context
from workbench.operators.declaration import Operator, on_host, operator, optional, variadic
from workbench.operators.node import Node
from workbench.operators.registration import register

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
