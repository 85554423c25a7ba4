"""How long a user waits for the compiler, in new processes with empty caches. These cases are part of the lm area."""

import contextlib
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator

from workbench.bench._areas import decoding
from workbench.bench._results import Result, h200_target, require
from workbench.device import Device, resolve

_FIRST_PROMPTS = 1, 8
_LATER_PROMPTS = (1, 100), (2, 8), (3, 8), (5, 8), (20, 8)
_NEW_TOKENS = 32


@contextlib.contextmanager
def _empty_caches() -> Iterator[dict[str, str]]:
    with tempfile.TemporaryDirectory() as folder:
        yield {name: f"{folder}/{name}" for name in ("WORKBENCH_CACHE", "CUPY_CACHE_DIR", "CUDA_CACHE_PATH")}


def _in_a_new_process(program: str, caches: dict[str, str]) -> list[float]:
    """The numbers that it prints."""
    child = subprocess.run(
        [sys.executable, "-c", program], env=os.environ | caches, capture_output=True, text=True, check=False
    )
    require(child.returncode == 0, f"a new process failed: {child.stderr[-500:]}")
    return [float(each) for each in child.stdout.split()]


def seconds_of_generating(device: str) -> list[float]:
    model, seconds, results = decoding.new_model(decoding.MEDIUM.config, resolve(device)), [], []
    for shape in (_FIRST_PROMPTS, *_LATER_PROMPTS):
        prompts, started = decoding.random_prompts(model, *shape), time.perf_counter()
        results.append((prompts[-1], model.generate(prompts, _NEW_TOKENS)[-1]))
        seconds.append(time.perf_counter() - started)
    # Checking compiles kernels too, so it comes last.
    for prompt, drawn in results:
        decoding.require_likeliest(model, prompt, drawn, "generate")
    return seconds


def first_generate(device: Device) -> Iterator[Result]:
    if not device.is_gpu:
        return
    program = f"from {__name__} import seconds_of_generating; print(*seconds_of_generating({device.name!r}))"
    with _empty_caches() as caches:
        first, *later = _in_a_new_process(program, caches)
    yield Result("the first generate, 135M model, empty caches", first, "s", **h200_target(device, 9.1))
    yield Result("then another prompt length, and four batch sizes", sum(later), "s", **h200_target(device, 8.0))


def _seconds_to_two_rows(device: Device, caches: dict[str, str]) -> list[float]:
    program = (
        "import itertools, time; from workbench.experiments import train\n"
        f"for row in itertools.islice(train(device={device.name!r}), 2): print(time.time())"
    )
    started = time.time()
    return [each - started for each in _in_a_new_process(program, caches)]


def first_row(device: Device) -> Iterator[Result]:
    with _empty_caches() as caches:
        cold, warm = (_seconds_to_two_rows(device, caches) for _ in range(2))
    yield Result("a new process to train's first row, empty caches", cold[0], "s")
    yield Result("a new process to train's second row, empty caches", cold[1], "s", **h200_target(device, 15.0))
    yield Result("a new process to train's first row", warm[0], "s", **h200_target(device, 5.0))


CASES: dict[str, Callable[[Device], Iterator[Result]]] = {"first_generate": first_generate, "first_row": first_row}
