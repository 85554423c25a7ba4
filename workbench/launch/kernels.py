"""The kernel object, and the two ways to make one."""

import functools
import math
import re
from collections.abc import Callable, Mapping, Sequence
from types import FunctionType
from typing import TYPE_CHECKING, Any, overload

from workbench import device as devices
from workbench._runtime import order, streams
from workbench._runtime.observing import this_thread
from workbench._runtime.order import Handle
from workbench.device import Device, DeviceLike
from workbench.launch._call.checks import check
from workbench.launch._call.geometry import DEFAULT_THREADS, MAX_THREADS, Shape, geometry
from workbench.launch._call.launcher import DEFAULT_CAPABILITY, Launcher
from workbench.launch._call.plan_cache import Settings
from workbench.launch._call.signature import Signature
from workbench.launch._compile import ptxas
from workbench.launch._compile.compiler import PythonSource
from workbench.launch._compile.external import PtxSource
from workbench.launch._compile.options import Options
from workbench.launch._compile.variants import CacheInfo, Variant
from workbench.launch.report import Report

if TYPE_CHECKING:
    import pandas as pd


class Kernel:
    """Made by `kernel` or `load_ptx`. Kernel arguments are positional; keywords belong to the launch."""

    def __init__(self, source: PythonSource | PtxSource) -> None:
        self._source, self._signature, self._options = source, source.signature, source.options
        self.name = self._signature.kernel
        self._launcher = Launcher(self, source)
        self._choose_device = self._launcher.choose_device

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

    def launch(
        self,
        *arguments: Any,
        over: Shape | None = None,
        grid: Shape | None = None,
        block: Shape | None = None,
        stream: Any = None,
        device: DeviceLike = "auto",
        allow_aliasing: bool = False,
        specialize: bool = True,
        debug: bool = False,
    ) -> None:
        """Check the arguments, run the kernel, and return once it and any copy back to the host have ended.

        Args:
            arguments: One for each of the kernel's parameters.
            over: How many elements get a thread each, along one to three axes. The last block may have spare threads.
            grid: The number of blocks along one to three axes, in place of `over`.
            block: The number of threads of a block along one to three axes. With `over` it is 256 unless given.
            stream: A CuPy, PyTorch or Numba stream. The default is CuPy's current one.
            device: Where to run. "auto" follows the device arrays, and without any takes the usual device.
            allow_aliasing: Lets a written array share memory with another argument.
            specialize: False passes Const values as ordinary arguments, so that a new value needs no compiling.
            debug: Checks every index on a GPU, and looks for races in shared memory on the simulator.
        """
        shape = {"over": over, "grid": grid, "block": block}
        options = {"allow_aliasing": allow_aliasing, "specialize": specialize, "debug": debug}
        self.launch_async(*arguments, **shape, stream=stream, device=device, **options).wait()  # type: ignore[arg-type]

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
        debug: bool = False,
    ) -> Handle:
        """Like `launch`, but only queues the kernel. The handle has `ready()` and `wait()`, and can be awaited."""
        flat = self._signature.flatten(arguments)
        settings = over, grid, block, device, allow_aliasing, specialize, debug
        found = self._launcher.plans.find(flat, settings)
        if found is not None and this_thread.dry_run is None and (stream is None or not this_thread.watchers):
            plan, values, has_tensors = found
            if (chosen := streams.choose(plan.device, stream)) is not None:
                if has_tensors:
                    streams.follow_pytorch(chosen, plan.device)
                return order.submit(plan, chosen, flat, values)
        return self._launcher.launch(flat, Settings(*settings), stream)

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
        debug: bool = False,
    ) -> Callable[[], Handle]:
        """Check a launch once, and return a function that queues it, with the code and the scalars as they are now."""
        settings = Settings(over, grid, block, device, allow_aliasing, specialize, debug)
        return self._launcher.bind(self._signature.flatten(arguments), settings, stream)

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
        usual = self._options.only_capability or target.capability or DEFAULT_CAPABILITY
        capability = int(arch[3:].removesuffix("a")) if arch else usual
        found = self._launcher.report(call, capability)
        if capability == target.capability and this_thread.dry_run is None:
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
        if not target.is_gpu or this_thread.dry_run is not None:
            return 1
        threads = math.prod(geometry(self.name, None, 1, block, self._options.max_threads or MAX_THREADS).block)
        with streams.using(target.index):
            call = check(self._signature, flat, allow_aliasing=True, specialize=True)
            return self._launcher.variant(call, target)._resident_blocks(threads, call.shared_bytes) * target.processors

    def tune(self, *arguments: Any, **keywords: Any) -> "pd.DataFrame":
        """Try block sizes and Const values on copies of the arrays; see `workbench.launch.tuning.tune`."""
        from workbench.launch.tuning import tune

        return tune(self, arguments, **keywords)

    def cache_info(self) -> CacheInfo:
        cache = self._launcher.variants
        return CacheInfo(
            cache.hits + self._launcher.plans.hits, cache.misses, self._source.compiles, len(cache.loaded), cache.limit
        )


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
