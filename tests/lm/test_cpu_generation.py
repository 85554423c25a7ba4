"""On the CPU a 16-bit model generates in float32, from its own matrices."""

import dataclasses
import tracemalloc

import numpy as np
import pytest

from workbench import lm

CONFIG = lm.Config(num_hidden_layers=2, initializer_range=0.1)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_it_draws_what_a_float32_copy_draws(dtype):
    config = dataclasses.replace(CONFIG, attention_bias=True, mlp_bias=True, qk_norm=True)
    narrow, wide = lm.Model(config, dtype, "cpu"), lm.Model(config, "float32", "cpu")
    for weight, copy in zip(narrow.weights().values(), wide.weights().values(), strict=True):
        if weight.ndim == 1:
            weight[...] = np.random.default_rng(0).uniform(0.5, 1, weight.shape)
        copy[...] = weight
    prompts, options = [list(range(70)), [5, 6]], {"temperature": 1.0, "seed": 1}
    assert narrow.generate(prompts, 20, **options) == wide.generate(prompts, 20, **options)


def test_it_makes_no_copy_of_the_matrices():
    model = lm.Model(dataclasses.replace(CONFIG, intermediate_size=4096), "bfloat16", "cpu")
    model.generate([1, 2, 3], 2)
    tracemalloc.start()
    try:
        model.generate([1, 2, 3], 2)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < model.num_parameters()
