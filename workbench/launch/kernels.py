"""The kernel object, which takes a call through checking, compiling, planning and ordering."""

import functools
import math
import re
from collections.abc import Callable, Hashable, Mapping, Sequence
from types import FunctionType
from typing import TYPE_CHECKING, Any, overload

from workbench import device as devices
from workbench._runtime import arrays, order, recording, streams
from workbench._runtime.order import Handle
from workbench.device import Device, DeviceLike
from workbench.launch import report
from workbench.launch._call import staging
from workbench.launch._call.checks import Call, check
from workbench.launch._call.geometry import DEFAULT_THREADS, MAX_THREADS, Geometry, Shape, geometry
from workbench.launch._call.plan import Plan
from workbench.launch._call.signature import ARRAYS, Signature
from workbench.launch._compile import diagnosis, ptxas
from workbench.launch._compile.compiler import PythonSource
from workbench.launch._compile.external import PtxSource
from workbench.launch._compile.options import Options
from workbench.launch._compile.variants import CacheInfo, Variant, VariantCache
from workbench.launch._simulator import interpreter
from workbench.launch.errors import CompileError
from workbench.launch.report import Report
from workbench.launch.tensor_maps import MappedArray
from workbench_kernels import compat
from workbench_kernels.dependencies import token
from workbench_kernels.params import Kind

if TYPE_CHECKING:
    import pandas as pd

_MAX_PLANS = 512
_DEFAULT_CAPABILITY = 90


class Kernel:
    """Made by `kernel` or `load_ptx`. Kernel arguments are positional; keywords belong to the launch."""

    def __init__(self, source: PythonSource | PtxSource) -> None:
        self._source, self._signature, self._options = source, source.signature, source.options
        self.name = self._signature.kernel
        kinds = [each.kind for each in self._signature.parameters]
        self._array_positions = [i for i, kind in enumerate(kinds) if kind in ARRAYS]
        self._keyed_positions = [i for i, kind in enumerate(kinds) if kind in (Kind.CONST, Kind.SHARED)]
        # Checks depend only on addresses, layouts, constants and launch keywords, so their outcome is kept by those.
        self._plans: dict[Hashable, Plan] = {}
        self._variants = VariantCache(self.name, self._options.max_variants, self._plans.clear)
        self._linted: set[Hashable] = set()

    def __repr__(self) -> str:
        return f"<kernel {self.name}({', '.join(field.name for field in self._signature.fields)})>"

    def __reduce__(self) -> tuple[Any, ...]:
        """Dask sends a notebook's kernels to its workers; what is loaded on a GPU stays behind."""
        source = self._source
        code = source.function if isinstance(source, PythonSource) else source.ptx
        return _restore, (type(source), code, self._signature, self._options)

    def __call__(self, *arguments: Any, **keywords: Any) -> None:
        raise TypeError(
            f"a kernel needs a launch shape: {self.name}.launch(..., over=n) or {self.name}[grid, block](...)"
        )

    def __getitem__(self, shape: Any) -> Callable[..., None]:
        if not isinstance(shape, tuple) or len(shape) not in (2, 3):
            raise TypeError(f"{self.name}[...] takes grid, block and optionally a stream; shared memory is a parameter")
        stream = shape[2] if len(shape) == 3 and shape[2] != 0 else None
        return functools.partial(self.launch, grid=shape[0], block=shape[1], stream=stream)

    def launch(self, *arguments: Any, **keywords: Any) -> None:
        """Like `launch_async`, but returns after the kernel and any copy back to the host."""
        self.launch_async(*arguments, **keywords).wait()

    def launch_async(
        self,
        *arguments: Any,
        over: Shape | None = None,
        grid: Shape | None = None,
        block: Shape | None = None,
        stream: Any = None,
        device: DeviceLike = "auto",
        allow_aliasing: bool = False,
        specialize: bool = True,
    ) -> Handle:
        """Check the arguments and queue the kernel, with a thread for each of `over` elements or on `grid`."""
        flat = self._signature.flatten(arguments)
        settings = over, grid, block, device, allow_aliasing, specialize
        if stream is None and self._plans and (plan := self._known_plan(flat, settings)) is not None:
            cuda = streams.cupy().cuda
            if cuda.runtime.getDevice() == plan.device:
                return order.submit(plan, cuda.get_current_stream(), flat, plan.convert(flat))
        target = self._choose_device(flat, device)
        if not target.is_gpu:
            return self._simulate(flat, settings, stream)
        with streams.using(target.index, stream) as chosen:
            if (plan := self._known_plan(flat, settings)) is not None:
                return order.submit(plan, chosen, flat, plan.convert(flat))
            call = check(self._signature, flat, allow_aliasing=allow_aliasing, specialize=specialize)
            if not self._geometry(over, grid, block).threads:
                return Handle()
            make_plan = functools.partial(self._plan, device=target, shape=(over, grid, block))
            if any(info.device is None for _, info in call.arrays):
                return staging.launch_staged(call, target.index, chosen, make_plan)
            plan = make_plan(call)
            if self._array_positions and (key := self._plan_key(flat, settings)) is not None:
                if len(self._plans) >= _MAX_PLANS:
                    self._plans.clear()
                self._plans[key] = plan
            return order.submit(plan, chosen, call, plan.convert(flat))

    def bind(
        self,
        *arguments: Any,
        over: Shape | None = None,
        grid: Shape | None = None,
        block: Shape | None = None,
        stream: Any = None,
        device: DeviceLike = "auto",
        allow_aliasing: bool = False,
        specialize: bool = True,
    ) -> Callable[[], Handle]:
        """Check once, and return a function that only queues this launch."""
        flat = self._signature.flatten(arguments)
        target = self._choose_device(flat, device)
        call = check(self._signature, flat, allow_aliasing=allow_aliasing, specialize=specialize)
        is_empty = not self._geometry(over, grid, block).threads
        if is_empty or not target.is_gpu or any(info.device is None for _, info in call.arrays):
            shape: dict[str, Any] = {"over": over, "grid": grid, "block": block, "stream": stream, "device": target}
            return lambda: self.launch_async(*arguments, **shape, allow_aliasing=allow_aliasing, specialize=specialize)
        index, cuda = target.index, streams.cupy().cuda
        with streams.using(index):
            plan = self._plan(call, target, (over, grid, block))
        plan.fill(plan.convert(flat))
        submit, current_device, current_stream = order.submit, cuda.runtime.getDevice, cuda.get_current_stream

        def again() -> Handle:
            if stream is None and current_device() == index:
                return submit(plan, current_stream(), call)
            with streams.using(index, stream) as chosen:
                return submit(plan, chosen, call)

        return again

    def report(
        self, *arguments: Any, arch: str | None = None, block: Shape = DEFAULT_THREADS, specialize: bool = True
    ) -> Report:
        """Compile for these arguments, and give the figures and lints. Needs no GPU.

        `arch` defaults to the GPU's, or "sm_90". `block` is the one for which occupancy is worked out.
        """
        flat = self._signature.flatten(arguments)
        call = check(self._signature, flat, allow_aliasing=True, specialize=specialize)
        target = self._choose_device(flat, "auto")
        if arch is not None and not (isinstance(arch, str) and re.fullmatch(r"sm_[0-9]{2,3}a?", arch)):
            raise ValueError(f'arch must be like "sm_90", got {arch!r}')
        usual = self._options.only_capability or target.capability or _DEFAULT_CAPABILITY
        capability = int(arch[3:].removesuffix("a")) if arch else usual
        found = self._report(call, capability)
        if capability == target.capability:
            threads = math.prod(geometry(self.name, None, 1, block).block)
            with streams.using(target.index):
                loaded = Variant(self._source.binary(call.arguments, capability), found, target)
                found.occupancy = loaded._occupancy(min(threads, loaded.max_threads), call.shared_bytes)
        return found

    def runs_on(self, device: DeviceLike = "auto") -> bool:
        """False if the kernel's `arch` is not this device's, or its assembler is not installed."""
        needed = self._options.only_capability
        found = device if isinstance(device, Device) else devices.resolve(device)
        return needed is None or (needed == found.capability and ptxas.find() is not None)

    def resident_blocks(self, *arguments: Any, block: Shape, device: DeviceLike = "auto") -> int:
        """How many blocks the whole GPU runs at once: the size of a persistent or cooperative grid."""
        flat = self._signature.flatten(arguments)
        target = self._choose_device(flat, device)
        if not target.is_gpu:
            return 1
        threads = math.prod(self._geometry(None, 1, block).block)
        with streams.using(target.index):
            call = check(self._signature, flat, allow_aliasing=True, specialize=True)
            return self._variant(call, target)._resident_blocks(threads, call.shared_bytes) * target.processors

    def tune(self, *arguments: Any, **keywords: Any) -> "pd.DataFrame":
        """Try block sizes and Const values on copies of the arrays; see `workbench.launch.tuning.tune`."""
        from workbench.launch.tuning import tune

        return tune(self, arguments, **keywords)

    def cache_info(self) -> CacheInfo:
        cache = self._variants
        return CacheInfo(cache.hits, cache.misses, self._source.compiles, len(cache.loaded), cache.limit)

    def _plan_key(self, flat: Sequence[Any], settings: tuple[Any, ...]) -> Hashable | None:
        array_type = streams.cupy().ndarray
        key = [settings]
        for position in self._array_positions:
            array = flat[position]
            if type(array) is array_type:
                key.append((array.data.ptr, array.shape, array.strides, array.dtype))
            elif array is None:
                key.append(())
            else:
                return None
        for position in self._keyed_positions:
            key.append((token(flat[position]),))
        # 256.0 and True equal integers but must be refused, and a list cannot be part of a key.
        for shape in settings[:3]:
            if not (shape is None or type(shape) is int or (type(shape) is tuple and {*map(type, shape)} == {int})):
                return None
        return tuple(key)

    def _known_plan(self, flat: Sequence[Any], settings: tuple[Any, ...]) -> Plan | None:
        plan = self._plans.get(self._plan_key(flat, settings))
        if plan is None or not self._source.is_current(plan.digest):
            return None
        self._variants.hits += 1
        return plan

    def _choose_device(self, flat: Sequence[Any], device: DeviceLike) -> Device:
        chosen = None if isinstance(device, str) and device == "auto" else devices.resolve(device)
        origin = "device="
        for position in self._array_positions:
            value = flat[position]
            if (index := arrays.gpu_index(value.array if isinstance(value, MappedArray) else value)) is None:
                continue
            parameter = self._signature.parameters[position]
            if chosen is None or (device == "cuda" and origin == "device="):
                chosen, origin = devices.gpu(index), f"'{parameter.name}'"
            elif chosen.index != index:
                raise parameter.refuse(ValueError, f"an array on {chosen.name}, like {origin}", f"one on cuda:{index}")
        return chosen or devices.resolve("auto")

    def _geometry(self, over: Any, grid: Any, block: Any, limit: int | None = None) -> Geometry:
        return geometry(self.name, over, grid, block, limit or self._options.max_threads or MAX_THREADS)

    def _report(self, call: Call, capability: int) -> Report:
        build = functools.partial(self._source.binary, call.arguments, capability)
        try:
            binary = build()
        except CompileError as error:
            if isinstance(self._source, PythonSource):
                raise diagnosis.located(error, self._source.snapshot) from None
            raise
        return report.analyse(self.name, capability, call.arguments, binary, lambda: build(lineinfo=True))

    def _variant(self, call: Call, device: Device) -> Variant:
        digest = self._source.digest

        def load() -> Variant:
            found = self._report(call, device.capability)
            report.enforce(found, self._options)
            variant = Variant(self._source.binary(call.arguments, device.capability), found, device)
            if self._options.configure:
                self._options.configure(variant)
            return variant

        return self._variants.get((digest, device.index, *(each.key for each in call.arguments)), load)

    def _plan(self, call: Call, device: Device, shape: tuple[Any, Any, Any]) -> Plan:
        variant = self._variant(call, device)
        fitted = self._geometry(*shape, variant.max_threads)
        return Plan(call, variant, fitted, self._source)

    def _simulate(self, flat: Sequence[Any], settings: tuple[Any, ...], stream: Any) -> Handle:
        over, grid, block, _, allow_aliasing, specialize = settings
        call = check(self._signature, flat, allow_aliasing=allow_aliasing, specialize=specialize)
        shape = self._geometry(over, grid, block)
        if stream is not None:
            raise ValueError(f"{self.name}: stream= needs a GPU, and this launch is on the CPU")
        if not shape.threads:
            return Handle()
        interpreter.refuse_unsupported(self._source, call, shape)
        assert isinstance(self._source, PythonSource)
        key = self._source.digest, *(each.key for each in call.arguments)
        if key not in self._linted and compat.compiler_problem() is None:
            report.enforce(self._report(call, _DEFAULT_CAPABILITY), self._options)
            self._linted.add(key)
        run = functools.partial(interpreter.simulate, self._source, call, shape)
        if (recorded := recording.simulated_recording()) is None:
            run()
        else:
            recorded.append(run)
        return Handle()


def _restore(kind: Any, code: Any, signature: Signature, options: Options) -> Kernel:
    return Kernel(kind(code, signature, options))


@overload
def kernel(function: Callable[..., Any], /, **options: Any) -> Kernel: ...
@overload
def kernel(**options: Any) -> Callable[[Callable[..., Any]], Kernel]: ...
def kernel(function: Callable[..., Any] | None = None, /, **options: Any) -> Any:
    """Make a kernel of an annotated function. Nothing is compiled until the first launch or report.

    Options: lints, configure, max_variants, fastmath, max_threads, min_blocks, max_registers, cooperative, cluster,
    early_start, arch and literals.
    """
    chosen = Options(**options)

    def make(function: Any) -> Kernel:
        function = getattr(function, "py_func", function)
        if not isinstance(function, FunctionType):
            raise TypeError(f"kernel takes a Python function, got {function!r}")
        made = Kernel(PythonSource(function, Signature.of(function), chosen))
        made.__doc__ = function.__doc__
        return made

    return make if function is None else make(function)


def load_ptx(ptx: str | bytes, entry: str, params: Mapping[str, Any] | Sequence[Any], **options: Any) -> Kernel:
    """A kernel from another compiler's PTX. `params` gives its annotations in order, as a dict by name or a list."""
    text = ptx.decode() if isinstance(ptx, bytes) else ptx
    if not isinstance(text, str):
        raise TypeError(f"ptx must be the PTX text, got {type(ptx).__name__}")
    named = params if isinstance(params, Mapping) else {f"#{i}": each for i, each in enumerate(params)}
    return Kernel(PtxSource(text.strip("\0\ufeff"), Signature(entry, named), Options(**options)))
