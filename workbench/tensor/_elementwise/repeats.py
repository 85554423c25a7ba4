"""Repeating an elementwise call on other arrays of the same layout, without checking it again.

Checking and planning cost several times as much as the launch itself. A call's launch is therefore kept by its arrays'
shapes and types, and only their addresses are looked at again. Anything unusual takes the general path.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

from workbench._runtime import memory, observing, order, streams
from workbench._runtime.order import Work
from workbench.tensor._dtypes import ALIGNMENT, Array
from workbench_kernels.dependencies import token

_MAX_LAUNCHES = 256


class Repeats:
    """The launches of one formula. Their values are the inputs' addresses, the output's, and then the rest."""

    def __init__(self) -> None:
        self._known: dict[Hashable, tuple[Work, Sequence[Any]] | None] = {}

    def call(self, general: Callable[[], Array], arguments: Sequence[Any], out: Array | None) -> Array:
        """What `general()` gives. The first argument is a CuPy array."""
        leader, key, addresses = arguments[0], [], []
        for each in arguments if out is None else (*arguments, out):
            if type(each) is type(leader) and each.flags.c_contiguous and (data := each.data).ptr % ALIGNMENT == 0:
                key.append((each.shape, each.dtype, data.device_id))
                addresses.append(data.ptr)
            elif type(each) in (float, int) and each is not out:
                key.append(token(each))  # type: ignore[arg-type]
            else:
                return general()
        layout = out is None, *key
        if layout not in self._known:
            return self._learn(general, layout, addresses, out)
        known, stream = self._known[layout], streams.cupy().cuda.get_current_stream()
        if known is None or not streams.is_current(known[0].device) or streams.is_capturing(stream):
            return general()
        work, rest = known
        if not work.is_current():
            return self._learn(general, layout, addresses, out)
        if out is None:
            out = memory.empty(leader.shape, leader.dtype, work.device)
            addresses.append(out.data.ptr)
        elif any(0 < abs(each - addresses[-1]) < leader.nbytes for each in addresses):
            return general()
        order.submit(work, stream, (arguments, out), [*addresses, *rest])
        return out

    def _learn(self, general: Callable[[], Array], layout: Hashable, addresses: list[int], out: Array | None) -> Array:
        seen: list[tuple[Work, Sequence[Any]]] = []
        with observing.watch(lambda work, values: seen.append((work, values))):
            result = general()
        if len(self._known) >= _MAX_LAUNCHES:
            self._known.clear()
        addresses = addresses if out is not None else [*addresses, result.data.ptr]
        is_one_launch = len(seen) == 1 and list(seen[0][1][: len(addresses)]) == addresses
        self._known[layout] = (seen[0][0], seen[0][1][len(addresses) :]) if is_one_launch else None
        return result
