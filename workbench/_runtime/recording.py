"""CPU work that goes through the executor, and so takes part in captures, dry runs and profiles."""

import numpy as np

from workbench._runtime import memory
from workbench._runtime.executors import Action, current


def run_on_host(action: Action, origin: object = None) -> None:
    """Do CPU work now or, during a capture, at each replay. A profile lists it as `origin`, if that is given."""

    def step() -> None:
        memory.wait_for_host_writes(None)
        with np.errstate(all="ignore"):
            action()

    current.executor.run(step, origin or action)
