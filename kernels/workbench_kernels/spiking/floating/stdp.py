"""Pair-based STDP (Song, Miller and Abbott, 2000), for the CPU and a GPU. Other shapes are in `tables`.

    a spike arrives:      the target gets w;  x += a_pre;   w = clip(w + y)
    the target spikes:                        y += a_post;  w = clip(w + x)

The trace x belongs to a synapse, and y to a target and a rule. Each is stored with the step at which it last changed,
and decays only when it is read. Steps are kept modulo 2^32, which is five days at 0.1 ms.
"""

import math
from typing import NamedTuple

import numpy as np

from workbench_kernels.params import Array, Count, Float32, In, Index, InOut, Word

MAX_RULES = MAX_WINDOW = 256

# The words of a synapse. Its label holds its rule, its lag within its group of delays, and its target within its tile.
WEIGHT, TRACE, CHANGED, LABEL = range(4)
# The columns of a rule. The first two are -dt / tau.
PRE_DECAY, POST_DECAY, A_PRE, A_POST, W_MIN, W_MAX = range(6)


class Plastic(NamedTuple):
    rules: In[np.float32]  # [R, 6]
    starts: In[np.uint32]  # [U * groups * tiles + 1]: where each plastic segment begins
    synapses: InOut[np.uint32]  # [B, M, 4]
    incoming_starts: In[np.uint32]  # [U + 1]
    incoming: In[np.uint32]  # [M]: the synapses, by target
    post_traces: InOut[np.uint32]  # [B, R, U, 2]: y and its step


def label(rule: Index, lag: Index, local: Index) -> Word:
    return np.uint32((rule << 24) | (lag << 16) | local)


def lag_of(label: Word) -> Index:
    return np.int32((label >> 16) & 0xFF)


def as_float(word: Word) -> Float32:
    return np.uint32(word).view(np.float32)


def as_word(value: Float32) -> Word:
    return np.float32(value).view(np.uint32)


def _decayed(trace: Word, changed: Word, now: Index, decay: Float32) -> Float32:
    return as_float(trace) * math.exp(np.float32(np.uint32(np.uint32(now) - changed)) * decay)


def _clipped(rules: Array, rule: Index, weight: Float32) -> Word:
    return as_word(min(max(weight, rules[rule, W_MIN]), rules[rule, W_MAX]))


def arrive(
    plastic: Plastic, trial: Index, position: Index, first_cell: Index, now: Index, learns: np.bool_
) -> tuple[Index, Float32]:
    """A spike arrives over a synapse. Gives the target's place in its tile, and the weight that it gets."""
    synapse, rules = plastic.synapses[trial, position], plastic.rules
    rule, local, weight = np.uint32(synapse[LABEL] >> 24), np.uint32(synapse[LABEL] & 0xFFFF), as_float(synapse[WEIGHT])
    post = plastic.post_traces[trial, rule, np.uint32(first_cell + local)]
    x = _decayed(synapse[TRACE], synapse[CHANGED], now, rules[rule, PRE_DECAY])
    y = _decayed(post[0], post[1], now, rules[rule, POST_DECAY])
    synapse[TRACE], synapse[CHANGED] = as_word(x + rules[rule, A_PRE]), np.uint32(now)
    if learns:
        synapse[WEIGHT] = _clipped(rules, rule, weight + y)
    return local, weight


def target_spiked(
    plastic: Plastic, trial: Index, cell: Index, now: Index, learns: np.bool_, thread: Index, threads: Count
) -> None:
    """This thread's share of the changes that a neuron's spike makes."""
    rules, rule = plastic.rules, np.uint32(thread)
    while rule < np.uint32(rules.shape[0]):
        post = plastic.post_traces[trial, rule, cell]
        y = _decayed(post[0], post[1], now, rules[rule, POST_DECAY])
        post[0], post[1] = as_word(y + rules[rule, A_POST]), np.uint32(now)
        rule = np.uint32(rule + threads)
    place, end = np.uint32(plastic.incoming_starts[cell] + thread), plastic.incoming_starts[np.uint32(cell + 1)]
    while learns and place < end:
        synapse = plastic.synapses[trial, plastic.incoming[place]]
        weight, trace, changed, rule = (
            synapse[WEIGHT],
            synapse[TRACE],
            synapse[CHANGED],
            np.uint32(synapse[LABEL] >> 24),
        )
        x = _decayed(trace, changed, now, rules[rule, PRE_DECAY])
        synapse[WEIGHT] = _clipped(rules, rule, as_float(weight) + x)
        place = np.uint32(place + threads)
