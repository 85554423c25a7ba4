"""Hash rates through `Miner.search`, how soon a search answers, and the CPU's gain from a second core."""

import statistics
import threading
import time
from collections.abc import Iterator, Sequence

from workbench.bench._results import Result, require
from workbench.device import Device, resolve
from workbench.launch.timing import interquartile_range
from workbench.mining import Job, Miner

HEADER = bytes(range(32))
START = 3**300
HOPELESS = 2**128
# For an H100 or H200. There the project's own miners reach 669 MH/s (inexact CUDA) and 3.4 MH/s (WGSL).
TARGETS_MH_S = {"current": 700, "legacy": 160}
RUN_S = 0.3
REPEATS = 7


def run(device: Device) -> Iterator[Result]:
    miner = Miner(device)
    for variant, target in TARGETS_MH_S.items():
        (rates,) = _rates([miner], variant)
        bar = {"baseline_name": "target", "baseline": target, "bar": 1} if device.capability == 90 else {}
        yield Result(f"{variant} hash", statistics.median(rates), "MH/s", "higher", interquartile_range(rates), **bar)  # type: ignore[arg-type]

    delays = [_cancel_ms(miner, 0.05 + 0.003 * i) for i in range(REPEATS)]
    yield Result("cancelling, worst", max(delays), "ms", baseline_name="target", baseline=100, bar=1)
    delays = [_easy_job_ms(miner, START + 1000 * i) for i in range(REPEATS)]
    yield Result("a search at difficulty 10", statistics.median(delays), "ms", spread=interquartile_range(delays))

    cpu = resolve("cpu")
    if cpu.processors > 1:
        one, two = _rates([Miner(cpu, threads=1), Miner(cpu, threads=2)], "current")
        medians = statistics.median(two), statistics.median(one)
        yield Result(
            "two CPU cores",
            medians[0],
            "MH/s",
            "higher",
            interquartile_range(two),
            "one core",
            medians[1],
            1.8,
            cpu.model,
        )


def _rates(miners: Sequence[Miner], variant: str) -> list[list[float]]:
    """MH/s over whole searches that find nothing, with the miners taking turns."""
    job, counts = Job(HEADER, HOPELESS, variant), []
    for miner in miners:
        _check(miner, variant)
        count = 1000
        while (seconds := _search_s(miner, job, count)) < RUN_S / 4:
            count *= 4
        counts.append(int(count * RUN_S / seconds))
    rates: list[list[float]] = [[] for _ in miners]
    for _ in range(REPEATS):
        for miner, count, samples in zip(miners, counts, rates, strict=True):
            samples.append(count / _search_s(miner, job, count) / 1e6)
    return rates


def _check(miner: Miner, variant: str) -> None:
    job, nonces = Job(HEADER, 100, variant), range(START, START + 10_000)
    expected = [nonce for nonce, value in zip(nonces, job.hashes(nonces, "cpu"), strict=True) if value < job.target]
    found = [each.nonce for each in miner.winners(job, nonces[0], nonces[-1])]
    require(found == expected, f"the {variant} search's winners differ from those of hashing every nonce")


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
    result = miner.search(Job(HEADER, HOPELESS), START, cancel=cancel)
    delay = time.perf_counter() - set_at[0]
    require(result.status == "cancelled", f"a cancelled search gave {result}")
    return delay * 1e3


def _easy_job_ms(miner: Miner, start: int) -> float:
    job, started = Job(HEADER, 10), time.perf_counter()
    result = miner.search(job, start)
    seconds = time.perf_counter() - started
    require(result.hash is not None and result.hash < job.target, f"an easy search gave {result}")
    return seconds * 1e3


CASES = {"all": run}
