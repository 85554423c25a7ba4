"""The kernel object, and the two ways to make one."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from types import FunctionType
from typing import TYPE_CHECKING, Any, overload

from workbench import device as devices
from workbench._runtime import streams
from workbench._runtime.executors import current
from workbench._runtime.order import Handle
from workbench._tracebacks import drop_our_frames, short_traceback
from workbench.device import Device, DeviceLike
from workbench.launch import _tuning
from workbench.launch._call.checks import check
from workbench.launch._call.geometry import DEFAULT_THREADS, MAX_THREADS, Shape, geometry
from workbench.launch._call.launcher import DEFAULT_CAPABILITY, Launcher, Settings
from workbench.launch._call.signature import Signature
from workbench.launch._compile import ptxas
from workbench.launch._compile.compiler import PythonSource
from workbench.launch._compile.external import PtxSource
from workbench.launch._compile.options import Options, spelled_out
from workbench.launch._compile.variants import CacheInfo, Variant
from workbench.launch.report import Report, capability_of

if TYPE_CHECKING:
    import pandas as pd


class Kernel:
    """What `kernel` and `load_ptx` make. Its own arguments are positional, and keywords belong to the launch.

    >>> @launch.kernel
    ... def count(x: launch.InOut[np.int32]):
    ...     x[0] += 1
    >>> x = np.zeros(1, np.int32)
    >>> count[1, 1](x)
    >>> count.launch_async(x, grid=1, block=1).wait()
    >>> x.tolist()
    [2]
    """

    def __init__(self, source: PythonSource | PtxSource) -> None:
        self._source, self._signature, self._options = source, source.signature, source.options
        self.name = self._signature.kernel
        self._launcher = Launcher(self, source)

    def __repr__(self) -> str:
        return f"<kernel {self.name}({', '.join(field.name for field in self._signature.fields)})>"

    def __reduce__(self) -> tuple[Any, ...]:
        """Dask sends a notebook's kernels to its workers; what is loaded on a GPU stays behind."""
        source = self._source
        code = source.function if isinstance(source, PythonSource) else source.ptx
        return _restore, (type(source), code, self._signature, self._options)

    @short_traceback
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
            debug: Checks indices into shared memory too on a GPU, and watches every thread for races on the simulator.
        """
        settings = Settings(over, grid, block, device, allow_aliasing, specialize, debug)
        try:
            self._launcher.launch(self._signature.flatten(arguments), settings, stream).wait()
        except Exception as error:
            drop_our_frames(error)
            raise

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
        settings = Settings(over, grid, block, device, allow_aliasing, specialize, debug)
        try:
            return self._launcher.launch(self._signature.flatten(arguments), settings, stream)
        except Exception as error:
            drop_our_frames(error)
            raise

    @short_traceback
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

    @short_traceback
    def report(
        self, *arguments: Any, arch: str | None = None, block: Shape = DEFAULT_THREADS, specialize: bool = True
    ) -> Report:
        """Compile for these arguments, and give the figures and lints. Needs no GPU.

        `arch` defaults to the GPU's, or "sm_90". `block` is the one for which occupancy is worked out.
        """
        flat = self._signature.flatten(arguments)
        call = check(self._signature, flat, allow_aliasing=True, specialize=specialize)
        target = self._launcher.choose_device(flat, "auto")
        usual = self._options.only_capability or target.capability or DEFAULT_CAPABILITY
        capability = usual if arch is None else capability_of(arch)
        found = self._launcher.report(call, capability, in_full=True)
        if capability == target.capability and not current.executor.pretended_gpu:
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

    @short_traceback
    def resident_blocks(self, *arguments: Any, block: Shape, device: DeviceLike = "auto") -> int:
        """How many blocks the whole GPU runs at once: the size of a persistent or cooperative grid."""
        flat = self._signature.flatten(arguments)
        target = self._launcher.choose_device(flat, device)
        if not target.is_gpu or current.executor.pretended_gpu:
            return 1
        threads = math.prod(geometry(self.name, None, 1, block, self._options.max_threads or MAX_THREADS).block)
        with streams.using(target.index):
            call = check(self._signature, flat, allow_aliasing=True, specialize=True)
            return self._launcher.variant(call, target)._resident_blocks(threads, call.shared_bytes) * target.processors

    @short_traceback
    def tune(
        self,
        *arguments: Any,
        over: Any = None,
        grid: Any = None,
        block: Any = None,
        constants: Mapping[str, Any] | None = None,
        reference: Callable[..., Any] | None = None,
        tolerance: float | None = None,
        repeats: int = 9,
        flush_l2: bool = False,
        debug: bool = False,
        progress: bool = True,
        device: DeviceLike = "auto",
    ) -> "pd.DataFrame":
        """Try block sizes and constants on copies of the arrays, and give a row for each combination, fastest first.

        Args:
            arguments: One for each of the kernel's parameters.
            over: As for `launch`, or a function of a dict that holds "block" and the constants.
            grid: Likewise.
            block: A list of the block shapes to try, or a function of that dict, which ties the block to a constant.
            constants: Lists of values to try, by the name of a Const or Shared parameter. A function of that dict
                may stand for a list.
            reference: A function that writes the right output into NumPy copies of the arguments. Without one, the
                variants are only compared with each other, and if they disagree none is "ok".
            tolerance: How far a float may be off, as a share of the largest value. The default is 2, 128 or 4,096
                units in the last place for 16, 32 or 64 bits.
            repeats: How many runs of each variant to time.
            flush_l2: Empties the GPU's L2 cache before each timed launch.
            debug: Checks each variant's indices in its first run.
            progress: Whether to show a progress bar.
            device: Where to run. On the CPU the variants are checked but not timed.
        """
        return _tuning.tune(
            self._launcher,
            arguments,
            over=over,
            grid=grid,
            block=block,
            constants=constants,
            reference=reference,
            tolerance=tolerance,
            repeats=repeats,
            flush_l2=flush_l2,
            debug=debug,
            progress=progress,
            device=device,
        )

    def cache_info(self) -> CacheInfo:
        """How often a launch found its variant loaded, and how often one was loaded or compiled."""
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
@spelled_out
@short_traceback
def kernel(function: Callable[..., Any] | None = None, /, **options: Any) -> Any:
    """Make a kernel of an annotated function. Nothing is compiled until the first launch or report.

    Args:
        function: Its parameters are annotated with number types, `In`, `Out`, `InOut`, `Atomic`, `Const` or `Shared`.
        lints: "allow", "warn" or "deny" by lint, as in {"double-precision": "deny"}.
        configure: A function that is given each loaded variant before its first launch. The variant has `report`,
            `device`, `set_attribute(attribute, value)` and `prefer_shared_memory(percent)`.
        max_variants: How many variants stay loaded.
        fastmath: Allows approximate division, roots and transcendental functions.
        max_threads: The largest block, as in CUDA's launch bounds.
        min_blocks: How many such blocks a multiprocessor must be able to hold.
        max_registers: The most registers that a thread may have.
        cooperative: Makes all blocks resident at once, so that they can wait for each other.
        cluster: The number of blocks in a cluster, on sm_90 and newer.
        early_start: Lets the kernel start before the last one has ended, on sm_90 and newer.
        arch: "sm_90a" opens the instructions that only sm_90 has, such as wgmma.
        literals: "data", np.float32 or np.float64: the precision that numbers in the code take, in place of float64.
        boundscheck: False leaves a GPU's indices unchecked. The simulator and `debug=True` check them in any case.
        racecheck: False lets threads race on the simulator, for a race that is meant.

    >>> from numba import cuda
    >>> @launch.kernel(literals="data")
    ... def halve(x: launch.InOut[np.float32]):
    ...     i = cuda.grid(1)
    ...     if i < x.size:
    ...         x[i] *= 0.5
    >>> x = np.float32([2, 4, 6])
    >>> halve.launch(x, over=x.size)
    >>> x.tolist()
    [1.0, 2.0, 3.0]
    """
    chosen = Options(**options)

    @short_traceback
    def make(function: Any) -> Kernel:
        function = getattr(function, "py_func", function)
        if not isinstance(function, FunctionType):
            raise TypeError(f"kernel takes a Python function, got {function!r}")
        made = Kernel(PythonSource(function, Signature.of(function), chosen))
        made.__doc__ = function.__doc__
        return made

    return make if function is None else make(function)


@spelled_out
@short_traceback
def load_ptx(ptx: str | bytes, entry: str, params: Mapping[str, Any] | Sequence[Any], **options: Any) -> Kernel:
    """Make a kernel of another compiler's PTX. It runs only on a GPU, and each array is passed as a pointer.

    Args:
        ptx: The PTX text.
        entry: The name of the kernel in it.
        params: The annotations of its parameters in order, as a dict by name or as a list.

    The other keywords are those of `kernel`.
    """
    text = ptx.decode() if isinstance(ptx, bytes) else ptx
    if not isinstance(text, str):
        raise TypeError(f"ptx must be the PTX text, got {type(ptx).__name__}")
    named = params if isinstance(params, Mapping) else {f"#{i}": each for i, each in enumerate(params)}
    return Kernel(PtxSource(text.strip("\0\ufeff"), Signature(entry, named), Options(**options)))
