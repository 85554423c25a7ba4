"""A recording as Neo's objects, which Elephant analyses and Neo's writers store."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from workbench._extras import require


def to_block(recording: Any, step_ms: float, units: Mapping[str, str]) -> Any:
    """A segment for each trial. `units` gives those of the state variables; any other is dimensionless."""
    neo, ms = require("neo", "spiking"), require("quantities", "spiking").ms
    start_ms, stop_ms = recording.steps.start * step_ms, recording.steps.stop * step_ms
    segments = [neo.Segment(name=f"trial {trial}", index=trial) for trial in range(recording.batch or 1)]
    for name, size in recording.spike_sources.items():
        spikes = recording.spikes(name)
        owner = spikes["neuron"].to_numpy() + (spikes["trial"].to_numpy() * size if recording.batch else 0)
        times_ms = (spikes["step"].to_numpy()[owner.argsort(kind="stable")] + 1) * step_ms
        trains = np.split(times_ms, np.bincount(owner, minlength=len(segments) * size).cumsum()[:-1])
        for trial, segment in enumerate(segments):
            # Neo searches its list at every append, so the trains are handed over together.
            segment.spiketrains.extend(
                [
                    neo.SpikeTrain(times, stop_ms, ms, t_start=start_ms, population=name, neuron=neuron)
                    for neuron, times in enumerate(trains[trial * size : (trial + 1) * size])
                ]
            )
    for name, variable in recording.state_variables:
        table = recording.state(name, variable)
        by_trial = table.to_numpy(float).reshape(len(segments), len(recording.steps), table.shape[1])
        for segment, values in zip(segments, by_trial, strict=True):
            signal = neo.AnalogSignal(
                values,
                units.get(variable, "dimensionless"),
                t_start=(start_ms + step_ms) * ms,
                sampling_period=step_ms * ms,
                name=variable,
                array_annotations={"neuron": table.columns.to_numpy()},
                population=name,
            )
            segment.analogsignals.append(signal)
    block = neo.Block()
    block.segments.extend(segments)
    return block
