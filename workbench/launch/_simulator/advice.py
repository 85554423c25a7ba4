"""What Numba's tutorials call on the host, such as `cuda.to_device`. With no driver, it only says to install one."""

import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np
from numba import cuda
from numba.cuda import random

from workbench import _driver

_ARRAYS = (
    "pass NumPy arrays straight to the kernel, which then runs on the simulator, or make them with "
    "workbench.tensor.array and workbench.tensor.zeros, which use a GPU where there is one"
)
_ALTERNATIVES = {
    **dict.fromkeys(("to_device", "device_array", "device_array_like", "pinned_array", "managed_array"), _ARRAYS),
    "synchronize": "leave it out, since kernel.launch waits for its kernel, or call workbench.launch.synchronize()",
    "stream": "leave the stream out; the simulator runs launches in order",
    "event": "time a call with workbench.launch.measure",
    "get_current_device": "call workbench.devices()",
}


def add_alternatives() -> None:
    """Have those errors say what works with no GPU. On a machine with a driver, nothing is touched."""
    try:
        _driver.library()
    except OSError:
        _keep_random_states_on_host()
        for name, alternative in _ALTERNATIVES.items():
            setattr(
                cuda,
                name,
                _with_alternative(getattr(cuda, name), f"cuda.{name} needs a GPU. Without one, {alternative}."),
            )


def _keep_random_states_on_host() -> None:
    """`create_xoroshiro128p_states` may have been imported already, so what it calls is replaced, and not itself."""

    def initialise(states: np.ndarray, seed: int, subsequence_start: int = 0, stream: Any = 0) -> None:
        random.init_xoroshiro128p_states_cpu(states, seed, subsequence_start)

    random.cuda = SimpleNamespace(device_array=lambda n, dtype, stream: np.empty(n, dtype))
    random.init_xoroshiro128p_states = initialise


def _with_alternative(function: Callable[..., Any], advice: str) -> Callable[..., Any]:
    @functools.wraps(function)
    def advised(*arguments: Any, **keywords: Any) -> Any:
        try:
            return function(*arguments, **keywords)
        except Exception as error:
            error.add_note(advice)
            raise

    return advised
