"""CPU work that goes through the executor, and so takes part in captures, dry runs and profiles."""

import functools

import numpy as np

from workbench._runtime import memory
from workbench._runtime.executors import Action, current


def run_on_host(action: Action, origin: object = None) -> None:
    """Do CPU work now or, during a capture, at each replay. A profile lists it as `origin`, if that is given."""
    current.executor.run(functools.partial(_step, action), origin or action)


@np.errstate(all="ignore")
def _step(action: Action) -> None:
    memory.wait_for_host_writes(None)
    action()
