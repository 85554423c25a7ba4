"""Mining for a while: the hash rate, and the winners found against the number that chance promises."""

import hashlib
import math
import time
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from workbench import lab
from workbench.device import resolve

_STEP_S = 0.2
_SAVE_S = 2.0
_WINS_A_SECOND = 30  # what an automatic difficulty aims for, to the nearest power of ten
_LEAST_GPU_DIFFICULTY = 10**6  # a card that was busy while it was measured must not get an easy job
_MOST_SAVED = 100_000


def draw(figure: Any, metrics: Any, latest_row: dict[str, Any]) -> None:
    rate, wins = figure.subplots(1, 2)
    lab.plots.hash_rate(metrics, rate)
    nonces, expected = metrics["nonces"] / 1e6, metrics["expected"]
    # The count is binomial.
    band = 2 * (expected * (1 - 1 / float(latest_row["difficulty"]))) ** 0.5
    wins.fill_between(nonces, (expected - band).clip(lower=0), expected + band, color="0.5", alpha=0.18, linewidth=0)
    wins.plot(nonces, expected, color="0.35", linestyle="--", linewidth=1, label="expected, ± 2 standard deviations")
    lab.plots.curve(wins, nonces, metrics["winners"], color="C1", label="found")
    lab.plots.legend(wins, loc="upper left")
    lab.plots.label(
        wins, "nonces searched (millions)", f"winners at difficulty {float(latest_row['difficulty']):,.10g}"
    )
    wins.set_ylim(bottom=0)


@lab.experiment(figure=draw)
def mining(
    difficulty: Annotated[int | None, "nonces to a win, on average; auto suits the device"] = None,
    duration: Annotated[float, lab.Range(1, 120, step=1), "seconds"] = 10.0,
    variant: Literal["current", "legacy"] = "current",
    seed: Annotated[int, "chooses the header"] = 0,
    device: str = "auto",
) -> Iterator[dict[str, Any]]:
    """Search consecutive nonces for Poseidon2 hashes below a target."""
    from workbench.mining import Job, Miner

    if not 0 < duration < math.inf:
        raise ValueError(f"duration must be a positive number of seconds, got {duration!r}")
    header = hashlib.sha256(str(seed).encode()).digest()
    job = Job(header, 2**128 if difficulty is None else difficulty, variant)
    miner = Miner(device)
    lab.status("measuring the device")
    miner.search(job, 0, 0)
    count = 1000
    while (seconds := _search(miner, job, 0, count)[1]) < _STEP_S / 8:
        count *= 4
    if difficulty is None:
        difficulty = 10 ** max(1, round(math.log10(count / seconds / _WINS_A_SECOND)))
        difficulty = max(difficulty, _LEAST_GPU_DIFFICULTY) if resolve(device).is_gpu else difficulty
        job = Job(header, difficulty, variant)

    lines, nonces, wins = ["nonce,hash\n"], 0, 0
    started, elapsed, saved_at = time.perf_counter(), 0.0, -math.inf
    while elapsed < duration:
        count = math.ceil(count * min(_STEP_S / seconds, 8))
        found, seconds = _search(miner, job, nonces, count)
        nonces, wins, elapsed = nonces + count, wins + len(found), time.perf_counter() - started
        lines.extend(f"{each.nonce},0x{each.hash:0128x}\n" for each in found[: _MOST_SAVED + 1 - len(lines)])
        if is_due := elapsed >= saved_at + _SAVE_S:
            saved_at = elapsed
        yield {
            "seconds": elapsed,
            "hashes_per_s": count / seconds,
            "nonces": nonces,
            "winners": wins,
            "expected": nonces / difficulty,
            "difficulty": difficulty,
            "progress": min(elapsed / duration, 1),
            "table": lab.Artifact("winners.csv", lambda path: path.write_text("".join(lines)), at_end=not is_due),
        }


def _search(miner: Any, job: Any, start: int, count: int) -> tuple[list[Any], float]:
    started = time.perf_counter()
    found = list(miner.winners(job, start, start + count - 1))
    return found, time.perf_counter() - started
