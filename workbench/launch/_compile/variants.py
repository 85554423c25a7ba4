"""Compiled variants loaded on a GPU, and the bounded cache of them that each kernel keeps."""

import threading
import warnings
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable, Hashable
from ctypes import c_int, c_size_t, c_void_p
from typing import NamedTuple

from workbench import _driver
from workbench.device import Device
from workbench.launch._compile.binary import Binary
from workbench.launch.errors import RecompileWarning
from workbench.launch.report import Report

_MAX_THREADS, _STATIC_SHARED, _MAX_DYNAMIC_SHARED, _SHARED_CARVEOUT, _LARGE_CLUSTERS = 0, 1, 8, 9, 14
_THREADS_PER_PROCESSOR = 39
_SHARED_WITHOUT_OPT_IN = 48 * 1024
_CHURN_LAUNCHES = 16

# Launches in flight, bound launches and graphs all hold their variant, so a collected one is idle. It is unloaded
# at the next load, because a collection can happen at a moment when the driver must not be called.
_unused_modules: deque[tuple[int, c_void_p]] = deque()
every_variant: "weakref.WeakSet[Variant]" = weakref.WeakSet()


class Variant:
    """One compiled form of a kernel, loaded on one GPU. The configure hook receives it."""

    def __init__(self, binary: Binary, report: Report, device: Device, place: str = "") -> None:
        self.report, self.device, self._symbol, self._place = report, device, binary.symbol, place
        every_variant.add(self)
        while _unused_modules:
            index, module = _unused_modules.popleft()
            _driver.activate(index)
            _driver.library().cuModuleUnload(module)
        _driver.activate(device.index)
        module = c_void_p(_driver.fetch(c_void_p, "cuModuleLoadData", binary.cubin))
        weakref.finalize(self, _unused_modules.append, (device.index, module))
        self.function = c_void_p(_driver.fetch(c_void_p, "cuModuleGetFunction", module, binary.symbol.encode()))
        self.max_threads: int = _driver.fetch(c_int, "cuFuncGetAttribute", _MAX_THREADS, self.function)
        self._static_shared: int = _driver.fetch(c_int, "cuFuncGetAttribute", _STATIC_SHARED, self.function)
        self._dynamic_shared = _SHARED_WITHOUT_OPT_IN - self._static_shared

    def set_attribute(self, attribute: int, value: int) -> None:
        """Set a CUfunction_attribute."""
        _driver.call("cuFuncSetAttribute", self.function, int(attribute), int(value))

    def prefer_shared_memory(self, percent: int) -> None:
        """Ask for this share of the multiprocessor's L1 cache as shared memory."""
        self.set_attribute(_SHARED_CARVEOUT, percent)

    def _allow_large_clusters(self) -> None:
        self.set_attribute(_LARGE_CLUSTERS, 1)

    def _reserve_shared(self, dynamic_bytes: int) -> None:
        if dynamic_bytes <= self._dynamic_shared:
            return
        refuse_excess_shared(self.report.name, self._static_shared + dynamic_bytes, self.device.max_shared_bytes)
        self.set_attribute(_MAX_DYNAMIC_SHARED, dynamic_bytes)
        self._dynamic_shared = dynamic_bytes

    def _resident_blocks(self, threads: int, dynamic_bytes: int) -> int:
        """For one multiprocessor."""
        _driver.activate(self.device.index)
        self._reserve_shared(dynamic_bytes)
        query = "cuOccupancyMaxActiveBlocksPerMultiprocessor"
        return int(_driver.fetch(c_int, query, self.function, threads, c_size_t(dynamic_bytes)))

    def _occupancy(self, threads: int, dynamic_bytes: int) -> float:
        room = _driver.fetch(c_int, "cuDeviceGetAttribute", _THREADS_PER_PROCESSOR, self.device.index)
        return float(self._resident_blocks(threads, dynamic_bytes) * threads / room)


def refuse_excess_shared(kernel: str, needed_bytes: int, limit_bytes: int) -> None:
    if needed_bytes > limit_bytes:
        raise ValueError(f"{kernel} needs {needed_bytes} bytes of shared memory a block; the limit is {limit_bytes}")


class CacheInfo(NamedTuple):
    hits: int  # launches that found their variant loaded
    misses: int  # variants loaded, from the disk cache or the compiler
    compiles: int  # runs of the compiler
    variants: int  # held now
    max_variants: int


class VariantCache:
    def __init__(self, kernel: str, limit: int, on_evict: Callable[[], None]) -> None:
        self.kernel, self.limit, self._on_evict = kernel, limit, on_evict
        self.hits = self.misses = 0
        self.loaded: OrderedDict[Hashable, Variant] = OrderedDict()
        self._lock = threading.RLock()
        self._hits_at_misses: deque[int] = deque(maxlen=_CHURN_LAUNCHES)
        self._warned = False

    def get(self, key: Hashable, load: Callable[[], Variant]) -> Variant:
        with self._lock:
            if key in self.loaded:
                self.hits += 1
                self.loaded.move_to_end(key)
                return self.loaded[key]
            variant = self.loaded[key] = load()
            self.misses += 1
            if len(self.loaded) > self.limit:
                self.loaded.popitem(last=False)
                self._on_evict()
            self._watch_churn()
            return variant

    def _watch_churn(self) -> None:
        recent = self._hits_at_misses
        recent.append(self.hits)
        if not self._warned and len(recent) == _CHURN_LAUNCHES and recent[-1] - recent[0] <= 1:
            self._warned = True
            message = (
                f"{self.kernel}: nearly every launch compiles a new variant. Make a Const that keeps changing "
                "an ordinary parameter, or launch with specialize=False"
            )
            warnings.warn(message, RecompileWarning, stacklevel=2)
