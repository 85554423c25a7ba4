"""Sampling on the CPU, by the formula of `sampling` and the steps of `cutoffs`."""

import math

import numpy as np

from workbench_kernels import cpu
from workbench_kernels.arithmetic import ceil_div
from workbench_kernels.tensor.cpu_math import flip_negative, largest
from workbench_kernels.tensor.cutoffs import BINS, BINS_PER_LOGIT, UNIT_WEIGHT
from workbench_kernels.tensor.philox import philox

_GROUP = 64
_INFINITY_BITS = 0x7F800000


def _are_allowed(logits: np.ndarray) -> bool:
    """Whether none is NaN or +inf. It has no early return, which would keep the loop scalar."""
    are_allowed = True
    for i in range(len(logits)):
        are_allowed &= logits[i] < np.float32(np.inf)
    return are_allowed


def _candidates(logits: np.ndarray, top_k: int, tokens: np.ndarray, values: np.ndarray) -> int:
    """List a few tokens, in order, among which are the best `top_k`. Returns how many.

    If the largest logits of `top_k` groups reach some bound, no token under that bound is needed.
    """
    maxima = np.empty(ceil_div(len(logits), _GROUP), np.float32)
    for group in range(len(maxima)):
        maxima[group] = largest(logits[group * _GROUP : (group + 1) * _GROUP])
    low, high = -_INFINITY_BITS - 1, _INFINITY_BITS  # from -inf to inf, as integers in the same order
    while low < high:
        middle, reached = (low + high + 1) >> 1, 0
        for group in range(len(maxima)):
            reached += maxima[group] >= _float_of(middle)
        low, high = (middle, high) if reached >= top_k else (low, middle - 1)
    bound, count = _float_of(low), 0
    for group in range(len(maxima)):
        if maxima[group] >= bound:
            for i in range(group * _GROUP, min((group + 1) * _GROUP, len(logits))):
                tokens[count], values[count] = i, logits[i]
                count += logits[i] >= bound
    return count


def _float_of(order: int) -> np.float32:
    return np.int32(flip_negative(order)).view(np.float32)


def _rank(logit: np.float32, index: int) -> np.signedinteger:
    """The smaller, the better. An index has 23 bits."""
    magnitude = np.float32(abs(logit)).view(np.int32)
    return ((magnitude if logit < 0 else -magnitude) << 23) + index


def _keep_best(logits: np.ndarray, bins: np.ndarray, weights: np.ndarray, by_weight: bool, goal: float) -> None:
    """Clear the weights after the token at which the running count, or share of the weight, reaches `goal`."""
    histogram, total = np.zeros(BINS, np.uint64), np.uint64(0)
    for i in range(len(logits)):
        amount = weights[i] if by_weight else np.uint64(weights[i] != 0)
        histogram[bins[i]] += amount
        total += amount
    target = max(goal * np.float64(total), 1.0) if by_weight else goal
    if np.float64(total) < target:
        return
    last_bin, before = 0, np.uint64(0)
    while np.float64(before + histogram[last_bin]) < target:
        before += histogram[last_bin]
        last_bin += 1
    members, count = np.zeros(len(logits), np.int64), 0
    for i in range(len(logits)):
        if bins[i] == last_bin and weights[i]:
            members[count] = i
            count += 1
        elif bins[i] > last_bin:
            weights[i] = 0
    low, high = -(1 << 54), 1 << 54
    while low < high:
        middle, running = (low + high) >> 1, before
        for member in range(count):
            i = members[member]
            if _rank(logits[i], i) <= middle:
                running += weights[i] if by_weight else np.uint64(1)
        low, high = (middle + 1, high) if np.float64(running) < target else (low, middle)
    for member in range(count):
        i = members[member]
        if _rank(logits[i], i) > high:
            weights[i] = 0


def _high_product(a_low: np.uint64, a_high: np.uint64, b: np.uint64) -> np.uint64:
    """floor(a * b / 2^64), where a is given as two 32-bit halves."""
    half, mask = np.uint64(32), np.uint64(0xFFFFFFFF)
    first = a_high * (b & mask) + (a_low * (b & mask) >> half)
    second = a_low * (b >> half) + (first & mask)
    return a_high * (b >> half) + (first >> half) + (second >> half)


def _sample_row(
    logits: np.ndarray,
    seed: np.uint64,
    counter: np.uint64,
    temperature: np.float32,
    top_k: int,
    top_p: float,
    min_p_margin: np.float32,
) -> int:
    best, row_max = 0, logits[0]
    for i in range(len(logits)):
        if logits[i] > row_max:
            best, row_max = i, logits[i]
    if row_max == -np.inf:
        return -1
    if temperature == 0:
        return best
    weights, bins = np.zeros(len(logits), np.uint64), np.zeros(len(logits), np.uint64)
    for i in range(len(logits)):
        distance = (row_max - logits[i]) / temperature
        if distance * np.float32(BINS_PER_LOGIT) < BINS:
            weights[i], bins[i] = math.exp(-distance) * np.float32(UNIT_WEIGHT), distance * np.float32(BINS_PER_LOGIT)
    for by_weight in (False, True):
        if top_p < 1 if by_weight else top_k < len(logits):
            _keep_best(logits, bins, weights, by_weight, top_p if by_weight else np.float64(top_k))
    total, least_logit = np.uint64(0), row_max - min_p_margin
    for i in range(len(logits)):
        weights[i] = weights[i] if logits[i] >= least_logit else np.uint64(0)
        total += weights[i]
    words = philox(seed, counter, 0)
    drawn, token = _high_product(np.uint64(words[0]), np.uint64(words[1]), total), 0
    while weights[token] <= drawn:
        drawn -= weights[token]
        token += 1
    return token


@cpu.compiled(boundscheck=False)
def sample(
    logits: np.ndarray,
    seeds: np.ndarray,
    out: np.ndarray,
    counter: np.ndarray,
    temperature: np.float32,
    top_k: int,
    top_p: float,
    min_p_margin: np.float32,
    failed: np.ndarray,
) -> None:
    tokens, values = np.empty(logits.shape[1], np.int32), np.empty(logits.shape[1], np.float32)
    for row in range(len(logits)):
        drawn = -1
        if _are_allowed(logits[row]):
            kept = values[: _candidates(logits[row], top_k if temperature else 1, tokens, values)]
            drawn = _sample_row(kept, seeds[row], np.uint64(counter[0]), temperature, top_k, top_p, min_p_margin)
        out[row] = tokens[drawn] if drawn >= 0 else -1
        if drawn < 0:
            failed[0] = 1
