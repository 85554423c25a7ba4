"""Bringing the header and the arrays of an earlier checkpoint to the present version.

Version 1 holds an integer network, with the state of all its populations in one row. Version 2 holds either that and
its changed parameters, or a network of other models, in which STDP is the only synapse model.
"""

from typing import Any

import numpy as np

from workbench.spiking import _limits as limits
from workbench.spiking._engine.circuit import Circuit
from workbench.spiking._engine.simulation import LAST_EVENT
from workbench.spiking._inputs import InputQueue
from workbench_kernels.spiking.models import LIF, AdEx, ConductanceLIF
from workbench_kernels.spiking.models.checks import whole_steps
from workbench_kernels.spiking.wiring import HALF_STEP

Header = dict[str, Any]
Arrays = dict[str, Any]


def upgrade(header: Header, arrays: Arrays, known_models: dict[str, type]) -> None:
    """In place. `spikes` and `add_learned` follow, once the network is built."""
    if _is_early_integer(header):
        _split_by_population(header, arrays)
    elif header["version"] == 2:
        arrays |= {f"projection{i}.inhibitory": np.False_ for i in range(len(header["projections"]))}
        for i, (_, _, model, _) in enumerate(header["populations"]):
            if issubclass(known_models.get(model, object), LIF | ConductanceLIF | AdEx):
                for name in (f"population{i}.t_ref", f"now{i}.t_ref"):
                    arrays[name] = _as_simulated(arrays[name], header["dt_ms"])
    for i, entry in enumerate(header["projections"]):
        if isinstance(entry["plasticity"], dict):
            _as_model(entry, arrays, f"projection{i}")


def spikes(header: Header, arrays: Arrays, circuit: Circuit) -> np.ndarray:
    if not _is_early_integer(header):
        return arrays["spikes"]
    trials, given = header["batch"] or 1, {name: arrays[f"input{i}"] for i, name in enumerate(circuit.lines)}
    inputs = InputQueue.of(circuit, trials, range(max(0, header["step"] - limits.MAX_DELAY), header["step"]), given)
    return np.concatenate([np.insert(np.reshape(arrays["spikes"], (-1, 3)), 3, 1, axis=1), inputs.counted(trials)])


def add_learned(header: Header, arrays: Arrays, circuit: Circuit) -> None:
    """Version 2 kept STDP's x in the synapse, and its y once for each rule and target. Each had a step of its own."""
    if "learned" not in arrays:
        return
    plastic = [(i, each) for i, each in enumerate(circuit.network.projections) if each.plasticity and len(each)]
    rules, first = list(dict.fromkeys(each.plasticity for _, each in plastic)), 0
    trials, now = header["batch"] or 1, np.uint32(header["step"] % 2**32)
    learned = limits.integers("learned", arrays["learned"], limits.WORD).reshape(trials, -1, 3)
    post_traces = limits.integers("post_traces", arrays["post_traces"], limits.WORD).reshape(trials, len(rules), -1, 2)
    for i, each in plastic:
        weight, x, x_step = np.moveaxis(learned[:, first : (first := first + len(each))], 2, 0)
        cells, rule = circuit.spans[each.post].start + each.targets, each.plasticity
        y, y_step = np.moveaxis(post_traces[:, rules.index(rule), cells], 2, 0)
        last = np.where(now - x_step < now - y_step, x_step, y_step)
        found = {"weight": weight.view(np.float32), LAST_EVENT: last}
        for name, trace, step, tau in ("x", x, x_step, rule.tau_pre), ("y", y, y_step, rule.tau_post):
            found[name] = trace.view(np.float32) * np.exp((last - step) * (-header["dt_ms"] / tau))
        arrays |= {f"projection{i}.now.{name}": value for name, value in found.items()}


def _as_model(entry: Header, arrays: Arrays, prefix: str) -> None:
    values = entry["plasticity"] | {"x": 0, "y": 0}
    arrays |= {f"{prefix}.model.{name}": np.float64(value) for name, value in values.items()}
    entry["plasticity"] = ["spiking.STDP", list(values)]
    # Weights could start outside their bounds. A distribution's own bounds are its fifth and sixth numbers.
    largest = np.abs(entry["weights"][4:6] if "weights" in entry else arrays[f"{prefix}.weights"]).max(initial=0)
    if np.float32(largest) > np.float32(max(abs(values["w_min"]), abs(values["w_max"]))):
        entry["limit"] = float(largest)


def _as_simulated(t_ref: np.ndarray, dt_ms: float) -> np.ndarray:
    """Version 2 rounded t_ref to the nearest step. One that would now be rounded otherwise moves to that step."""
    if not t_ref.size:
        return t_ref
    steps = np.floor(t_ref / dt_ms + HALF_STEP)
    return np.where(steps == whole_steps(t_ref, dt_ms), t_ref, steps * dt_ms)  # type: ignore[arg-type]


def _is_early_integer(header: Header) -> bool:
    return header["version"] == 1 or (header["version"] == 2 and header["neurons"] == "integer")


def _split_by_population(header: Header, arrays: Arrays) -> None:
    now = {key: arrays[f"changed.{key}"] for key in header.get("changed", ())}
    now |= {key: arrays[key] for key in ("potential", "activity_time")}
    now["pre_impact_potential"] = arrays["pre_impact"]
    first = 0
    for i, entry in enumerate(header["populations"]):
        own = slice(first, first := first + entry[1])
        entry += ["spiking.AltAILIF", list(limits.NEURON_RANGES)]
        arrays[f"population{i}.additional_threshold"] = 0
        for key in limits.NEURON_RANGES:
            arrays[f"now{i}.{key}"] = now[key][..., own] if key in now else arrays[f"population{i}.{key}"]
    names = header.get("names", [None] * len(header["projections"]))
    header["projections"] = [
        {"pre": pre, "post": post, "size": size, "name": name, "plasticity": None}
        for (pre, post, size), name in zip(header["projections"], names, strict=True)
    ]
    header |= {"dt_ms": header.get("dt_ms"), "seed": header.get("seed"), "noise": []}
