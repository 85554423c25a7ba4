"""Test data, and the comparison with PyTorch in float64."""

import numpy as np

from workbench import tensor

DTYPES = ["float32", "float16", "bfloat16"]
RELATIVE = {"float32": 1e-5, "float16": 1e-3, "bfloat16": 8e-3}


def normal(shape, dtype, device, *, scale=1.0, seed=0):
    return tensor.array(scale * np.random.default_rng(seed).standard_normal(shape), dtype, device)


def host(x):
    """A float64 NumPy copy."""
    with np.errstate(invalid="ignore"):
        return tensor.to_numpy(x).astype(np.float64)


def exact(x, *, grad=False):
    """A float64 PyTorch copy of an already rounded array."""
    import torch

    return torch.from_numpy(host(x)).requires_grad_(grad)


def assert_close(got, reference, *, a=1e-5, floor=None):
    """|got - ref| <= r*|ref| + a*max(1, largest finite |ref|), with r from got's type; `floor` replaces the last term.

    NaN and infinities must be in the same places.
    """
    dtype = tensor.to_numpy(got).dtype.name
    got, reference = host(got), np.asarray(reference.detach() if hasattr(reference, "detach") else reference, float)
    assert got.shape == reference.shape
    finite = np.isfinite(reference)
    np.testing.assert_array_equal(got[~finite], reference[~finite])
    got, reference = got[finite], reference[finite]
    floor = a * np.abs(reference).max(initial=1) if floor is None else floor
    bound = RELATIVE[dtype] * np.abs(reference) + floor + 6e-8 * (dtype == "float16")
    used = np.abs(got - reference) / bound
    assert (used <= 1).all(), f"{np.sum(~(used <= 1))} of {used.size} are off, by up to {used.max():.3g} bounds"
