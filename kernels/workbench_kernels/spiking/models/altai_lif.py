"""One AltAILIF neuron's step, in int32. The CPU and both GPU kernels call these same functions."""

import numpy as np

from workbench_kernels.params import Count, Float32, Word
from workbench_kernels.spiking.model import State

Int32 = Count

# The bits of a neuron's flags. MUTED marks one that starts with a negative activity time.
IS_DIFF, IS_RESET, LEAK_REV, SATURATE, DO_NOT_SAVE, MUTED = 1, 2, 4, 8, 16, 32
FLAG_BITS = {
    "is_diff": IS_DIFF,
    "is_reset": IS_RESET,
    "leak_rev": LEAK_REV,
    "saturate": SATURATE,
    "do_not_save": DO_NOT_SAVE,
}

# float32, in which KNP adds, holds every integer up to here.
EXACT_LIMIT = 1 << 24


class AltAILIF:
    """KNP's integer leaky integrate-and-fire neuron, which is the default model of `Network.population`.

    In each step the arriving weights and then `leak` are added to the `potential`, so decay is a negative leak. With
    `leak_rev`, the leak of a negative potential has the opposite sign. At `threshold` the neuron fires, and goes to
    `reset_value` if `is_reset`, or else loses the threshold if `is_diff`. `negative_threshold` is a magnitude, at which
    the potential stops if `saturate`. With `do_not_save`, every step starts from `reset_value`. Spikes are withheld
    while `activity_time` is negative. KNP's learning rules use `additional_threshold`, which must be 0 here.

    >>> net = spiking.Network()
    >>> net.population("p", 2, model=spiking.AltAILIF, threshold=10, leak=[2, 5])
    >>> spiking.Simulator(net).run(10).counts("p").tolist()
    [2, 5]
    """

    threshold: int = 1
    negative_threshold: int = 30_000
    leak: int = 0
    reset_value: int = 0
    is_diff: bool = False
    is_reset: bool = True
    leak_rev: bool = True
    saturate: bool = True
    do_not_save: bool = False
    additional_threshold: int = 0
    potential: State = 0
    pre_impact_potential: State = 0
    activity_time: State = 0


def begin(potential: Int32, reset_value: Int32, flags: Word) -> Int32:
    return np.int32(reset_value) if flags & DO_NOT_SAVE else np.int32(potential)


def integrate(potential: Int32, arriving: Int32, leak: Int32, flags: Word) -> Int32:
    charged = np.int32(potential + arriving)
    reverses = ((flags & LEAK_REV) != 0) & (charged < 0)
    return np.int32(charged - leak) if reverses else np.int32(charged + leak)


def compare(
    potential: Int32, threshold: Int32, negative_threshold: Int32, reset_value: Int32, flags: Word
) -> tuple[Int32, bool]:
    """The new potential, and whether the neuron fires. Choices, not branches, so that the CPU vectorises them."""
    high, low, reset = np.int32(threshold), np.int32(-np.int32(negative_threshold)), np.int32(reset_value)
    above = np.int32(potential - high) if flags & IS_DIFF else potential
    above = reset if flags & IS_RESET else above
    below = np.int32(potential - low) if flags & IS_DIFF else potential
    below = np.int32(-reset) if flags & IS_RESET else below
    below = low if flags & SATURATE else below
    quiet = below if potential <= low else potential
    return (above if potential >= high else quiet), potential >= high


def is_inexact(begun: Int32, magnitude: Float32, integrated: Int32) -> bool:
    """The guard. `magnitude` is a float32 sum of |weight|: exact below the limit, and unable to wrap above it."""
    return (magnitude >= np.float32(np.int32(EXACT_LIMIT - abs(begun)))) | (abs(np.int64(integrated)) > EXACT_LIMIT)
