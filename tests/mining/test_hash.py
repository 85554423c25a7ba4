import itertools
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.mining import reference
from tests.mining.reference import EDGES, P
from workbench.device import resolve
from workbench.mining import Job, Miner, _poseidon2
from workbench_kernels import cpu
from workbench_kernels.mining.poseidon2 import on_cpu

HEADER = bytes(range(200, 232))


def test_cpu_arithmetic_on_crossed_edge_values():
    both = cpu.compiled(
        lambda a, b: (on_cpu.canonical(on_cpu.multiply(a, b)), on_cpu.canonical(on_cpu.add(a, on_cpu.canonical(b))))
    )
    for a, b in itertools.product(EDGES, repeat=2):
        assert both(np.uint64(a), np.uint64(b)) == (a * b % P, (a + b) % P)


def test_known_permutations(vectors):
    for case in vectors("permutation")["published"] + vectors("permutation")["cases"]:
        given, expected = ([int(x, 16) for x in case[key]] for key in ("input", "output"))
        state = np.array(given, np.uint64)
        on_cpu.permute(state)
        assert [x % P for x in state.tolist()] == reference.permute(given) == expected


def test_known_sponges(vectors, device):
    for case in vectors("sponge")["cases"]:
        words = np.array([reference.padded(bytes.fromhex(case["message"]), case["rate"])], np.uint32)
        assert _poseidon2.run_sponge(words, case["rate"], resolve(device)).tobytes()[:32].hex() == case["first32"]


def test_known_midstates(vectors):
    for case in vectors("hash_current")["midstates"]:
        high_half = int(case["nonce"], 16) >> 256 << 256
        (state,) = _poseidon2.CURRENT.for_batch(bytes.fromhex(case["header"]), high_half)
        assert [f"{int(x) % P:016x}" for x in state] == case["state"]


def test_known_hashes(vectors, variant, device):
    known = vectors(f"hash_{variant}")
    for case in (case for group in ("published", "cases", "rare_carries") for case in known.get(group, ())):
        job, nonce, expected = Job(case["header"], 1, variant), int(case["nonce"], 16), int(case["hash"], 16)
        assert job.hash(nonce) == expected
        assert job.hashes([nonce], device) == [expected]


def test_the_seal_of_a_real_block(device):
    """Quantus Planck block 1233521."""
    job = Job("446efb2824033ac370e424d899f895bc4b264d5f2e315266a675232a74df6620", 2**24)
    nonce = 0xD38A3B583AA1B156D7A3BC40F90358C5
    assert 512 - job.hash(nonce).bit_length() == 24
    result = Miner(device).search(job, nonce - 1000, nonce + 1000)
    assert (result.nonce, result.hash_count) == (nonce, 1001)
    spellings = result.work, result.work.hex(), "0xd38a3b583aa1b156d7a3bc40f90358c5", f"{nonce:X}\n", np.array(5)
    assert job.hashes(spellings, device) == [result.hash] * 4 + [job.hash(5)]


@given(st.binary(min_size=32, max_size=32), st.integers(0, 2**512 - 1), st.sampled_from(["current", "legacy"]))
def test_any_hash_follows_the_definition(header, nonce, variant):
    assert Job(header, 1, variant).hash(nonce) == reference.hash_of(header, nonce, variant)


@pytest.mark.parametrize("count", [0, 1, 127, 129, 1025])
def test_many_hashes_at_once(variant, device, count):
    job, nonces = Job(HEADER, 1, variant), [3**i % 2**512 for i in range(count)]
    assert job.hashes(iter(nonces), device) == [job.hash(nonce) for nonce in nonces]


def test_nonces_may_be_numpy_integers():
    job = Job(HEADER, np.int64(5))
    assert job.hashes(np.arange(3, dtype=np.uint64), "cpu") == [job.hash(np.int8(i)) for i in range(3)]


def test_a_hash_that_the_gpu_is_unsure_of_is_redone(monkeypatch):
    def launch(words, rate, digests, unsure, **keywords):
        on_cpu.sponge(words, rate, digests)
        unsure[:] = [False, True, False]
        digests[1] = 0

    monkeypatch.setattr(_poseidon2.sponge_kernel, "launch", launch)
    job = Job(HEADER, 1, "legacy")
    gpu = type(resolve("cpu"))("cuda:0", "mock", 0, 1)
    assert _poseidon2.LEGACY.hashes(job._prepared(), [4, 5, 6], gpu) == job.hashes([4, 5, 6], "cpu")


def test_known_targets(vectors):
    for case in vectors("target")["cases"]:
        assert Job(HEADER, int(case["difficulty"])).target == int(case["target"], 16)
    for difficulty in vectors("target")["invalid"]:
        with pytest.raises(ValueError, match=r"difficulty must be from 1 to 2\^512 - 1"):
            Job(HEADER, int(difficulty))


@pytest.mark.parametrize(
    "header",
    [HEADER.hex(), f"0x{HEADER.hex()}", f"0X{HEADER.hex().upper()}\r\n", bytearray(HEADER), memoryview(HEADER)],
)
def test_spellings_of_a_header(header):
    assert Job(header, 7) == Job(HEADER, 7)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: Job(HEADER[:31], 1), ValueError, "header must be 32 bytes.* got 31"),
        (lambda: Job("0x" + "a" * 63, 1), ValueError, "header must be 64 hex digits.* got 63"),
        (lambda: Job("g" * 64, 1), ValueError, "holds 'g'"),
        (lambda: Job(32, 1), TypeError, "header .* got int"),
        (lambda: Job(HEADER), TypeError, "neither"),
        (lambda: Job(HEADER, 1, target=5), TypeError, "both"),
        (lambda: Job(HEADER, 1e6), TypeError, r"difficulty must be an integer \(write 10\*\*6"),
        (lambda: Job(HEADER, True), TypeError, "difficulty"),
        (lambda: Job(HEADER, 10**5000), ValueError, "difficulty .* 16610 bits"),
        (lambda: Job(HEADER, target=2**512), ValueError, "target .* 513 bits"),
        (lambda: Job(HEADER, 1, "newest"), ValueError, "variant must be .* got 'newest'"),
        (lambda: Job(HEADER, 1).hash(-1), ValueError, "nonce .* got -1"),
        (lambda: Job(HEADER, 1).hash(2**512), ValueError, "nonce"),
        (lambda: Job(HEADER, 1).hashes([0, 2**512], "cpu"), ValueError, "each nonce"),
        (lambda: Job(HEADER, 1).hashes(bytes(64)), TypeError, "nonces must be integers"),
        (lambda: Job(HEADER, 1).hash(np.arange(3)), TypeError, "nonce must be an integer, got an array"),
        (lambda: Job(HEADER, 1).hash(bytes(32)), ValueError, "nonce must be 64 bytes.* got 32"),
        (lambda: Job(HEADER, 1).hash("0xfg"), ValueError, "nonce must be hex text"),
        (lambda: Job(HEADER, 1).hash("0x"), ValueError, "no digits"),
        (lambda: Job(HEADER, 1).hashes(5), TypeError, "nonces must be integers"),
    ],
)
def test_bad_arguments_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize("job", [Job(HEADER, 9, "legacy"), Job(HEADER, target=99)])
def test_a_job_is_a_value(job):
    assert eval(repr(job)) == pickle.loads(pickle.dumps(job)) == job
    with pytest.raises(AttributeError):
        job.target = 1
