"""Running a translated kernel's blocks over the cores."""

import contextlib
import ctypes
import functools
import itertools
import math
import mmap
import sys
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np
from llvmlite import binding

from workbench._runtime import pieces
from workbench.launch._call.geometry import Geometry
from workbench.launch._simulator import messages, state, translation
from workbench.launch._simulator.scheduler import Outcome, run_blocks
from workbench.launch._simulator.translation import Translation
from workbench.launch._simulator.watch import Watch
from workbench_kernels import interrupts

_THREADS_PER_CHUNK = 1 << 16  # that a worker takes at a time, at most
_CHUNKS_PER_WORKER = 16  # at least, so that uneven blocks even out
_LEAST_PARALLEL_THREADS = 2048
_MAX_STACK_BYTES = 1 << 20
_STACK_MARGIN_BYTES = 1 << 14  # for the frames that are not checked
_CACHE_LINE_BYTES = 64
_MAP_NORESERVE = 0x4000

_library_numbers = itertools.count()
_idle_arenas: list["Arena"] = []


class Program:
    """A translation, loaded into this process. Its code is freed with it."""

    def __init__(self, translated: Translation) -> None:
        self.translated, self.number = translated, next(_library_numbers)
        self.plain = _load(translated.code, f"kernel{self.number}")
        self.watched = _load(translated.watched_code, f"watched_kernel{self.number}")


def _load(code: bytes, library: str) -> Any:
    """The addresses of its exports, by name."""
    builder = binding.JITLibraryBuilder().add_object_img(code).add_current_process()
    for name in translation.EXPORTS:
        builder.export_symbol(name)
    return builder.link(_linker(), library)


@functools.cache
def _linker() -> Any:
    translation.machine()
    return binding.create_lljit_compiler()


class Arena:
    """One worker's memory, as `state` lays it out. Only the pages that are touched cost anything."""

    def __init__(self) -> None:
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE
        reserved = mmap.mmap(-1, 2 * state.ARENA_BYTES, flags)
        with contextlib.suppress(OSError):  # one huge page for each stack would waste 2 MB
            reserved.madvise(mmap.MADV_NOHUGEPAGE)
        everything = np.frombuffer(reserved, np.uint8)
        self._bytes = everything[-everything.ctypes.data % state.ARENA_BYTES :][: state.ARENA_BYTES]
        self._start = self._bytes.ctypes.data
        self.workers = self._bytes[: state.WORKER.itemsize].view(state.WORKER)
        self.worker = self.workers[0]
        self._block: tuple[int, ...] = ()

    def set_up(
        self, program: Program, shape: Geometry, arguments: int, dynamic_bytes: int, watch: Watch | None
    ) -> None:
        if shape.block != self._block:
            self._place_threads(shape.block)
        translated, worker = program.translated, self.worker
        shared_bytes = (
            translated.dynamic_shared_offset + dynamic_bytes if dynamic_bytes else translated.static_shared_bytes
        )
        self.shared = self._bytes[state.SHARED_OFFSET :][:shared_bytes]
        worker["log"], worker["log_full"] = watch.start(self.shared) if watch else (0, 0)
        code = program.watched if watch else program.plain
        worker["entry"], worker["switch"] = code["fiber"], code["switch"]
        worker["arguments"], worker["dynamic_shared_bytes"] = arguments, dynamic_bytes
        for axis, threads, blocks in zip("xyz", shape.block, shape.grid, strict=True):
            worker[f"ntid_{axis}"], worker[f"nctaid_{axis}"] = threads, blocks

    def _place_threads(self, block: tuple[int, ...]) -> None:
        count = math.prod(block)
        threads = self.threads = self._bytes[state.THREADS_OFFSET :][: count * state.THREAD.itemsize].view(state.THREAD)
        numbers = np.arange(count)
        threads["tid_z"], threads["tid_y"], threads["tid_x"] = np.unravel_index(numbers, block[::-1])
        threads["laneid"] = numbers % state.WARP
        pages = min(_MAX_STACK_BYTES, (state.ARENA_BYTES - state.STACKS_OFFSET) // count) // mmap.PAGESIZE
        # An odd number of pages, less a cache line, spreads the stacks' tops over the sets of every cache.
        stride = ((pages - 1) | 1) * mmap.PAGESIZE - _CACHE_LINE_BYTES
        threads["stack_top"] = self._start + state.STACKS_OFFSET + (numbers + 1) * stride - 16
        self.worker["stack_bytes"] = stride - _STACK_MARGIN_BYTES
        self.worker["threads_end"] = threads.ctypes.data + threads.nbytes
        self._block = block


@contextlib.contextmanager
def _borrowed_arena() -> Iterator[Arena]:
    try:
        arena = _idle_arenas.pop()
    except IndexError:
        arena = Arena()
    try:
        yield arena
    finally:
        _idle_arenas.append(arena)


class Launch:
    """One run of a grid. Workers take its blocks in order, and the error in the lowest block is the one raised."""

    def __init__(self, name: str, program: Program, shape: Geometry, arguments: bytes, dynamic_bytes: int) -> None:
        self._name, self._arguments = name, ctypes.create_string_buffer(arguments)
        self._settings = program, shape, ctypes.addressof(self._arguments), dynamic_bytes
        self._stop_block = blocks = math.prod(shape.grid)
        # One worker keeps printed lines in order.
        is_serial = program.translated.prints or shape.threads < _LEAST_PARALLEL_THREADS
        self._busy = [threading.Lock() for _ in range(1 if is_serial else min(blocks, pieces.thread_count()))]
        even_share = blocks // (len(self._busy) * _CHUNKS_PER_WORKER) if len(self._busy) > 1 else blocks
        self._chunk = max(1, min(even_share, _THREADS_PER_CHUNK // math.prod(shape.block)))
        self._errors: dict[int, Exception] = {}

    def run(self, watch: Watch | None) -> None:
        try:
            self._firsts = itertools.count(self._run_watched(watch) if watch else 0, self._chunk)
            pieces.in_threads(self._work, self._busy)
        finally:
            # After Ctrl-C too, no worker may go on writing.
            self._stop_block = 0
            for busy in self._busy:
                with busy:
                    pass
        if self._errors:
            raise self._errors[min(self._errors)]

    def _run_watched(self, watch: Watch) -> int:
        """Gives the first block that is left."""
        with _borrowed_arena() as arena:
            arena.set_up(*self._settings, watch)
            self._run_blocks(arena, 0, watch.blocks, watch)
            return int(arena.worker["block"])

    def _work(self, busy: Any) -> None:
        with busy, _borrowed_arena() as arena:
            try:
                arena.set_up(*self._settings, None)
                while (first := next(self._firsts)) < self._stop_block:
                    self._run_blocks(arena, first, min(first + self._chunk, self._stop_block))
            except BaseException:
                self._stop_block = 0
                raise

    def _run_blocks(self, arena: Arena, first: int, stop: int, watch: Watch | None = None) -> None:
        worker, advance = arena.worker, run_blocks.dispatcher
        worker["block"], worker["stop_block"], worker["warp"] = first, stop, -1
        while worker["block"] < self._stop_block:
            if interrupts.should_stop():  # the thread that was interrupted may be waiting for this one
                raise interrupts.Stopped(self._name)
            outcome = Outcome(advance(arena.workers, arena.threads, arena.shared))
            if watch:
                watch.search(worker)
            if outcome is Outcome.FINISHED:
                return
            if outcome is Outcome.PRINT:
                sys.stdout.write(messages.printed(arena.threads[worker["culprit"]]))
            elif outcome is not Outcome.UNFINISHED:
                block = int(worker["block"])
                self._errors[block] = messages.error(self._name, outcome, worker, arena.threads)
                self._stop_block = min(self._stop_block, block)
