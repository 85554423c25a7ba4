"""Copies between the host and a GPU. Each waits for the launches that use its array, and for itself.

A large copy goes through a page-locked buffer, which several threads fill or empty. The driver would use one thread,
and spend most of its time on the first touch of each page.
"""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from workbench._runtime import memory, streams
from workbench.device import resolve

_BUFFER_BYTES = 64 << 20
_THREAD_BYTES = 2 << 20  # less is not worth a thread
_MOST_THREADS = 8

_pool = ThreadPoolExecutor(_MOST_THREADS, "spiking-copy")


def to_host(array: Any, out: np.ndarray | None = None) -> np.ndarray:
    out = np.empty(array.shape, array.dtype) if out is None else out
    if array.size:
        memory.synchronize(array, write=False)
        with streams.using(array.data.device_id):
            if out.nbytes < 2 * _THREAD_BYTES:
                array.get(out=out)
            else:
                flat = array.ravel()
                for part, buffer in _parts(out):
                    flat[part].get(out=buffer)
                    _copy(out.reshape(-1)[part], buffer)
    return out


def to_device(array: Any, values: np.ndarray) -> None:
    if array.size:
        values = np.ascontiguousarray(values, array.dtype)
        memory.synchronize(array)
        with streams.using(array.data.device_id) as stream:
            if values.nbytes < 2 * _THREAD_BYTES:
                array.set(values)
                return
            for part, buffer in _parts(values):
                _copy(buffer, values.reshape(-1)[part])
                array.reshape(-1)[part].set(buffer)
                stream.synchronize()


def _parts(host: np.ndarray) -> Iterator[tuple[slice, np.ndarray]]:
    buffer = memory.pinned_empty((_BUFFER_BYTES // host.itemsize,), host.dtype)
    for start in range(0, host.size, buffer.size):
        used = buffer[: host.size - start]
        yield slice(start, start + used.size), used


def _copy(target: np.ndarray, source: np.ndarray) -> None:
    threads = max(1, min(source.nbytes // _THREAD_BYTES, _MOST_THREADS, resolve("cpu").processors))
    list(_pool.map(np.copyto, np.array_split(target, threads), np.array_split(source, threads)))
