"""The steps of a launch that has not been seen before: checking, compiling, planning and ordering."""

import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

from workbench import device as devices
from workbench._runtime import arrays, order, recording, streams
from workbench._runtime.observing import this_thread
from workbench._runtime.order import Handle
from workbench.device import Device, DeviceLike
from workbench.launch import report
from workbench.launch._call import staging
from workbench.launch._call.checks import Call, check
from workbench.launch._call.geometry import MAX_THREADS, Geometry, geometry
from workbench.launch._call.plan import Plan, values_of
from workbench.launch._call.plan_cache import PlanCache, Settings
from workbench.launch._call.signature import ARRAYS, WRITTEN
from workbench.launch._compile import debugging
from workbench.launch._compile.compiler import PythonSource
from workbench.launch._compile.external import PtxSource
from workbench.launch._compile.variants import Variant, VariantCache, refuse_excess_shared
from workbench.launch._simulator import entry as simulator
from workbench.launch.report import Report
from workbench.launch.tensor_maps import MappedArray
from workbench_kernels.compiling import compat
from workbench_kernels.params import Kind

DEFAULT_CAPABILITY = 90


@dataclass(frozen=True)
class Launch:
    """A launch that was made without a GPU. `arguments` are the caller's own objects, in the parameters' order."""

    kernel: Any
    arguments: tuple[Any, ...] = field(repr=False)
    grid: tuple[int, ...]
    block: tuple[int, ...]
    _call: Call = field(repr=False)
    _capability: int = field(repr=False)

    def report(self, arch: str | None = None) -> Report:
        """The report of the variant that this launch needs, by default for the dry run's architecture."""
        if arch is not None:
            return self.kernel.report(*self.arguments, arch=arch, block=self.block)  # type: ignore[no-any-return]
        return self.kernel._launcher.report(self._call, self._capability)  # type: ignore[no-any-return]

    def _work_to_compile(self) -> int:
        return int(self.kernel._source.work_to_compile(self._call.arguments, self._capability))


class Launcher:
    def __init__(self, kernel: Any, source: PythonSource | PtxSource) -> None:
        self._kernel, self.source, self.signature, self.options = kernel, source, source.signature, source.options
        self.name = self.signature.kernel
        self._array_positions = [i for i, each in enumerate(self.signature.parameters) if each.kind in ARRAYS]
        self.plans = PlanCache(self.signature)
        self.variants = VariantCache(self.name, self.options.max_variants, self.plans.clear)
        self._linted: set[Hashable] = set()

    def launch(self, flat: Sequence[Any], settings: Settings, stream: Any) -> Handle:
        target = self.choose_device(flat, settings.device)
        if not target.is_gpu or this_thread.dry_run is not None:
            return self._prepare_on_cpu(flat, settings, stream)()
        with streams.using(target.index, stream) as chosen:
            flat = self._imported(flat)
            if settings.debug:
                return self._launch_checked(self.check(flat, settings), target, settings, chosen)
            if (found := self.plans.find(flat, settings)) is not None:
                plan, values, has_tensors = found
                # A view waits for PyTorch's stream, and holds the storage even if the tensor is given another.
                keep = [arrays.as_array(_unmapped(flat[slot])) for slot in plan.address_slots] if has_tensors else flat
                return order.submit(plan, chosen, keep, values)
            call = self.check(flat, settings)
            if not self.geometry(settings).threads or self._is_put_off(call, target):
                return Handle()
            make_plan = functools.partial(self._plan, device=target, settings=settings)
            if call.has_host_arrays:
                return staging.launch_staged(call, target.index, chosen, make_plan)
            plan = make_plan(call)
            self.plans.remember(flat, settings, plan)
            return order.submit(plan, chosen, call, values_of(call))

    def bind(self, flat: Sequence[Any], settings: Settings, stream: Any) -> Callable[[], Handle]:
        target = self.choose_device(flat, settings.device)
        if not target.is_gpu or this_thread.dry_run is not None:
            return self._prepare_on_cpu(flat, settings, stream)
        index, call = target.index, self.check(flat, settings)
        if not self.geometry(settings).threads:
            return Handle
        if settings.debug:
            return functools.partial(self.launch, flat, settings, stream)
        if call.has_host_arrays:
            return self._bind_staged(call, target, settings, stream)
        with streams.using(index):
            plan = self._plan(call, target, settings)
        plan.fix(values := values_of(call))

        def again() -> Handle:
            if stream is None and (chosen := plan.current_stream()) is not None:
                return order.submit(plan, chosen, call, values)
            if not this_thread.watchers and (chosen := streams.choose(index, stream)) is not None:
                return order.submit(plan, chosen, call, values)
            with streams.using(index, stream) as chosen:
                return order.submit(plan, chosen, call, values)

        return again

    def _launch_checked(self, call: Call, device: Device, settings: Settings, stream: Any) -> Handle:
        """It waits for the kernel, so that the error comes from this call."""
        source = self.source
        if not isinstance(source, PythonSource):
            raise ValueError(f"{self.name} is PTX, to which debug=True cannot add checks")
        if streams.is_capturing(stream):
            raise ValueError(f"{self.name}: debug=True waits for the kernel, which a graph cannot do")
        if not self.geometry(settings).threads:
            return Handle()

        def load() -> Variant:
            binary = source.binary(call.arguments, device.capability, checked=True)
            variant = Variant(binary, self.report(call, device.capability), device, source.place)
            if self.options.configure:
                self.options.configure(variant)
            return variant

        variant = self.variants.get((repr(source.key(call.arguments)), source.snapshot.locations, device.index), load)

        def make_plan(placed: Call) -> Plan:
            return Plan(placed, variant, self.geometry(settings, variant.max_threads), source)

        if call.has_host_arrays:
            staging.launch_staged(call, device.index, stream, make_plan).wait()
        else:
            order.submit(make_plan(call), stream, call, values_of(call)).wait()
        debugging.raise_if_failed(self.name, variant.function, device.index)
        return Handle()

    def _bind_staged(self, call: Call, device: Device, settings: Settings, stream: Any) -> Callable[[], Handle]:
        with streams.using(device.index):
            variant = self.variant(call, device)

        def make_plan(staged: Call) -> Plan:
            return Plan(staged, variant, self.geometry(settings, variant.max_threads), self.source)

        def again() -> Handle:
            with streams.using(device.index, stream) as chosen:
                return staging.launch_staged(call, device.index, chosen, make_plan)

        return again

    def check(self, flat: Sequence[Any], settings: Settings) -> Call:
        if this_thread.recording is not None:
            for position in self._array_positions:
                recording.unprotect(flat[position])
        return check(self.signature, flat, allow_aliasing=settings.allow_aliasing, specialize=settings.specialize)

    def choose_device(self, flat: Sequence[Any], device: DeviceLike) -> Device:
        if this_thread.dry_run is not None:
            return this_thread.dry_run.device
        chosen = None if isinstance(device, str) and device == "auto" else devices.resolve(device)
        origin = "device="
        for position in self._array_positions:
            if (index := arrays.gpu_index(_unmapped(flat[position]))) is None:
                continue
            parameter = self.signature.parameters[position]
            if chosen is None or (device == "cuda" and origin == "device="):
                chosen, origin = devices.gpu(index), f"'{parameter.name}'"
            elif chosen.index != index:
                raise parameter.refuse(ValueError, f"an array on {chosen.name}, like {origin}", f"one on cuda:{index}")
        return chosen or devices.resolve("auto")

    def geometry(self, settings: Settings, limit: int | None = None) -> Geometry:
        limit = limit or self.options.max_threads or MAX_THREADS
        return geometry(self.name, settings.over, settings.grid, settings.block, limit)

    def report(self, call: Call, capability: int, *, in_full: bool = False) -> Report:
        """Finding a lint's lines takes a second compile, so for an allowed lint only a full report does it."""
        build = functools.partial(self.source.binary, call.arguments, capability)
        unlocated = [lint for lint, level in self.options.lints.items() if level == "allow" and not in_full]
        return report.analyse(self.name, capability, call.arguments, build(), lambda: build(lineinfo=True), unlocated)

    def variant(self, call: Call, device: Device) -> Variant:
        def load() -> Variant:
            found = self.report(call, device.capability)
            report.enforce(found, self.options)
            variant = Variant(self.source.binary(call.arguments, device.capability), found, device, self.source.place)
            if self.options.configure:
                self.options.configure(variant)
            return variant

        return self.variants.get((self.source.digest, device.index, *(each.key for each in call.arguments)), load)

    def _plan(self, call: Call, device: Device, settings: Settings) -> Plan:
        variant = self.variant(call, device)
        return Plan(call, variant, self.geometry(settings, variant.max_threads), self.source)

    def _is_put_off(self, call: Call, device: Device) -> bool:
        """For `record`, note a launch that would have to compile."""
        if (wanted := this_thread.uncompiled) is None:
            return False
        key = self, *(each.key for each in call.arguments)
        if key not in wanted and (work := self.source.work_to_compile(call.arguments, device.capability)):
            wanted[key] = work, functools.partial(self.report, call, device.capability)
        return key in wanted

    def _imported(self, flat: Sequence[Any]) -> Sequence[Any]:
        """With CuPy views for the device arrays of libraries that `arrays.locate` cannot read."""
        imported = list(flat)
        for position in self._array_positions:
            if not (arrays.on_gpu(flat[position]) or arrays.is_gpu_tensor(flat[position])):
                info = arrays.inspect(flat[position])
                if info is not None and info.device is not None and info.writable:
                    imported[position] = info.array
        return imported

    def _prepare_on_cpu(self, flat: Sequence[Any], settings: Settings, stream: Any) -> Callable[[], Handle]:
        call, shape, dry_run = self.check(flat, settings), self.geometry(settings), this_thread.dry_run
        if stream is not None:
            raise ValueError(f"{self.name}: stream= needs a GPU, and this launch is on the CPU")
        if not shape.threads:
            return Handle
        usual = self.options.only_capability or DEFAULT_CAPABILITY
        capability = usual if dry_run is None else dry_run.device.capability
        launch = Launch(self._kernel, tuple(self.signature.rebuild(flat)), *shape, call, capability)
        run = None
        if dry_run is not None:
            refuse_excess_shared(self.name, call.shared_bytes, dry_run.device.max_shared_bytes)
        if dry_run is None or dry_run.simulate:
            run = simulator.prepare(self.source, call, shape, debug=settings.debug)
        if dry_run is None:
            self._lint(call, capability)
        reads = [info.array for parameter, info in call.arrays if parameter.kind is not Kind.OUT]
        writes = [info.array for parameter, info in call.arrays if parameter.kind in WRITTEN]

        def again() -> Handle:
            if this_thread.dry_run is not None:
                this_thread.dry_run.launches.append(launch)
            if run is not None:
                recording.run_on_host(run, launch)
            recording.protect(reads, writes)
            return Handle()

        return again

    def _lint(self, call: Call, capability: int) -> None:
        key = self.source.digest, *(each.key for each in call.arguments)
        if key not in self._linted and compat.compiler_problem() is None:
            report.enforce(self.report(call, capability), self.options)
            self._linted.add(key)


def _unmapped(value: Any) -> Any:
    return value.array if isinstance(value, MappedArray) else value
