"""Compiled variants loaded on a GPU, and the bounded cache of them that each kernel keeps."""

import threading
import warnings
import weakref
from collections import deque
from collections.abc import Callable, Hashable
from ctypes import c_void_p
from typing import Any, NamedTuple

from cachetools import LRUCache

from workbench import _driver
from workbench._tracebacks import users_stacklevel
from workbench.device import Device
from workbench.launch._compile.binary import Binary
from workbench.launch._compile.gpu_checks import FailureRecord, reserve_stack
from workbench.launch.errors import RecompileWarning
from workbench.launch.report import Report

_SHARED_WITHOUT_OPT_IN = 48 * 1024
_CHURN_LAUNCHES = 16

# Launches in flight, bound launches and graphs all hold their variant, so a collected one is idle. It is unloaded
# at the next load, because a collection can happen at a moment when the driver must not be called.
_unused_modules: deque[tuple[int, Any]] = deque()
every_variant: "weakref.WeakSet[Variant]" = weakref.WeakSet()


class Variant:
    """One compiled form of a kernel, loaded on one GPU. The configure hook receives it."""

    def __init__(self, binary: Binary, report: Report, device: Device, place: str = "") -> None:
        self.report, self.device, self._symbol, self._place = report, device, binary.symbol, place
        every_variant.add(self)
        while _unused_modules:
            index, module = _unused_modules.popleft()
            _driver.activate(index)
            _driver.bindings().cuModuleUnload(module)
        _driver.activate(device.index)
        module = _driver.request("cuModuleLoadData", binary.cubin)
        weakref.finalize(self, _unused_modules.append, (device.index, module))
        self._function = _driver.request("cuModuleGetFunction", module, binary.symbol.encode())
        self.function = c_void_p(int(self._function))
        record = FailureRecord.of(report.name, device.index, int(module))
        self._checks = (record,) if record else ()
        reserve_stack(int(module), self._attribute("LOCAL_SIZE_BYTES"))
        self.max_threads = self._attribute("MAX_THREADS_PER_BLOCK")
        self._static_shared = self._attribute("SHARED_SIZE_BYTES")
        self._dynamic_shared = min(_SHARED_WITHOUT_OPT_IN, device.max_shared_bytes) - self._static_shared

    def set_attribute(self, attribute: int, value: int) -> None:
        """Set a CUfunction_attribute, given as a number or as a member of that enumeration in cuda-bindings."""
        member = _driver.bindings().CUfunction_attribute(int(attribute))
        _driver.request("cuFuncSetAttribute", self._function, member, int(value))

    def prefer_shared_memory(self, percent: int) -> None:
        """Ask for this share of the multiprocessor's L1 cache as shared memory."""
        self.set_attribute(_function_attribute("PREFERRED_SHARED_MEMORY_CARVEOUT"), percent)

    def _attribute(self, name: str) -> int:
        return int(_driver.request("cuFuncGetAttribute", _function_attribute(name), self._function))

    def _allow_large_clusters(self) -> None:
        self.set_attribute(_function_attribute("NON_PORTABLE_CLUSTER_SIZE_ALLOWED"), 1)

    def _reserve_shared(self, dynamic_bytes: int) -> None:
        if dynamic_bytes <= self._dynamic_shared:
            return
        refuse_excess_shared(self.report.name, self._static_shared + dynamic_bytes, self.device.max_shared_bytes)
        self.set_attribute(_function_attribute("MAX_DYNAMIC_SHARED_SIZE_BYTES"), dynamic_bytes)
        self._dynamic_shared = dynamic_bytes

    def _resident_blocks(self, threads: int, dynamic_bytes: int) -> int:
        """For one multiprocessor."""
        _driver.activate(self.device.index)
        self._reserve_shared(dynamic_bytes)
        query = "cuOccupancyMaxActiveBlocksPerMultiprocessor"
        return int(_driver.request(query, self._function, threads, dynamic_bytes))

    def _occupancy(self, threads: int, dynamic_bytes: int) -> float:
        limit = _driver.bindings().CUdevice_attribute.CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR
        room = _driver.request("cuDeviceGetAttribute", limit, self.device.index)
        return float(self._resident_blocks(threads, dynamic_bytes) * threads / room)


def _function_attribute(name: str) -> Any:
    return getattr(_driver.bindings().CUfunction_attribute, f"CU_FUNC_ATTRIBUTE_{name}")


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
        self.loaded: LRUCache[Hashable, Variant] = LRUCache(limit)
        self._lock = threading.RLock()
        self._hits_at_misses: deque[int] = deque(maxlen=_CHURN_LAUNCHES)
        self._warned = False

    def get(self, key: Hashable, load: Callable[[], Variant]) -> Variant:
        with self._lock:
            if key in self.loaded:
                self.hits += 1
                return self.loaded[key]
            if len(self.loaded) == self.limit:
                self._on_evict()
            variant = self.loaded[key] = load()
            self.misses += 1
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
            warnings.warn(message, RecompileWarning, stacklevel=users_stacklevel())
