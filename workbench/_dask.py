"""Sending users' code to Dask workers."""

import contextlib
import pickle
import sys
import sysconfig
from collections.abc import Iterable
from pathlib import Path
from types import ModuleType
from typing import Any

from workbench._extras import require


def check_client(executor: object) -> None:
    distributed = sys.modules.get("distributed")
    if distributed is None or not isinstance(executor, distributed.Client):
        raise TypeError(f"executor must be a Dask Client (dask.distributed.Client) or None, not {executor!r}")


def pickled(value: Any, functions: Iterable[Any], what: str) -> bytes:
    """`value`, which holds these functions. `what` names it in an error.

    Code from a notebook, or from a file that is not installed, travels whole, since workers cannot import it.
    """
    cloudpickle = require("cloudpickle", "dask")
    names = {getattr(function, "__module__", "") for function in functions}
    modules = [sys.modules.get(name) for name in names - cloudpickle.list_registry_pickle_by_value()]
    with contextlib.ExitStack() as stack:
        for module in filter(_is_loose, modules):
            cloudpickle.register_pickle_by_value(module)
            stack.callback(cloudpickle.unregister_pickle_by_value, module)
        with contextlib.suppress(TypeError, pickle.PicklingError):  # the workers may have the file after all
            return cloudpickle.dumps(value)
    try:
        return cloudpickle.dumps(value)
    except (TypeError, pickle.PicklingError) as error:
        raise TypeError(
            f"{what} uses something that cannot be sent to a worker ({error}); create it inside the function"
        ) from None


def _is_loose(module: ModuleType | None) -> bool:
    installed = [str(Path(__file__).parent), *map(sysconfig.get_path, ("stdlib", "purelib", "platlib"))]
    file = getattr(module, "__file__", None)
    return file is not None and not any(Path(file).is_relative_to(folder) for folder in installed)
