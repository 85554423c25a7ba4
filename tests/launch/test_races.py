"""Races, which the simulator finds, and right kernels that it must not take for one."""

import math
from typing import Annotated

import numpy as np
import pytest
from numba import cuda

from tests.launch.unlinted import unlinted  # noqa: F401
from workbench import launch
from workbench.launch import In, InOut, Out, Strided, intrinsics, kernel
from workbench.launch._simulator import watch
from workbench_kernels.mining import search

BARRIER, ATOMIC, SECOND_ARRAY = r"Put a barrier, cuda\.syncthreads", "use an atomic", "write to a second array"


def floats(*shape):
    return np.zeros(shape, np.float32)


def ints(*shape):
    return np.zeros(shape, np.int32)


def races(pattern):
    return pytest.raises(RuntimeError, match=f"(?s)a race in {pattern}")


def count(values: In[np.int32], counts: InOut[np.int32]):
    counts[values[cuda.grid(1)]] += 1


histogram = kernel(count)


def test_the_message_names_the_array_both_threads_both_lines_and_the_cure():
    with pytest.raises(RuntimeError) as caught:
        histogram.launch(np.int32([0, 1, 2, 3, 4, 5, 1, 7]), ints(8), grid=2, block=4, device="cpu")
    race, first, second, cure = str(caught.value).splitlines()
    assert race == (
        "count: a race in device memory, between blocks: thread 1 of block 0 writes an element of counts that "
        "thread 2 of block 1 reads."
    )
    assert first.startswith(f'File "{__file__}", line ') and first.endswith("+= 1   (thread 1 of block 0)")
    assert second.endswith("counts[values[cuda.grid(1)]] += 1   (thread 2 of block 1)")
    assert "cuda.atomic.add" in cure and "racecheck=False" in cure and "syncthreads" not in cure


@kernel
def shares(x: InOut[np.float32], distance: int, between: int, after: int):
    tile, t = cuda.shared.array(64, np.float32), cuda.threadIdx.x
    tile[t] = t  # the write
    if between == 1:
        cuda.syncwarp()
    elif between == 2:
        cuda.syncthreads()
    elif between == 3:
        cuda.shfl_xor_sync(0xFFFFFFFF, t, 1)
    elif between == 4:  # lanes 0 and 3 never meet, but each meets one that has met the other
        cuda.syncwarp(3 << (t & 30))
        cuda.syncwarp(5 << (t & 29))
    elif between == 5:
        cuda.threadfence()
    x[cuda.grid(1)] = tile[t ^ distance]  # the read
    if after == 1:
        tile[t] = -1  # the second write
    cuda.syncthreads()
    if after == 2:
        tile[0] += 1  # the sum
    elif after == 3:
        tile[0] = t
    elif after == 4:
        cuda.atomic.add(tile, 1, 1)
        x[cuda.grid(1)] = tile[1]
    else:
        tile[0] = 5
        cuda.atomic.add(tile, 1, tile[0])


@pytest.mark.parametrize(
    ("distance", "between", "after", "message"),
    [
        (1, 0, 0, f"thread 0 reads an element of tile that thread 1 writes.*the read.*the write.*{BARRIER}"),
        (1, 5, 0, f"thread 0 reads an element of tile that thread 1 writes.*{BARRIER}"),
        (32, 1, 0, "thread 32 writes an element of tile that thread 0 reads"),
        (4, 4, 0, f"thread .*{BARRIER}"),
        (32, 2, 1, f"thread 0 writes an element of tile that thread 32 reads.*the second write.*the read.*{BARRIER}"),
        (0, 0, 2, f"thread 0 writes an element of tile that thread 1 reads.*the sum.*{ATOMIC}"),
        (0, 0, 3, "thread 0 writes an element of tile that thread 1 writes.*an element of its own"),
        (0, 0, 4, f"thread 0 reads an element of tile that thread 1 atomically changes.*{BARRIER}"),
        (1, 1, 0, None),
        (1, 3, 0, None),
        (3, 4, 0, None),
        (32, 2, 0, None),
    ],
)
def test_shared_memory(distance, between, after, message):
    again = shares.bind(floats(192), distance, between, after, grid=3, block=64, device="cpu", debug=True)
    if message is None:
        again()
    else:
        with races(f"shared memory, in block 0: {message}"):
            again()


@kernel
def mistaken(x: InOut[np.float32], out: InOut[np.float32], which: int):
    i, t = cuda.grid(1), cuda.threadIdx.x
    if which == 0:
        out[0] += x[i]
    elif which == 1 and x[i] > out[0]:
        out[0] = x[i]
    elif which == 2 and 0 < i < x.size - 1:
        x[i] = x[i - 1] + x[i] + x[i + 1]
    elif which == 3:
        left = x[max(i - 1, 0)]
        cuda.syncthreads()
        x[i] += left
    elif which == 4:
        if i == 0:
            out[0] = 0
        cuda.syncthreads()
        cuda.atomic.add(out, 0, x[i])
    elif which == 5:
        cuda.atomic.add(out, 0, x[i])
        cuda.syncthreads()
        if i == x.size - 1:
            out[1] = out[0]
    elif which == 6:
        x[i] /= out[0]
        cuda.syncthreads()
        if i == x.size - 1:
            out[0] = 1
    elif which == 7:
        total = intrinsics.block_sum(x[i])
        if t == 0:
            out[0] += total
    elif which == 8 and t == 0:
        intrinsics.store_floats(out, 0, (x[0], x[0], x[0], x[i]))
    elif which == 9:
        place = out[0]
        x[i] = place
        out[0] = place + 1
    elif which == 10:
        x[i] = out[0]
        cuda.atomic.add(out, 0, 1)


@pytest.mark.parametrize(
    ("which", "message"),
    [
        (0, f"in block 0: .* of out .*{ATOMIC}"),
        (1, f"in block 0: .* of out .*{ATOMIC}"),
        (2, f"in block 0: .* of x .*{SECOND_ARRAY}"),
        (3, f"between blocks: thread 31 of block 0 writes .* thread 0 of block 1 reads.*{SECOND_ARRAY}"),
        (4, "between blocks: thread 0 of block 0 .* thread 0 of block 1 atomically changes.*separate launches"),
        (5, "between blocks: .* atomically changes .* thread 31 of block 3 reads.*launch"),
        (6, f"between blocks: .* reads .* thread 31 of block 3 writes.*{SECOND_ARRAY}"),
        (7, f"between blocks: .*{ATOMIC}"),
        (8, "between blocks: .* writes .* writes.*an element of its own"),
        (9, f"in block 0: .*place \\+ 1.*place = out.*{ATOMIC}"),
        (10, "in block 0: thread 0 atomically changes .* thread 1 reads.*the value that the atomic returns"),
    ],
)
def test_device_memory(which, message):
    with races(f"device memory, {message}"):
        mistaken.launch(
            np.arange(1, 129, dtype=np.float32), floats(4), which, grid=4, block=32, device="cpu", debug=True
        )


def test_a_transposition_in_place_needs_a_second_array():
    @kernel
    def transpose(a: InOut[np.float32], is_guarded: bool):
        j, i = cuda.grid(2)
        if i < j or not is_guarded:
            a[i, j], a[j, i] = a[j, i], a[i, j]

    a = np.arange(1024, dtype=np.float32).reshape(32, 32)
    with races(rf"device memory, in block 0: thread 1 writes .* thread \(0, 1\) reads.*{SECOND_ARRAY}"):
        transpose.launch(a.copy(), False, over=a.shape, block=(8, 8), device="cpu")
    transpose.launch(b := a.copy(), True, over=a.shape, block=(8, 8), device="cpu")
    assert np.array_equal(b, a.T)


def test_a_missing_barrier_is_found_though_every_value_is_the_same():
    @kernel
    def row_sums(x: In[np.float32], sums: Out[np.float32]):
        tile, t, total = cuda.shared.array(8, np.float32), cuda.threadIdx.x, np.float32(0)
        for start in range(0, x.size, 8):
            tile[t] = x[start + t]
            cuda.syncthreads()
            for k in range(8):
                total += tile[k]
        sums[t] = total

    with races(f"shared memory.*{BARRIER}"):
        row_sums.launch(np.ones(16, np.float32), floats(8), grid=1, block=8, device="cpu")


@kernel
def hands_over(parts: InOut[np.int32], state: InOut[np.int32], which: int, fences: bool):
    """Each way leaves the number of threads in state[1]."""
    i, t = cuda.grid(1), cuda.threadIdx.x
    if which < 2:  # a lock, released by an atomic or by a store
        while cuda.atomic.cas(state, 0, 0, 1):
            pass
        state[1] += 1
        if fences:
            cuda.threadfence()
        if which == 0:
            cuda.atomic.exch(state, 0, 0)
        else:
            state[0] = 0
    elif which == 2:  # the last block to finish adds up
        parts[i] = 1
        cuda.syncthreads()
        is_last = False
        if t == 0:
            if fences:
                cuda.threadfence()
            is_last = cuda.atomic.add(state, 0, 1) == cuda.gridDim.x - 1
        if cuda.syncthreads_or(np.int32(is_last)):
            for k in range(t, parts.size, cuda.blockDim.x):
                cuda.atomic.add(state, 1, parts[k])
            state[0] = 0
            if t < 2:
                cuda.threadfence()
            state[0] = 0
    elif which == 3:  # an atomic of one's own
        seen, found = np.int32(-1), state[1]
        while found != seen:
            seen = found
            found = cuda.atomic.cas(state, 1, seen, np.int32(seen + 1))
    elif state[1] <= i:
        cuda.atomic.max(state, 1, i + 1)


@pytest.mark.parametrize("which", range(5))
def test_atomics_and_fences_hand_data_over(which):
    hands_over.launch(ints(256), state := ints(2), which, True, grid=4, block=64, device="cpu", debug=True)
    assert state.tolist() == [0, 256]


@pytest.mark.parametrize("which", [0, 2])
def test_a_missing_fence_is_named(which):
    with races("device memory.*cuda.threadfence"):
        hands_over.launch(ints(256), ints(2), which, False, grid=4, block=64, device="cpu", debug=True)


def test_a_thread_that_waits_in_a_loop_lets_the_others_run():
    @kernel
    def waits(state: InOut[np.int32]):
        if cuda.threadIdx.x == 39:
            state[1] = 7
            cuda.threadfence()
            state[0] = 1
        while not cuda.atomic.add(state, 0, 0):
            pass
        cuda.atomic.add(state, 2, state[1])

    waits.launch(state := ints(3), grid=1, block=40, device="cpu")
    assert state[2] == 280


def test_neighbouring_bytes_local_arrays_and_equal_stores_do_not_race():
    @kernel(lints={"local-memory": "allow"})
    def tidy(flags: InOut[np.uint8], table: InOut[np.int32]):
        i, t, own = cuda.grid(1), cuda.threadIdx.x, cuda.local.array(4, np.int32)
        table[t] = t
        cuda.syncthreads()
        own[t & 3] = table[63 - t]
        flags[i] += own[t & 3]

    tidy.launch(flags := np.zeros(4096, np.uint8), ints(64), over=4096, block=64, device="cpu")
    assert np.array_equal(flags, np.tile(np.arange(64)[::-1], 64))


def test_views_race_only_where_they_share_an_element():
    @kernel
    def copy(x: Annotated[In[np.float32], Strided], y: Annotated[Out[np.float32], Strided]):
        y[cuda.grid(1)] = x[cuda.grid(1)]

    def run(x, y, **keywords):
        copy.launch(x, y, grid=2, block=4, device="cpu", **keywords)

    a = np.arange(16, dtype=np.float32)
    run(a[::2], a[::-2])
    with races(f"device memory.* of y .*{SECOND_ARRAY}"):
        run(a[::2], a[-2::-2], allow_aliasing=True)
    run(a[::2], a[::2], allow_aliasing=True)


def test_the_fields_of_a_record_are_watched_one_by_one():
    body = np.dtype([("x", np.float32), ("v", np.float64)], align=True)

    @kernel
    def move(bodies: InOut[body]):
        if cuda.threadIdx.x == 0:
            bodies[0].x += 1
        else:
            bodies[0]["v"] += 1

    move.launch(np.zeros(1, body), grid=1, block=2, device="cpu")
    for shape in ({"grid": 2, "block": 1}, {"grid": 1, "block": 3}):
        with races(f"device memory.* of bodies .*{ATOMIC}"):
            move.launch(np.zeros(1, body), **shape, device="cpu")


def test_only_the_first_launch_of_a_geometry_to_succeed_is_watched():
    fresh, distinct, equal = kernel(count), np.arange(8, dtype=np.int32), ints(8)

    def run(values, block=8, **keywords):
        fresh.launch(values, ints(8), over=8, block=block, device="cpu", **keywords)

    for _ in range(2):
        with races("device"):
            run(equal)
    with pytest.raises(IndexError):
        run(distinct + 1)
    with races("device"):
        run(equal)
    run(distinct)
    run(equal)
    with races("device"):
        run(equal, debug=True)
    with races("device"):
        run(equal, block=4)


def test_a_race_that_is_meant_is_allowed_except_under_debug():
    meant = kernel(racecheck=False)(count)
    meant.launch(ints(8), counts := ints(1), grid=1, block=8, device="cpu")
    assert counts[0] > 0
    with races("device.*without debug=True"):
        meant.launch(ints(8), counts, grid=1, block=8, device="cpu", debug=True)


def test_a_race_inside_one_of_our_helpers_shows_the_users_calls():
    @kernel
    def reports(counters: InOut[np.uint64], reported: Out[np.uint64]):
        counters[0] = 0
        search.report(counters, reported, 0, 0)  # the call

    with races(r"device.*search.py.*cuda.atomic.add.*the call   \(thread 0 of block 0\).*counters\[0\] = 0"):
        reports.launch(np.zeros(1, np.uint64), np.zeros((1, 2), np.uint64), grid=2, block=1, device="cpu")


def test_bound_launches_and_graphs_are_watched_when_they_run():
    bound = histogram.bind(ints(8), ints(1), grid=8, block=1, device="cpu")
    with races("device"):
        bound()
    with launch.capture("cpu") as graph:
        bound()
    with races("device"):
        graph.replay()


@pytest.mark.parametrize("limit", ["MAX_THREADS", "MAX_EVENTS"])
def test_a_large_launch_is_watched_in_part_and_runs_whole(monkeypatch, limit):
    monkeypatch.setattr(watch, limit, 4096)
    values, counts, fresh = np.arange(1 << 16, dtype=np.int32), ints(1 << 16), kernel(count)
    values[-1] = 0
    fresh.launch(values, counts, over=values.size, device="cpu")
    assert np.array_equal(counts, np.bincount(values, minlength=counts.size))
    with races("device memory, between blocks: thread 0 of block 0 .* thread 255 of block 255"):
        fresh.launch(values, counts, over=values.size, device="cpu", debug=True)


def test_a_full_history_starts_afresh(monkeypatch):
    monkeypatch.setattr(watch, "MAX_ELEMENTS", 100)
    values = np.arange(1024, dtype=np.int32)
    values[-1] = values[-2]
    with races("device memory, in block 3: thread 254 .* thread 255"):
        kernel(count).launch(values, ints(1024), over=1024, device="cpu")


def test_a_watched_launch_gives_the_same_bits_as_the_next():
    @kernel(lints={"local-memory": "allow"})
    def fusable(x: In[np.float32], y: Out[np.float32]):
        i, own = cuda.grid(1), cuda.local.array(1, np.float32)
        own[0] = x[i] * math.log(x[i])
        y[i] = (own[0] - x[0]) * (x[i] * x[1] + x[2]) * (x[i] * x[1] - x[3])
        a, b = y[i], x[0]
        y[i] = a * a
        y[i] += b

    x, first, second = np.random.default_rng(0).random(256, np.float32), floats(256), floats(256)
    for y in (first, second):
        fusable.launch(x, y, over=256, device="cpu")
    assert np.array_equal(first, second)


def add_through_flat(step: np.int64, x: Annotated[InOut[np.float32], Strided]):
    x.flat[step * cuda.grid(1)] += 1


def fill_slices(width: np.int64, x: InOut[np.float32]):
    i = cuda.grid(1)
    x[i // 2, i % 2 : i % 2 + width] = i + 1


@pytest.mark.parametrize(("function", "right", "wrong"), [(add_through_flat, 1, 0), (fill_slices, 1, 2)])
def test_flat_indices_and_slices_are_watched(function, right, wrong):
    x = floats(3, 4)[:, ::2] if function is add_through_flat else floats(3, 2)
    kernel(function).launch(right, x, grid=1, block=6, device="cpu")
    assert x.all()
    with races("device memory"):
        kernel(function).launch(wrong, x, grid=1, block=6, device="cpu")


def test_a_negative_flat_index_reads_no_stray_memory():
    with pytest.raises(IndexError, match="index -1 is out of bounds"):
        kernel(add_through_flat).launch(-1, floats(2, 2), grid=1, block=2, device="cpu")
