"""Synapses that have a model, for the CPU and a GPU. P is the number of their projections; see also `tables`.

A synapse is a row of words: the step of its last event, its state variables and the keys of its noises. Rows are
filled up to whole QUADs, since a GPU takes as long over a scattered word as over four in a row.
A synapse is brought up to date only at an event. Steps are kept modulo 2^32, which is five days at 0.1 ms.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from workbench_kernels.params import Array, Count, In, Index, InOut, Word
from workbench_kernels.spiking.floating import tables
from workbench_kernels.spiking.floating.tables import Layout

MAX_WINDOW = 256
# A label's lower half is the target's place in its tile. The projection and the lag share the upper half.
MAX_PROJECTIONS = 1 << 16
LAST_EVENT, FIRST_STATE, QUAD = 0, 1, 4
# The columns of `Plastic.projections`. The inputs are places in a row of the ring, and the next two are float32.
KIND, POSITIVE_INPUT, NEGATIVE_INPUT, SCALE, LIMIT, VARIES = range(6)
# Within a step, the arrivals at a synapse are its events 0, 1 and so on, and its target's spike is this one.
TARGET_SPIKED = 1 << 16
NO_SUSPECT = -1


class Plastic(NamedTuple):
    projections: In[np.uint32]  # [P, 6]
    constants: In[np.float32]  # [B, P, C]: the parameters and constants that the methods read
    own_constants: In[np.float32]  # [B, M, C], for the projections in which they vary; empty if there is none
    starts: In[np.uint32]  # [U * groups * tiles + 1]: where each plastic segment begins
    labels: In[np.uint32]  # [M]
    synapses: InOut[np.float32]  # [B, M, words]
    incoming_starts: In[np.uint32]  # [U + 1]
    incoming: In[np.uint32]  # rows of [position, label], by target, for the synapses whose model has `on_post`


class Targets(NamedTuple):
    """The cells of one tile, in one trial and step."""

    values: Array  # row r of the cell `local` is at r * stride + local
    stride: Count
    trial: Index
    now: Index
    learns: Any


def label(layout: Layout, projection: Index, lag: Index, local: Index) -> Word:
    return np.uint32((((projection << layout.lag_bits) | lag) << 16) | local)


def lag_of(layout: Layout, own_label: Word) -> Index:
    return np.int32(np.uint32(own_label >> 16) & np.uint32((1 << layout.lag_bits) - 1))


def specialise(run_event: Callable[..., Any]) -> Callable[..., tuple[Index, Count, Index]]:
    """`run_event` is `on_pre` or `on_post` of every kind of synapse, from `generated.by_kind`."""

    def event(
        layout: Layout, plastic: Plastic, targets: Targets, position: Index, own_label: Word, number: Index
    ) -> tuple[Index, Count, Index]:
        """Gives a place in a row of the ring, the quanta to add there, and the suspect if something went wrong."""
        values, stride, trial, now, learns = targets
        synapse = plastic.synapses[trial, position]
        projection, local = np.uint32(np.uint32(own_label >> 16) >> layout.lag_bits), np.uint32(own_label & 0xFFFF)
        about, constants = plastic.projections[projection], plastic.constants[trial, projection]
        if plastic.own_constants.size and about[VARIES]:
            constants = plastic.own_constants[trial, position]
        scale, limit = tables.as_float(about[SCALE]), tables.as_float(about[LIMIT])
        positive, negative = about[POSITIVE_INPUT], about[NEGATIVE_INPUT]
        quanta, magnitude, is_finite = run_event(
            about[KIND], (layout, synapse, constants, values, stride, local, scale, trial, now, number, learns)
        )
        if not (is_finite and magnitude <= limit):
            suspect = layout.tiles * layout.tile_size + 2 * np.int64(projection)
            return local, np.int64(0), suspect + 1 if is_finite and magnitude < np.float32(np.inf) else suspect
        return np.uint32(local + (negative if quanta < 0 else positive)), quanta, np.int64(NO_SUSPECT)

    return event
