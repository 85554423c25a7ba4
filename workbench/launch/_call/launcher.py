"""The steps of a launch: finding its plan, or else checking, compiling and planning it, and then queueing it."""

import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from workbench import device as devices
from workbench._runtime import arrays, memory, order, streams
from workbench._runtime.executors import current
from workbench._runtime.order import Handle
from workbench._runtime.plans import Layout, PlanCache
from workbench._runtime.recording import run_on_host
from workbench.device import Device, DeviceLike
from workbench.launch import report
from workbench.launch._call import staging
from workbench.launch._call.checks import Call, check
from workbench.launch._call.geometry import MAX_THREADS, Geometry, Shape, geometry
from workbench.launch._call.plan import Plan, picker, values_of
from workbench.launch._call.signature import ARRAYS, WRITTEN
from workbench.launch._compile.binary import Binary
from workbench.launch._compile.compiler import PythonSource
from workbench.launch._compile.external import PtxSource
from workbench.launch._compile.variants import Variant, VariantCache, refuse_excess_shared
from workbench.launch._simulator import entry as simulator
from workbench.launch.report import Report
from workbench.launch.tensor_maps import MappedArray
from workbench_kernels.compiling import compat
from workbench_kernels.compiling.dependencies import token
from workbench_kernels.params import Kind

DEFAULT_CAPABILITY = 90


class Settings(NamedTuple):
    """A launch's keywords, except for its stream."""

    over: Shape | None
    grid: Shape | None
    block: Shape | None
    device: DeviceLike
    allow_aliasing: bool = False
    specialize: bool = True
    debug: bool = False


@dataclass(frozen=True)
class Launch:
    """A launch that was made without a GPU. `arguments` are the caller's own objects, in the parameters' order."""

    kernel: object
    arguments: tuple[Any, ...] = field(repr=False)
    grid: tuple[int, ...]
    block: tuple[int, ...]
    _launcher: "Launcher" = field(repr=False)
    _call: Call = field(repr=False)
    _capability: int = field(repr=False)

    def report(self, arch: str | None = None) -> Report:
        """The report of the variant that this launch needs, by default for the dry run's architecture."""
        if arch is not None:
            return self._launcher.report(self._call, report.capability_of(arch), in_full=True)
        return self._launcher.report(self._call, self._capability)

    def _work_to_compile(self) -> int:
        return self._launcher.source.work_to_compile(self._call.arguments, self._capability)


class Launcher:
    """All that happens behind one `Kernel`, which is only passed on to dry runs."""

    def __init__(self, kernel: object, source: PythonSource | PtxSource) -> None:
        self._kernel, self.source, self.signature, self.options = kernel, source, source.signature, source.options
        self.name = self.signature.kernel
        kinds = [each.kind for each in self.signature.parameters]
        self._arrays = [position for position, kind in enumerate(kinds) if kind in ARRAYS]
        self._written = [position for position, kind in enumerate(kinds) if kind in WRITTEN]
        self._arrays_and_lengths = picker([i for i, kind in enumerate(kinds) if kind in (*ARRAYS, Kind.SHARED)])
        self._constants = [position for position, kind in enumerate(kinds) if kind is Kind.CONST]
        self.plans: PlanCache[Plan] = PlanCache()
        self.variants = VariantCache(self.name, self.options.max_variants, self.plans.clear)
        self._linted: set[Hashable] = set()

    def launch(self, flat: Sequence[Any], settings: Settings, stream: Any) -> Handle:
        if current.executor.pretended_gpu is None:
            layout = self._layout(flat, settings)
            if handle := self._repeat(layout, flat, stream):
                return handle
        self._note_writes(flat)
        target = self.choose_device(flat, settings.device)
        if not target.is_gpu or current.executor.pretended_gpu:
            return self._prepare_on_cpu(flat, settings, stream)()
        with streams.using(target.index, stream) as chosen:
            flat = self._imported(flat)
            if settings.debug:
                return self._launch_debug(self._check(flat, settings), target, settings, chosen)
            layout = self._layout(flat, settings)  # now that its GPU is current, and its arrays are CuPy's
            if handle := self._repeat(layout, flat, None):
                return handle
            call = self._check(flat, settings)
            if not self._geometry(settings).threads or self._is_postponed(call, target):
                return Handle()
            make_plan = functools.partial(self._plan, self.variant(call, target), settings)
            if call.has_host_arrays:
                return staging.launch_staged(call, target.index, chosen, make_plan)
            plan = make_plan(call)
            self._remember(layout, plan, settings.allow_aliasing)
            return order.submit(plan, chosen, call, values_of(call))

    def bind(self, flat: Sequence[Any], settings: Settings, stream: Any) -> Callable[[], Handle]:
        bound = self._bind(flat, settings, stream)

        def noted() -> Handle:
            self._note_writes(flat)
            return bound()

        return noted if any(arrays.is_tensor(_unmapped(flat[each])) for each in self._written) else bound

    def _note_writes(self, flat: Sequence[Any]) -> None:
        for position in self._written:
            if arrays.is_tensor(value := _unmapped(flat[position])):
                current.executor.writes_tensor(value)

    def _bind(self, flat: Sequence[Any], settings: Settings, stream: Any) -> Callable[[], Handle]:
        target = self.choose_device(flat, settings.device)
        if not target.is_gpu or current.executor.pretended_gpu:
            return self._prepare_on_cpu(flat, settings, stream)
        call = self._check(flat, settings)
        if not self._geometry(settings).threads:
            return Handle
        if settings.debug:
            return functools.partial(self.launch, flat, settings, stream)
        with streams.using(target.index):
            make_plan = functools.partial(self._plan, self.variant(call, target), settings)
            if not call.has_host_arrays:
                plan = make_plan(call)
                plan.fix(values := values_of(call))
                return functools.partial(memory.submit, plan, call, values, stream)

        def staged() -> Handle:
            with streams.using(target.index, stream) as chosen:
                return staging.launch_staged(call, target.index, chosen, make_plan)

        return staged

    def choose_device(self, flat: Sequence[Any], device: DeviceLike) -> Device:
        if pretended := current.executor.pretended_gpu:
            return pretended
        chosen = None if isinstance(device, str) and device == "auto" else devices.resolve(device)
        origin = "device="
        for position in self._arrays:
            if (index := arrays.gpu_index(_unmapped(flat[position]))) is None:
                continue
            parameter = self.signature.parameters[position]
            if chosen is None or (device == "cuda" and origin == "device="):
                chosen, origin = devices.gpu(index), f"'{parameter.name}'"
            elif chosen.index != index:
                raise parameter.refuse(ValueError, f"an array on {chosen.name}, like {origin}", f"one on cuda:{index}")
        return chosen or devices.resolve("auto")

    def report(self, call: Call, capability: int, *, in_full: bool = False) -> Report:
        """Finding a lint's lines takes a second compile, so for an allowed lint only a full report does it."""
        build = functools.partial(self.source.binary, call.arguments, capability)
        unlocated = [lint for lint, level in self.options.lints.items() if level == "allow" and not in_full]
        return report.analyse(self.name, capability, call.arguments, build(), lambda: build(lineinfo=True), unlocated)

    def variant(self, call: Call, device: Device) -> Variant:
        def load() -> Variant:
            found = self.report(call, device.capability)
            report.enforce(found, self.options)
            return self._configured(self.source.binary(call.arguments, device.capability), found, device)

        return self.variants.get((self.source.digest, device.index, *(each.key for each in call.arguments)), load)

    # A launch like an earlier one

    def _repeat(self, layout: Layout, flat: Sequence[Any], stream: Any) -> Handle | None:
        if (plan := self.plans.find(layout)) is None or (chosen := streams.choose(plan.device, stream)) is None:
            return None
        values, keep = list(flat), flat
        for number, position in enumerate(plan.address_slots):
            values[position] = layout.addresses[number]
        if layout.has_tensors:
            self._note_writes(flat)
            streams.follow_pytorch(chosen, plan.device)
            if current.executor.is_capturing:  # a view holds the storage, even if the tensor is given another
                keep = [*map(arrays.as_array, layout.arrays)]
        return order.submit(plan, chosen, keep, values)

    def _layout(self, flat: Sequence[Any], settings: Settings) -> Layout:
        """A scalar counts only by its type, because its range is tested whenever it is packed."""
        key: list[Any] = [settings, type(settings.over), type(settings.grid), type(settings.block), *map(type, flat)]
        for position in self._constants:
            if settings.specialize or not _is_plain_number(flat[position]):
                key.append(token(flat[position]))
        return Layout(self._arrays_and_lengths(flat), key)

    def _remember(self, layout: Layout, plan: Plan, allow_aliasing: bool) -> None:
        # With no arrays, nothing in the layout would say which GPU the launch is for.
        if plan.address_slots:
            regions = [each._replace(slot=plan.address_slots.index(each.slot)) for each in plan.regions]
            self.plans.add(layout, () if allow_aliasing else regions, plan)

    # A launch in full

    def _imported(self, flat: Sequence[Any]) -> Sequence[Any]:
        """With CuPy views for the device arrays of libraries that a `Layout` cannot read."""
        imported = list(flat)
        for position in self._arrays:
            if not (arrays.on_gpu(flat[position]) or arrays.is_gpu_tensor(flat[position])):
                info = arrays.inspect(flat[position])
                if info is not None and info.device is not None and info.writable:
                    imported[position] = info.array
        return imported

    def _check(self, flat: Sequence[Any], settings: Settings) -> Call:
        return check(self.signature, flat, allow_aliasing=settings.allow_aliasing, specialize=settings.specialize)

    def _geometry(self, settings: Settings, limit: int | None = None) -> Geometry:
        limit = limit or self.options.max_threads or MAX_THREADS
        return geometry(self.name, settings.over, settings.grid, settings.block, limit)

    def _is_postponed(self, call: Call, device: Device) -> bool:
        size = functools.partial(self.source.work_to_compile, call.arguments, device.capability)
        compile_it = functools.partial(self.report, call, device.capability)
        return current.executor.postpones((self, *(each.key for each in call.arguments)), size, compile_it)

    def _configured(self, binary: Binary, found: Report, device: Device) -> Variant:
        variant = Variant(binary, found, device, self.source.place)
        if self.options.configure:
            self.options.configure(variant)
        return variant

    def _plan(self, variant: Variant, settings: Settings, call: Call) -> Plan:
        return Plan(call, variant, self._geometry(settings, variant.max_threads), self.source)

    def _launch_debug(self, call: Call, device: Device, settings: Settings, stream: Any) -> Handle:
        """It waits for the kernel, so that the error comes from this call."""
        source = self.source
        if not isinstance(source, PythonSource):
            raise ValueError(f"{self.name} is PTX, to which debug=True cannot add checks")
        if streams.is_capturing(stream):
            raise ValueError(f"{self.name}: debug=True waits for the kernel, which a graph cannot do")
        if not self._geometry(settings).threads:
            return Handle()

        def load() -> Variant:
            binary = source.binary(call.arguments, device.capability, debug=True)
            return self._configured(binary, self.report(call, device.capability), device)

        variant = self.variants.get((repr(source.key(call.arguments)), source.snapshot.locations, device.index), load)
        make_plan = functools.partial(self._plan, variant, settings)
        if call.has_host_arrays:
            staging.launch_staged(call, device.index, stream, make_plan).wait()
        else:
            order.submit(make_plan(call), stream, call, values_of(call)).wait()
        return Handle()

    # A launch with no GPU

    def _prepare_on_cpu(self, flat: Sequence[Any], settings: Settings, stream: Any) -> Callable[[], Handle]:
        executor = current.executor
        for position in self._arrays:
            executor.before_use(flat[position])
        call, shape, card = self._check(flat, settings), self._geometry(settings), executor.pretended_gpu
        if stream is not None:
            raise ValueError(f"{self.name}: stream= needs a GPU, and this launch is on the CPU")
        if not shape.threads:
            return Handle
        capability = card.capability if card else self.options.only_capability or DEFAULT_CAPABILITY
        launch = Launch(self._kernel, tuple(self.signature.rebuild(flat)), *shape, self, call, capability)
        if card:
            refuse_excess_shared(self.name, call.shared_bytes, card.max_shared_bytes)
        run = None
        if executor.simulates:
            run = simulator.prepare(
                self.source, call, shape, debug=settings.debug, allow_aliasing=settings.allow_aliasing
            )
        if not card:
            self._lint(call, capability)
        reads = [info.array for parameter, info in call.arrays if parameter.kind is not Kind.OUT]
        writes = [info.array for parameter, info in call.arrays if parameter.kind in WRITTEN]
        is_current = self.source.currency()

        def again() -> Handle:
            current.executor.after_pretended_launch(launch)
            current.executor.depends_on(is_current)
            if run is not None:
                run_on_host(run, launch)
            current.executor.after_use(reads, writes)
            return Handle()

        return again

    def _lint(self, call: Call, capability: int) -> None:
        key = self.source.digest, *(each.key for each in call.arguments)
        if key not in self._linted and compat.compiler_problem() is None:
            report.enforce(self.report(call, capability), self.options)
            self._linted.add(key)


def _unmapped(value: Any) -> Any:
    return value.array if isinstance(value, MappedArray) else value


def _is_plain_number(value: Any) -> bool:
    return type(value) is float or (type(value) is int and value.bit_length() < 64)
