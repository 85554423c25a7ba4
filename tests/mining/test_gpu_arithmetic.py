"""The tuned GPU code against Python's integers and against a plain kernel."""

import itertools
import random

import numpy as np
import pytest
from numba import cuda

from tests.mining import reference
from tests.mining.plain_kernel import sum_lane0
from tests.mining.reference import EDGES, P
from workbench import mining
from workbench.launch import Const, In, InOut, Out, kernel
from workbench.mining import _poseidon2
from workbench.mining._poseidon2 import BLOCK, search_kernel
from workbench.mining._workers import CAPACITY
from workbench_kernels import ptx
from workbench_kernels.mining.poseidon2 import constants, field, permutation
from workbench_kernels.mining.search import UNSURE

B = 2**32
HEADER = bytes(range(32))
NARROW = [int(factor) for factor in constants.DIAGONAL if field.is_narrow(int(factor))]
SUMS = [0, 1, B - 1, B, 13 * (B - 1)]  # the last is 12 lanes and a constant


@kernel
def products(operands: In[np.uint64], out: Out[np.uint64]):
    i = cuda.grid(1)
    if i < len(operands):
        a, b = operands[i, 0], operands[i, 1]
        out[i, 0], out[i, 1] = field.reduce(*field.product(a, b))
        out[i, 2], out[i, 3] = field.reduce(*field.square(a))
        out[i, 4], out[i, 5] = field.product_limbs(a, b)
        out[i, 6] = field.canonical(a)


@kernel
def scalings(operands: In[np.uint64], out: Out[np.uint64]):
    i = cuda.grid(1)
    if i < len(operands):
        a, factor, shifted, low, high = ptx.take(operands, 5 * i, 5)
        out[i, 0] = field.scale_plus(a, factor, shifted, low, high)
        out[i, 1], out[i, 2] = field.reduce(*field.product_plus(a, factor, low, high))


@kernel(lints={"double-precision": "allow"})
def limb_sums(operands: In[np.uint64], out: Out[np.uint64]):
    i = cuda.grid(1)
    if i < len(operands):
        a, b = operands[i, 0], operands[i, 1]
        out[i, 0], out[i, 1] = field.add_limb(a, b, True), field.add_limb_twice(a, b, True)
        out[i, 2] = field.reduce_limbs(a, b)


@kernel(max_threads=128, lints={"double-precision": "allow"})
def permutations(states: InOut[np.uint64], alarms: Out[np.bool_], doubles: Const[bool]):
    i = cuda.grid(1)
    if i < len(states):
        state, block = cuda.local.array((2, 12), np.uint32), cuda.local.array(12, np.uint32)
        for lane in ptx.unrolled(12):
            permutation.store(state, lane, states[i, lane])
            block[lane] = 0
        alarms[i] = permutation.permute(state, block, np.uint32(0), doubles) == field.ALARM
        for lane in ptx.unrolled(12):
            states[i, lane] = field.canonical(permutation.load(state, lane))


def on_gpu(operation, rows, width):
    out = np.zeros((len(rows), width), np.uint64)
    operation.launch(np.array(rows, np.uint64), out, over=len(rows), device="cuda")
    return zip(rows, out.tolist(), strict=True)


def elements(count):
    generator = random.Random(0)
    return EDGES + [generator.getrandbits(64) for _ in range(count)]


def test_the_diagonal_is_within_what_its_products_allow():
    assert all(word < B - 16 for factor in constants.DIAGONAL.tolist() for word in divmod(factor, B))
    assert 0 < len(NARROW) < 12


@pytest.mark.gpu
def test_products_are_right_or_raise_the_alarm():
    wrong_but_noticed = 0
    for (a, b), found in on_gpu(products, list(itertools.product(elements(10), repeat=2)), 7):
        product, product_witness, square, square_witness, low, high, canonical = found
        assert product % P == a * b % P or product_witness == field.ALARM
        assert square % P == a * a % P or square_witness == field.ALARM
        assert (low + high * B) % P == (a * b + constants.LIMB_BIAS) % P
        assert max(low, high) < 3 * B
        assert canonical == a % P
        if a not in EDGES and b not in EDGES:
            assert field.ALARM not in (product_witness, square_witness)
        wrong_but_noticed += product % P != a * b % P
    assert wrong_but_noticed, "2^48 squared takes the rare borrow"


@pytest.mark.gpu
def test_the_internal_layers_products():
    crossed = itertools.product(elements(2), constants.DIAGONAL.tolist(), SUMS, SUMS)
    rows = [(a, factor, factor * B % P, low, high) for a, factor, low, high in crossed]
    for (a, factor, _, low, high), (narrow, general, witness) in on_gpu(scalings, rows, 3):
        expected = (a * factor + low + high * B) % P
        assert narrow % P == expected or factor not in NARROW
        assert general % P == expected or witness == field.ALARM


@pytest.mark.gpu
def test_limbs_add_and_reduce_exactly():
    limbs = [0, 1, B - 1, B, B + 1, 2 * B - 1, 2 * B - 2, 85 * B, 85 * B - 1, 2**50 - 1]
    for (a, b), (once, twice, reduced) in on_gpu(limb_sums, list(itertools.product(limbs, repeat=2)), 3):
        assert (once, twice, reduced % P) == (a + b, a + 2 * b, (a + b * B) % P)


@pytest.mark.gpu
@pytest.mark.parametrize("doubles", [False, True])
def test_permutations_are_right_or_raise_the_alarm(vectors, doubles):
    cases = vectors("permutation")["published"] + vectors("permutation")["cases"]
    states = np.array([[int(x, 16) for x in case["input"]] for case in cases], np.uint64)
    alarms = np.zeros(len(cases), np.bool_)
    permutations.launch(states, alarms, doubles, over=len(cases), device="cuda")
    for case, state, alarm in zip(cases, states.tolist(), alarms, strict=True):
        if alarm:
            assert "in round" in case["note"]
        else:
            assert state == [int(x, 16) for x in case["output"]]


def tuned_checksum(job, start, count, doubles, device="cuda"):
    """The sum of lane 0 as a search sees it: the kernel's own value, or the host's where the kernel asks for that."""
    counters, reported = np.zeros(2, np.uint64), np.zeros((CAPACITY, 2), np.uint64)
    (midstate,) = job._algorithm.for_batch(job.header, start)
    arguments = midstate, start % B, count, 0, counters, reported, job.variant == "legacy", doubles, True
    search_kernel.launch(*arguments, over=min(count, 1 << 20), block=BLOCK, device=device)
    redone = reported[: int(counters[0]), 0].tolist()
    total = int(counters[1]) + sum(reference.lane0(job.hash(start + each % UNSURE)) for each in redone)
    return total % 2**64, len(redone)


def plain_checksum(job, start, count):
    rate = 4 if job.variant == "legacy" else 8
    words = reference.padded(job.header + (start - start % B).to_bytes(64, "big"), rate)[:24]
    before = reference.absorb(words[:-rate], rate)
    before = [(x + word) % P for x, word in itertools.zip_longest(before, words[-rate:], fillvalue=0)]
    total = np.zeros(1, np.uint64)
    sum_lane0.launch(np.array(before, np.uint64), start % B, count, total, rate == 4, over=count, device="cuda")
    return int(total[0])


@pytest.mark.gpu
@pytest.mark.parametrize("doubles", [False, True])
def test_both_kernels_agree_with_the_definition(variant, doubles):
    job, start = mining.Job(HEADER, 1, variant), 3**300
    expected = sum(reference.lane0(reference.hash_of(HEADER, start + i, variant)) for i in range(5)) % 2**64
    assert tuned_checksum(job, start, 5, doubles) == (expected, 0)
    assert plain_checksum(job, start, 5) == expected


@pytest.mark.gpu
def test_rare_carries_through_the_search_kernels_checksum(vectors):
    for case in vectors("hash_current")["rare_carries"]:
        total, _ = tuned_checksum(mining.Job(case["header"], 1), int(case["nonce"], 16), 1, True)
        assert total == reference.lane0(int(case["hash"], 16))


@pytest.mark.gpu
@pytest.mark.parametrize("variant", ["current", pytest.param("legacy", marks=pytest.mark.slow)])
def test_a_billion_nonces_agree_with_the_plain_kernel(variant):
    job, start, count = mining.Job(HEADER, 1, variant), 7**150 << 32, 10**9
    total, redone = tuned_checksum(job, start, count, True)
    assert total == plain_checksum(job, start, count)
    assert 0 < redone < count // 500_000


@pytest.mark.parametrize("doubles", [False, True])
def test_search_compiles_cleanly(compiles_cleanly, variant, doubles):
    buffers = np.zeros(2, np.uint64), np.zeros((CAPACITY, 2), np.uint64)
    report = compiles_cleanly(
        search_kernel, (0,) * 12, 0, 0, 0, *buffers, variant == "legacy", doubles, False, allow=["double-precision"]
    )
    assert (".f64" in report.ptx) == doubles


@pytest.mark.slow
def test_the_search_kernel_runs_on_the_simulator():
    job, start = mining.Job(HEADER, 1), 3**300
    expected = sum(map(reference.lane0, job.hashes(range(start, start + 200), "cpu"))) % 2**64
    assert tuned_checksum(job, start, 200, True, "cpu") == (expected, 0)


def test_sponge_compiles_cleanly(compiles_cleanly):
    arguments = np.zeros((1, 32), np.uint32), 8, np.zeros((1, 8), np.uint64), np.zeros(1, np.bool_)
    compiles_cleanly(_poseidon2.sponge_kernel, *arguments)
