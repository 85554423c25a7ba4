"""Importing optional parts, with the command that installs a missing one."""

import importlib
import shlex
import sys
from pathlib import Path
from typing import Any


def install_command(extra: str) -> str:
    checkout = Path(__file__).resolve().parent.parent
    source = checkout if (checkout / "pyproject.toml").is_file() else "PATH_TO_THE_CHECKOUT"
    return shlex.join([sys.executable, "-m", "pip", "install", f"{source}[{extra}]"])


def require(module: str, extra: str) -> Any:
    """Import a module that the named extra installs."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):
            raise
        message = f"this needs {module}, which is not installed. Install it with: {install_command(extra)}"
        raise ModuleNotFoundError(message, name=error.name) from None
