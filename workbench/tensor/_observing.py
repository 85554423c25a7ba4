"""Stands in until the runtime can pretend that there is a GPU."""

from collections.abc import Callable
from typing import Any


def pretended_gpu() -> Any:
    return None


def preview(call: Callable[[], Any]) -> None:
    pass
