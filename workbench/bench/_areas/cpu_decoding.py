"""Greedy decoding on the CPU, whose limit is the speed of memory. These cases are part of the lm area.

A step's time is that of a whole call to `generate`, divided among its tokens.
"""

import functools
import time
from collections.abc import Callable, Iterator

import numpy as np

from workbench import launch, lm
from workbench.bench._areas.decoding import MEDIUM, random_prompts, require_likeliest
from workbench.bench._results import Result, timed
from workbench.device import Device

PROMPT_TOKENS, NEW_TOKENS, BATCHES = 8, 64, (2, 4, 8, 16)
FLOAT32_SLOWDOWN, SHARE_OF_FLOAT32 = 1.4, 0.75
_REPEATS = 5
_BLAS_SPIN_S = 0.2  # its threads keep the cores for a while after its turn
_BLAS = "BLAS, reading as many bytes"


def _checked_call(model: lm.Model, batch: int, count: int) -> Callable[[], object]:
    prompts = random_prompts(model, batch, PROMPT_TOKENS)
    require_likeliest(model, prompts[-1], model.generate(prompts, 4)[-1], "generate")
    return functools.partial(model.generate, prompts, count)


def _reading(elements: int, width: int) -> Callable[[], object]:
    """For each token, one product of a vector with a matrix of the whole model's size."""
    matrix, vector = np.ones((elements // width, width), np.float32), np.ones(width, np.float32)
    return lambda: [matrix @ vector for _ in range(NEW_TOKENS)]


def one_sequence(device: Device) -> Iterator[Result]:
    if device.is_gpu:
        return
    models = {dtype: lm.Model(MEDIUM.config, dtype, device) for dtype in ("float32", "bfloat16", "float16")}
    calls = {dtype: _checked_call(model, 1, NEW_TOKENS) for dtype, model in models.items()}
    calls[_BLAS] = _reading(models["float32"].num_parameters(), MEDIUM.config.hidden_size)
    calls["rest"] = functools.partial(time.sleep, _BLAS_SPIN_S)
    timings = launch.measure_interleaved(calls, repeats=_REPEATS, warmup=0, device=device)
    for dtype in models:
        peer, bar = (_BLAS, 1 / FLOAT32_SLOWDOWN) if dtype == "float32" else ("float32", 1 / SHARE_OF_FLOAT32)
        pair = {each: timings[each] for each in (dtype, peer)}
        yield timed(f"decoding step, {MEDIUM.name} model, {dtype}", "ms", pair, NEW_TOKENS, bar=bar)


def small_batches(device: Device) -> Iterator[Result]:
    if device.is_gpu:
        return
    model, count = lm.Model(MEDIUM.config, "bfloat16", device), NEW_TOKENS // 4
    calls = {f"batch {batch}": _checked_call(model, batch, count) for batch in (1, *BATCHES)}
    timings = launch.measure_interleaved(calls, repeats=3, warmup=0, device=device)
    note = f"includes reading prompts of {PROMPT_TOKENS} tokens"
    for name in list(calls)[1:]:
        pair = {each: timings[each] for each in (name, "batch 1")}
        yield timed(f"decoding step, {MEDIUM.name} model, bfloat16, {name}", "ms", pair, count, note=note)


CASES = {"decode_cpu": one_sequence, "decode_cpu_batches": small_batches}
