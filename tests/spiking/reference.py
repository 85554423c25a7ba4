"""The neuron in plain Python integers, and cases in the form of the test vectors."""

import json
from collections import Counter
from pathlib import Path

import numpy as np

from workbench import spiking

DATA = Path(__file__).parent / "data"
FLAGS = ("is_diff", "is_reset", "leak_rev", "saturate", "do_not_save")


def read_cases(path):
    return json.loads(path.read_text())["cases"]


def build(case):
    net = spiking.Network()
    for each in case["inputs"]:
        net.input(each["name"], each["size"])
    for each in case["populations"]:
        net.population(**each)
    for each in case["projections"]:
        net.connect(**each)
    return net


def inputs_of(case, start=0, end=None):
    end = case["steps"] if end is None else end
    return {each["name"]: [row for row in each["spikes"] if start <= row[0] < end] for each in case["inputs"]}


def outcome(case, sim, *recordings):
    names = [each["name"] for each in case["populations"]]
    return {
        "spikes": {name: [row for each in recordings for row in each.spikes(name).values.tolist()] for name in names},
        "potential": {name: sim.potential(name).tolist() for name in names},
    }


def simulate(case, device):
    sim = spiking.Simulator(build(case), device)
    return outcome(case, sim, sim.run(case["steps"], inputs_of(case)))


def step_neuron(n, arriving):
    """Changes the dict `n`, and says whether a spike gets out."""
    v = n["reset_value"] if n["do_not_save"] else n["potential"]
    n["pre_impact_potential"] = v
    v += arriving
    v += -n["leak"] if n["leak_rev"] and v < 0 else n["leak"]
    n["activity_time"] = n["activity_time"] - (n["activity_time"] > 0) + (n["activity_time"] < 0) or 2**63 - 1
    fires = v >= n["threshold"]
    if fires:
        v = n["reset_value"] if n["is_reset"] else v - n["threshold"] if n["is_diff"] else v
    elif v <= -n["negative_threshold"]:
        if n["saturate"]:
            v = -n["negative_threshold"]
        elif n["is_reset"]:
            v = -n["reset_value"]
        elif n["is_diff"]:
            v += n["negative_threshold"]
    n["potential"] = v
    return fires and n["activity_time"] >= 0


def expected(case):
    """The outcome, and every neuron's final fields."""
    neurons = {
        each["name"]: [
            {"activity_time": 0} | {key: value[i] for key, value in each.items() if isinstance(value, list)}
            for i in range(each["size"])
        ]
        for each in case["populations"]
    }
    outgoing, arriving, spikes = {}, Counter(), {name: [] for name in neurons}
    for each in case["projections"]:
        columns = [each[key] for key in ("sources", "targets", "weights", "delays", "inhibitory")]
        for source, target, weight, delay, inhibitory in zip(*columns, strict=True):
            synapse = each["post"], target, -weight if inhibitory else weight, delay
            outgoing.setdefault((each["pre"], source), []).append(synapse)

    def send(name, step, source):
        for post, target, weight, delay in outgoing.get((name, source), ()):
            arriving[post, target, step + delay] += weight

    for each in case["inputs"]:
        for step, line in each["spikes"]:
            send(each["name"], step, line)
    for step in range(case["steps"]):
        for name, population in neurons.items():
            for i, neuron in enumerate(population):
                if step_neuron(neuron, arriving[name, i, step]):
                    spikes[name].append([step, i])
                    send(name, step, i)
    potentials = {name: [each["potential"] for each in population] for name, population in neurons.items()}
    return {"spikes": spikes, "potential": potentials}, neurons


def random_case(seed, sizes=(23, 9), longest_delay=9, steps=40, scale=30, fan_in=6):
    random = np.random.default_rng(seed)

    def draw(low, high, count):
        return random.integers(low, high, count, endpoint=True).tolist()

    populations = [
        {
            "name": f"p{i}",
            "size": size,
            "threshold": draw(0, scale, size),
            "negative_threshold": draw(0, scale, size),
            "leak": draw(-scale // 8, scale // 8, size),
            "reset_value": draw(0, scale // 4, size),
            "potential": draw(-scale, scale, size),
            "activity_time": draw(-12, 12, size),
        }
        | {flag: draw(0, 1, size) for flag in FLAGS}
        for i, size in enumerate(sizes)
    ]
    spikes = [list(row) for row in zip(draw(0, steps - 1, 2 * steps), draw(0, 4, 2 * steps), strict=True)]
    inputs = [{"name": "in", "size": 5, "spikes": spikes}]
    projections = [
        {
            "pre": pre["name"],
            "post": post["name"],
            "sources": draw(0, pre["size"] - 1, count),
            "targets": draw(0, post["size"] - 1, count),
            "weights": draw(-scale // 4, scale // 2, count),
            "delays": draw(1, longest_delay, count),
            "inhibitory": draw(0, 1, count),
        }
        for pre in inputs + populations
        for post in populations
        for count in [fan_in * post["size"]]
    ]
    return {"steps": steps, "populations": populations, "inputs": inputs, "projections": projections}
