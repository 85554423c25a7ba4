"""Converting a trained ReLU network into integer spiking neurons with 8-bit weights.

A neuron that subtracts its threshold when it fires, and keeps the rest, fires at the rate max(0, input / threshold):
a ReLU, up to one spike per step. So each activation is scaled until nearly all samples stay below that rate (Rueckauer
et al. 2017), the bias becomes the leak, and the threshold becomes the factor that makes the weights whole numbers.
"""

import numbers
from collections.abc import Iterable
from typing import Any

import numpy as np

from workbench.device import DeviceLike
from workbench.spiking import _limits as limits
from workbench.spiking.encoding import rate_coded_spikes
from workbench.spiking.network import Network
from workbench.spiking.rules import AllToAll
from workbench.spiking.simulator import Simulator

_LARGEST_WEIGHT = 127
_LARGEST_LEAK, _LARGEST_THRESHOLD = limits.NEURON_RANGES["leak"].high, limits.NEURON_RANGES["threshold"].high


class ConvertedNetwork(Network):
    """Made by `from_relu`: the input "input", and the populations "hidden1", "hidden2", ... and "output".

    A sample's value of `input_scale` is one spike per step.
    """

    input_scale = 1.0

    def encode(self, samples: Any, steps: int) -> dict[str, np.ndarray]:
        """The `inputs` for a run of so many `steps`, with a trial for each of the `samples` [n, inputs].

        Values above `input_scale` spike at every step.
        """
        rates = np.minimum(_samples(samples, self.inputs["input"]) / self.input_scale, 1)
        return {"input": rate_coded_spikes(rates, steps)}

    def classify(self, samples: Any, steps: int = 32, *, device: DeviceLike = "auto") -> np.ndarray:
        """For each of the `samples` [n, inputs], the output neuron that fired most in `steps` steps on `device`.

        The higher potential breaks a tie.
        """
        if self.populations["output"].size < 2:
            raise ValueError(
                "classify needs an output for each class, and this network has one output. For a single logit of two "
                "classes, convert with the last layer (w, b) as (np.hstack([-w, w]), np.hstack([-b, b]))"
            )
        inputs = self.encode(samples, steps)
        sim = Simulator(self, device, batch=len(samples))
        counts = sim.run(steps, inputs, record={"output": "counts"}).counts("output")
        return np.lexsort((-sim.potential("output"), -counts))[:, 0]


def from_relu(layers: Iterable[tuple[Any, Any]], samples: Any, *, percentile: float = 99.9) -> ConvertedNetwork:
    """Convert `layers` of (weights [inputs, outputs], biases [outputs] or None), with a ReLU after all but the last.

    `samples` [n, inputs] are typical inputs, none negative. The `percentile` of a neuron's activations over them
    becomes one spike per step: a lower one answers sooner, and clips more.

    >>> layers = [(np.array([[1.0, -1.0], [-1.0, 1.0]]), np.zeros(2)), (np.eye(2), None)]
    >>> samples = np.array([[0.9, 0.1], [0.3, 0.8]])
    >>> spiking.from_relu(layers, samples).classify(samples).tolist()
    [0, 1]
    """
    checked = _layers(layers)
    activations = _samples(samples, checked[0][0].shape[0])
    if not isinstance(percentile, numbers.Real) or not 0 < float(percentile) <= 100:
        raise ValueError(f"percentile must be above 0 and at most 100, got {percentile!r}")
    if not activations.any():
        raise ValueError("samples are all zero, so they say nothing about the size of the activations")
    network = ConvertedNetwork()
    network.input_scale = float(activations.max())
    network.input("input", activations.shape[1])
    pre, pre_scales = "input", np.full(activations.shape[1], network.input_scale)
    for depth, (weights, biases) in enumerate(checked, 1):
        is_output = depth == len(checked)
        activations = activations @ weights + biases
        if is_output:
            # Classes are told apart by their differences, so a shift that makes every winner fire changes no answer.
            shift = max(0.0, -float(activations.max(axis=1).min())) if weights.shape[1] > 1 else 0.0
            activations, biases = activations + shift, biases + shift
            scales = np.full(biases.size, max(0.0, np.percentile(activations.max(axis=1), percentile)) or 1.0)
        else:
            activations = np.maximum(activations, 0)
            scales = np.percentile(activations, percentile, axis=0)
            scales = np.maximum(scales, scales.max() / 100 or 1.0)
        name = "output" if is_output else f"hidden{depth}"
        _add_layer(network, pre, name, depth, weights * pre_scales[:, None] / scales, biases / scales, is_output)
        pre, pre_scales = name, scales
    return network


def _add_layer(
    network: Network, pre: str, name: str, depth: int, weights: np.ndarray, biases: np.ndarray, is_output: bool
) -> None:
    """`weights` and `biases` are in thresholds."""
    demands = np.maximum(np.abs(weights).max(axis=0) / _LARGEST_WEIGHT, np.abs(biases) / _LARGEST_LEAK)
    # Outputs are compared with each other, so they share a threshold.
    demands = np.maximum(demands.max() if is_output else demands, 1 / _LARGEST_THRESHOLD)
    thresholds = np.maximum(1, np.floor(1 / demands)).astype(np.int64)
    # Where even a threshold of 1 is too much, the neuron is made to fire more slowly instead.
    factors = np.minimum(thresholds, 1 / demands)
    leaks = np.rint(biases * factors).astype(np.int64)
    network.population(
        name,
        biases.size,
        threshold=thresholds,
        negative_threshold=_LARGEST_THRESHOLD,
        leak=leaks,
        # Half a threshold rounds the number of spikes. The rest undoes the bias of the steps before input can arrive.
        potential=np.clip(thresholds // 2 - depth * leaks, -_LARGEST_THRESHOLD, thresholds - 1 - leaks.clip(max=0)),
        is_diff=True,
        is_reset=False,
        leak_rev=False,
    )
    network.connect(pre, name, rule=AllToAll(), weights=np.rint(weights * factors).astype(np.int64))


def _finite(name: str, value: Any) -> np.ndarray:
    array = limits.on_host(name, value.detach().cpu() if hasattr(value, "detach") else value).astype(float)
    if not np.isfinite(array).all():
        raise ValueError(f"{name} must be finite, got {array[~np.isfinite(array)][0]}")
    return array


def _layers(layers: Iterable[tuple[Any, Any]]) -> list[tuple[np.ndarray, np.ndarray]]:
    checked: list[tuple[np.ndarray, np.ndarray]] = []
    for i, layer in enumerate(layers):
        if not isinstance(layer, tuple | list) or len(layer) != 2:
            raise TypeError(f"layers[{i}] must be a pair (weights, biases), got {type(layer).__name__}")
        weights = _finite(f"the weights of layers[{i}]", layer[0])
        biases = np.zeros(weights.shape[1:]) if layer[1] is None else _finite(f"the biases of layers[{i}]", layer[1])
        follows = not checked or weights.shape[:1] == checked[-1][1].shape
        if weights.ndim != 2 or not weights.size or biases.shape != weights.shape[1:] or not follows:
            inputs = checked[-1][1].size if checked else "inputs"
            raise ValueError(
                f"layers[{i}] must have weights [{inputs}, outputs] and biases [outputs], got {list(weights.shape)} "
                f"and {list(biases.shape)}. PyTorch's weights need a transpose"
            )
        checked.append((weights, biases))
    if not checked:
        raise ValueError("layers must hold at least one pair (weights, biases)")
    return checked


def _samples(samples: Any, inputs: int) -> np.ndarray:
    array = _finite("samples", samples)
    if array.ndim != 2 or array.shape[1] != inputs or not array.size:
        raise ValueError(f"samples must have the shape [n, {inputs}], got {list(array.shape)}")
    if array.min() < 0:
        raise ValueError(
            f"samples become spike rates, so none may be negative, got {array.min():g}; train on data from 0 up"
        )
    return array
