"""A hash written in plain Python gets the whole engine. SHA-256d is one of them."""

import hashlib
import pickle
import threading

import numpy as np
import pytest

from tests.mining.reference import winners_by_hashing
from workbench.launch import CompileError
from workbench.mining import Hash, Job, Miner, SearchError, SearchResult
from workbench.mining._workers import CAPACITY
from workbench.mining.hashes import SHA256D

GENESIS = (
    "01000000" + "00" * 32 + "3ba3edfd7a7b12b27ac72c3e67768f617fc81bc3888a51323a9fb8aa4b1e5e4a29ab5f49ffff001d1dac2b7c"
)
GENESIS_NONCE, GENESIS_TARGET = 2083236893, 0xFFFF << 208
MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


def mix(prepared, nonce):
    x = (prepared[0] ^ nonce) * MULTIPLIER
    return x ^ (x >> np.uint64(31))


def mix_in_python(header, nonce):
    x = (int.from_bytes(header[:8].ljust(8, b"\0")) ^ nonce) * int(MULTIPLIER) % 2**64
    return x ^ x >> 31


MIX = Hash(mix, prepare=lambda header: (int.from_bytes(header[:8]),))


def test_the_genesis_block_has_its_real_nonce(device):
    job = Job(GENESIS, variant="sha256d", target=GENESIS_TARGET)
    start = 0 if device == "cuda" else GENESIS_NONCE - 10**5
    result = Miner(device).search(job, start)
    assert (result.nonce, result.hash_count) == (GENESIS_NONCE, GENESIS_NONCE - start + 1)
    assert f"{result.hash:064x}" == "000000000019d6689c085ae165831e934ff763ae46a2a6c172b3f1b60a8ce26f"
    assert pickle.loads(pickle.dumps(result)).work == bytes.fromhex(GENESIS)[76:]
    assert job.hashes([result.work, result.work.hex(), hex(result.nonce)]) == [result.hash] * 3


@pytest.mark.parametrize("seed", range(3))
def test_sha256d_agrees_with_hashlib_up_to_its_last_nonce(device, seed):
    header, nonces = np.random.default_rng(seed).bytes(76), range(2**32 - 3001, 2**32)
    digests = [hashlib.sha256(hashlib.sha256(header + n.to_bytes(4, "little")).digest()).digest() for n in nonces]
    hashes = [int.from_bytes(each, "little") for each in digests]
    expected = [(n, value) for n, value in zip(nonces, hashes, strict=True) if value < (2**256 - 1) // 7]
    assert [(each.nonce, each.hash) for each in Miner(device).winners(Job(header, 7, "sha256d"), nonces[0])] == expected
    assert Miner(device).search(Job(header, target=0, variant="sha256d"), nonces[0]) == SearchResult("exhausted", 3001)


def test_sha256d_compiles_cleanly(compiles_cleanly):
    prepared_job = Job(GENESIS, 1, "sha256d")._prepared()
    search, _ = SHA256D._algorithm.gpu_search(prepared_job.prepared, None)
    compiles_cleanly(
        search, *prepared_job.search_arguments(0, 0), np.zeros(2, np.uint64), np.zeros((CAPACITY, 2), np.uint64)
    )


@pytest.mark.parametrize("start", [0, 2**32 - 500, 2**63 - 500, 2**64 - 1000])
def test_every_winner_is_found(device, start):
    job, nonces = Job(b"12345678 and more", 20, MIX), range(start, start + 1000)
    expected = [nonce for nonce in nonces if mix_in_python(job.header, nonce) < (2**64 - 1) // 20]
    assert [each.nonce for each in Miner(device).winners(job, nonces[0], nonces[-1])] == expected
    result = Miner([device, "cpu"], batch_size=9).search(job, start)
    assert (result.nonce, result.hash_count) == (expected[0], expected[0] - start + 1)
    assert job.hash(result.work) == result.hash == mix_in_python(job.header, result.nonce)


def test_cancelling(device):
    cancel, job, miner = threading.Event(), Job(b"12345678", target=0, variant=MIX), Miner(device)
    miner.search(job, 0, 0)
    threading.Timer(0.1, cancel.set).start()
    assert miner.search(job, cancel=cancel).status == "cancelled"


def test_the_digest_decides_between_equal_tops(device):
    wide = Hash(mix, bits=72, digest=lambda header, nonce: mix_in_python(header, nonce) << 8 | 7)
    value = Job(b"abc", 1, wide).hash(5)
    assert Miner(device).search(Job(b"abc", target=value, variant=wide), 5, 5).status == "exhausted"
    assert Miner(device).search(Job(b"abc", target=value + 1, variant=wide), 5, 5).hash == value


def test_a_short_hash_with_few_nonces(device):
    short = Hash(lambda prepared, nonce: mix(prepared, nonce) >> np.uint64(52), bits=12, nonce_bits=10)
    job = Job(b"", 16, short)
    assert [each.nonce for each in Miner(device).winners(job)] == winners_by_hashing(job, 0, 1023) != []
    with pytest.raises(ValueError, match="end must be from 0 to 1,023"):
        Miner(device).search(job, 0, 1024)


@pytest.mark.parametrize("wrong_from", [0, 100])
def test_disagreeing_with_the_digest_is_an_error(device, wrong_from):
    wrong = Hash(mix, digest=lambda header, nonce: mix_in_python(header, nonce) ^ (nonce >= wrong_from))
    with pytest.raises(SearchError, match="top and digest must agree"):
        list(Miner(device).winners(Job(b"abc", 3 if wrong_from else 2**60, wrong), 0, 1000))


def test_an_edit_takes_effect(device, monkeypatch):
    job, miner = Job(b"12345678", 100, MIX), Miner(device)
    before = miner.search(job).nonce
    monkeypatch.setitem(globals(), "MULTIPLIER", np.uint64(0xD6E8FEB86659FD93))
    expected = next(nonce for nonce in range(10**4) if mix_in_python(job.header, nonce) < job.target)
    assert miner.search(job).nonce == expected != before


def test_mistakes_in_top_are_explained(device):
    def misspelt(prepared, nonce):
        return prepared.first ^ nonce

    def signed(prepared, nonce):
        return (mix(prepared, nonce) + 1) >> 1

    with pytest.raises(CompileError, match=r"(?s)misspelt does not compile.*'first'.*prepared.first \^ nonce"):
        Miner(device).search(Job(b"abc", 10, Hash(misspelt)))
    with pytest.raises(ValueError, match=r"in Python but .* when compiled.*np.uint64"):
        Job(b"abc", 10, Hash(signed)).hash(0)
    with pytest.raises(ValueError, match="bits=32, but gave a hash of 6"):
        Job(b"abc", 10, Hash(mix, bits=32)).hash(0)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: Hash(hashlib.sha256), TypeError, "top must be a Python function"),
        (lambda: Hash(lambda nonce: nonce), TypeError, r"of \(prepared, nonce\)"),
        (lambda: Hash(mix, bits=128), ValueError, "digest.* is needed"),
        (lambda: Hash(mix, nonce_bits=65), ValueError, "nonce_bits must be from 1 to 64"),
        (lambda: Job(b"a", 1, Hash(mix, lambda header: 5)), TypeError, "prepare must return a tuple"),
        (lambda: Job(b"a", 1, Hash(mix, lambda header: (-1,))), ValueError, "each prepared word"),
        (lambda: Job(bytes(5000), 1, Hash(mix)), ValueError, "1 to 256 prepared words"),
        (lambda: Job("abc", 1, MIX), ValueError, "two hex digits for each byte"),
        (lambda: Job(b"a", 2**64, MIX), ValueError, "difficulty"),
        (lambda: Job(bytes(32), 1, "sha256d"), ValueError, "76 bytes, or 80"),
        (lambda: Job(bytes(80), 1, "sha256d").hash(2**32), ValueError, "nonce"),
        (lambda: Miner(executor="localhost"), TypeError, "Dask Client"),
    ],
)
def test_bad_arguments_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize(
    ("n_bits", "target"),
    [(0x1D00FFFF, 0xFFFF << 208), (0x1B0404CB, 0x0404CB << 192), (0x207FFFFF, 0x7FFFFF << 232), (0x02123456, 0x1234)],
)
def test_a_bitcoin_header_states_its_own_target(n_bits, target):
    header = bytes(72) + n_bits.to_bytes(4, "little")
    assert Job(header, variant="sha256d").target == Job(header + b"1234", variant="sha256d").target == target
    assert Job(header, target=0, variant="sha256d").target == 0


@pytest.mark.parametrize("n_bits", [0, 0x01003456, 0x04923456, 0x23000001, 0xFFFF001D])
def test_a_target_that_is_zero_negative_or_too_large_is_refused(n_bits):
    with pytest.raises(ValueError, match=f"nBits is {n_bits:#010x}"):
        Job(bytes(72) + n_bits.to_bytes(4, "little"), variant="sha256d")
