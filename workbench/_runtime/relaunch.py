"""Making a launch again, on the same arrays, with a new value for one scalar and none of the checks."""

from collections.abc import Callable, Sequence
from typing import Any

from workbench._runtime import observing, order
from workbench._runtime.order import Work


class Relaunch:
    """The caller answers for all else being the same from call to call, and keeps the arrays alive until they end."""

    def __init__(self, parameter: str) -> None:
        self._parameter = parameter
        self._learnt: tuple[Work, list[Any], int] | None = None

    def __call__(self, launch: Callable[[], Any], stream: Any, value: Any) -> None:
        """Does what `launch()` would, which gives `value` to the parameter and queues its work on `stream`."""
        if self._learnt is not None and self._learnt[0].is_current():
            work, template, place = self._learnt
            values = template.copy()
            values[place] = value
            order.submit(work, stream, None, values)
            return
        self._learnt = None
        submitted: list[tuple[Work, Sequence[Any]]] = []
        with observing.watch(lambda work, values: submitted.append((work, values))):
            launch()
        # Anything more than one kernel involves scratch memory, which is gone by the next call.
        if len(submitted) == 1:
            work, given = submitted[0]
            self._learnt = work, list(given), work.value_names.index(self._parameter)
