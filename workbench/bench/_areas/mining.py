"""Hash rates through `Miner.search`, how soon a search answers, and the CPU's gain from a second core."""

import hashlib
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from workbench.bench._results import NO_SLOWER, Result, h200_target, require, timed
from workbench.device import Device, resolve
from workbench.launch import Timing, measure_interleaved
from workbench.mining import Hash, Job, Miner

HEADER, BITCOIN_HEADER = bytes(range(32)), bytes(range(76))
START = 3**19
# On an H200. The first two are the rates of our first release; plain CUDA C reaches 6,980 for sha256d.
TARGETS_MH_S = {"current": 866 * NO_SLOWER, "legacy": 215 * NO_SLOWER, "sha256d": 6600}
RUN_S = 0.2
REPEATS = 7
HASHLIB_NONCES = 100_000


class Search(NamedTuple):
    call: Callable[[], object]  # it finds nothing
    nonces: int


def _built_in(variant: str, device: Device) -> Iterator[Result]:
    target = h200_target(device, TARGETS_MH_S[variant])
    yield _rate(f"{variant} hash", {"ours": _search(Miner(device), variant)}, **target)


def _mix(prepared: tuple[np.uint64, ...], nonce: np.uint64) -> np.uint64:
    """SplitMix64, standing for a hash that a user might write."""
    x = prepared[0] + nonce * np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


def _own_hash(device: Device) -> Iterator[Result]:
    yield _rate("a user's hash (SplitMix64)", {"ours": _search(Miner(device), Hash(_mix))})


def _latency(device: Device) -> Iterator[Result]:
    miner = Miner(device)
    _search(miner, "current")
    delays = [_cancel_ms(miner, 0.05 + 0.003 * i) for i in range(REPEATS)]
    yield Result("cancelling, worst", max(delays), "ms", baseline_name="target", baseline=100, bar=1)
    easy = Timing(tuple(_easy_job_s(miner, START + 1000 * i) for i in range(REPEATS)), device)
    yield timed("a search at difficulty 10", "ms", {"ours": easy})


def _two_cores(device: Device) -> Iterator[Result]:
    cpu = resolve("cpu")
    if cpu.processors < 2:
        return
    one, two = Miner(cpu, threads=1), Miner(cpu, threads=2)
    for variant, peer_name, peer_search, bar in (
        ("current", "one core", _search(one, "current"), 1.8),
        ("sha256d", "a hashlib loop", Search(_hashlib_loop, HASHLIB_NONCES), 5),
    ):
        searches = {"ours": _search(two, variant), peer_name: peer_search}
        yield _rate(f"{variant} on two CPU cores", searches, bar=bar, note=cpu.model)


def _hashlib_loop() -> None:
    """It has the midstate too. More threads would not help, as hashlib keeps the GIL for short messages."""
    sha256, midstate, tail = hashlib.sha256, hashlib.sha256(BITCOIN_HEADER[:64]), BITCOIN_HEADER[64:]
    zeros = bytes(8)
    for nonce in range(HASHLIB_NONCES):
        inner = midstate.copy()
        inner.update(tail + nonce.to_bytes(4, "little"))
        if sha256(inner.digest()).digest().endswith(zeros):
            return


def _rate(name: str, searches: Mapping[str, Search], **fields: Any) -> Result:
    """Ours, and any baseline's. By the host's clock, since a search waits for its own devices."""
    calls = {who: search.call for who, search in searches.items()}
    timings = measure_interleaved(calls, repeats=REPEATS, warmup=1, device="cpu")
    (_, ours), *peers = ((who, searches[who].nonces / each.median_s / 1e6) for who, each in timings.items())
    for peer, rate in peers:
        fields |= {"baseline_name": peer, "baseline": rate}
    return Result(name, ours, "MH/s", "higher", ours * timings["ours"].spread_s / timings["ours"].median_s, **fields)


def _search(miner: Miner, variant: str | Hash) -> Search:
    """Checks the miner's winners, and sizes a hopeless search to take about RUN_S."""
    header = BITCOIN_HEADER if variant == "sha256d" else HEADER
    job, nonces = Job(header, 100, variant), range(START, START + 10_000)
    expected = [nonce for nonce, value in zip(nonces, job.hashes(nonces, "cpu"), strict=True) if value < job.target]
    found = [each.nonce for each in miner.winners(job, nonces[0], nonces[-1])]
    require(found == expected, f"the {variant} search's winners differ from those of hashing every nonce")
    hopeless, count = Job(header, target=1, variant=variant), 1000
    while (seconds := _search_s(miner, hopeless, count)) < RUN_S / 4:
        count *= 4
    count = min(int(count * RUN_S / seconds), job.last_nonce - START)
    return Search(partial(_search_s, miner, hopeless, count), count)


def _search_s(miner: Miner, job: Job, count: int) -> float:
    started = time.perf_counter()
    result = miner.search(job, START, START + count - 1)
    seconds = time.perf_counter() - started
    require((result.status, result.hash_count) == ("exhausted", count), f"a hopeless search gave {result}")
    return seconds


def _cancel_ms(miner: Miner, after_s: float) -> float:
    cancel, set_at = threading.Event(), []

    def signal() -> None:
        set_at.append(time.perf_counter())
        cancel.set()

    threading.Timer(after_s, signal).start()
    result = miner.search(Job(HEADER, target=1), START, cancel=cancel)
    delay = time.perf_counter() - set_at[0]
    require(result.status == "cancelled", f"a cancelled search gave {result}")
    return delay * 1e3


def _easy_job_s(miner: Miner, start: int) -> float:
    job, started = Job(HEADER, 10), time.perf_counter()
    result = miner.search(job, start)
    seconds = time.perf_counter() - started
    require(result.hash is not None and result.hash < job.target, f"an easy search gave {result}")
    return seconds


CASES = {
    **{variant: partial(_built_in, variant) for variant in TARGETS_MH_S},
    "own-hash": _own_hash,
    "latency": _latency,
    "cpu": _two_cores,
}
