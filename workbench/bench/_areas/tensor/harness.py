"""Large random arrays, and timing an operation on them beside a copy and its peers, all as graph replays."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from workbench import launch, tensor
from workbench._runtime import memory
from workbench.bench._peers import pytorch
from workbench.bench._results import Result, require, timed
from workbench.bench._timing import in_turns
from workbench.device import Device

GPU_ELEMENTS, CPU_ELEMENTS = 1 << 27, 1 << 21
_DRAWN = 2_000_003  # random numbers, which larger arrays repeat


class Bench:
    def __init__(self, device: Device) -> None:
        self.device, self.torch = device, pytorch.torch(device)
        self.dtype, self.type_name = ("bfloat16", "bf16") if device.is_gpu else ("float32", "f32")
        self.elements = GPU_ELEMENTS if device.is_gpu else CPU_ELEMENTS
        self._random = np.random.default_rng(0)
        self._source, self._target = self.normal(self.elements), self.normal(self.elements)

    def normal(self, *shape: int, dtype: str | None = None) -> Any:
        made = tensor.zeros(math.prod(shape), dtype or self.dtype, self.device)
        drawn = tensor.array(self._random.standard_normal(min(made.size, _DRAWN), np.float32), made.dtype, self.device)
        for start in range(0, made.size, _DRAWN):
            tensor.copy(drawn[: made.size - start], made[start : start + _DRAWN])
        return made.reshape(shape)

    def peers_of(self, function: Callable[..., Any], *arrays: Any) -> dict[str, Callable[[], Any]]:
        """`function` of PyTorch tensors, eager and, on a GPU, compiled."""
        if not self.torch:
            return {}
        forms = {"PyTorch eager": function}
        if self.device.is_gpu:
            forms["torch.compile"] = self.torch.compile(function, dynamic=False)
        return {name: functools.partial(form, *map(pytorch.as_torch, arrays)) for name, form in forms.items()}

    def compare(
        self,
        name: str,
        ours: Callable[[], Any],
        moved_bytes: int,
        copy_bar: float | None = None,
        others: dict[str, Callable[[], Any]] | None = None,
        bar: float | None = None,
        cpu_bar: float | None = None,
    ) -> Iterator[Result]:
        """Against a copy that reads and writes `moved_bytes` in all, and against the fastest of the `others`."""
        calls = {peer: pytorch.graphed(call, self.device) for peer, call in (others or {}).items()}
        calls |= {"ours": self._graphed(ours), "copy": self._graphed(self._copy)}
        measure = in_turns if others else functools.partial(launch.measure_interleaved, warmup=1)
        timings = measure(calls, device=self.device, repeats=9)
        us = {each: timing.median_s * 1e6 for each, timing in timings.items()}
        row = functools.partial(Result, name, us["ours"], "µs", "lower", timings["ours"].spread_s * 1e6)
        if moved_bytes:
            at_copy_speed = us["copy"] * moved_bytes / (2 * self._source.nbytes)
            note = f"{moved_bytes / us['ours'] / 1e3:,.0f} GB/s"
            yield row("copy speed", at_copy_speed, copy_bar if self.device.is_gpu else None, note)
        if others:
            best, *slower = sorted(others, key=us.__getitem__)
            note = ", ".join(f"{each} {us[each]:,.0f}" for each in slower)
            yield row(best, us[best], bar if self.device.is_gpu else cpu_bar, note)
        elif not moved_bytes:
            yield row()

    def against_own(
        self, name: str, ours: Callable[[], Any], other_name: str, other: Callable[[], Any], bar: float
    ) -> Iterator[Result]:
        """Against another operation of ours."""
        calls = {"ours": self._graphed(ours), other_name: self._graphed(other)}
        timings = launch.measure_interleaved(calls, repeats=9, warmup=1, device=self.device)
        yield timed(name, "µs", timings, bar=bar if self.device.is_gpu else None)

    def _graphed(self, call: Callable[[], Any]) -> Callable[[], Any]:
        call()
        with launch.capture(self.device) as graph:
            call()
        return graph.replay

    def _copy(self) -> None:
        source, target = self._source, self._target
        if self.device.is_gpu:
            queue = functools.partial(target.data.copy_from_device_async, source.data, source.nbytes)
            memory.ordered("copy", queue, reads=[source], writes=[target])
        else:
            tensor.copy(source, target)


def ends(array: Any) -> np.ndarray:
    """The first and the last row, in float64: what the checks look at."""
    return np.stack([tensor.to_numpy(array[row, ...]) for row in (0, -1)]).astype(np.float64)


def require_close(name: str, got: Any, wanted: np.ndarray) -> None:
    relative = 1e-5 if got.dtype == np.float32 else 8e-3
    bound = relative * np.abs(wanted) + 1e-5 * np.abs(wanted).max()
    require((np.abs(ends(got) - wanted) <= bound).all(), f"{name} differs from a float64 evaluation")
