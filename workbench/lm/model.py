"""The model that users hold."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from workbench import tensor
from workbench._checks import UINT64_MAX, integer
from workbench._files import PathLike
from workbench.device import Device, DeviceLike, resolve
from workbench.lm import transformer
from workbench.lm._generation.generator import Generator
from workbench.lm._ids import require_positions, token_ids
from workbench.lm._storage import checkpoint
from workbench.lm._weights import Weights, flat_size, initial_values
from workbench.lm.config import Config
from workbench.lm.tokenizer import ByteTokenizer, Tokenizer
from workbench.tensor._operation import FLOATS
from workbench.tensor.storage import as_dtype


class Model:
    """A Llama-style model. One made from a `Config` has random weights, and reads text as UTF-8 bytes."""

    def __init__(self, config: Config, dtype: Any = "float32", device: DeviceLike = "auto", seed: int = 0) -> None:
        if not isinstance(config, Config):
            raise TypeError(f"config must be an lm.Config, got {type(config).__name__}; lm.load opens a saved model")
        dtype, target = _placement(config, dtype, device)
        values = initial_values(config, dtype, integer("seed", seed, 0, UINT64_MAX))
        self._adopt(Weights(config, values), ByteTokenizer(), target)

    def _adopt(self, weights: Weights, tokenizer: Tokenizer, device: Device) -> "Model":
        """Become the model with these weights, which are on the host."""
        self.config, self.tokenizer, self.device, self.dtype = weights.config, tokenizer, device, weights.flat.dtype
        self._weights = Weights(self.config, tensor.array(weights.flat, device=device)) if device.is_gpu else weights
        self._generator = Generator(self._weights, device)
        return self

    def __getstate__(self) -> tuple[Any, ...]:
        """Copied one by one, the weights would no longer be views of the flat array that training updates."""
        return self.config, tensor.to_numpy(self._weights.flat), self.tokenizer, self.device.name

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        config, flat, tokenizer, device = state
        # Dask and joblib hand over large arrays read-only.
        self._adopt(Weights(config, np.require(flat, requirements="W")), tokenizer, resolve(device))

    def __repr__(self) -> str:
        count = sum(view.size for view in self.weights().values())
        return (
            f"<Model: {count:,} parameters in {self.config.num_hidden_layers} layers, {self.dtype}, on {self.device}>"
        )

    def weights(self) -> dict[str, Any]:
        """The model's own arrays, under transformers' names. Writing to them changes the model."""
        return self._weights.named()

    def logits(self, ids: Any) -> Any:
        """Float32 [..., T, vocabulary] on the model's device, for a text, or for token ids [T] or [B, T]."""
        checked = token_ids("ids", ids, self.tokenizer, self.config, batched=True)
        shape, length = (*checked.shape, self.config.vocab_size), checked.shape[-1]
        require_positions(self.config, "the length of ids", length)
        if not checked.size:
            return tensor.zeros(shape, "float32", self.device)
        transformer.require_room(self.device, 4 * checked.size * shape[-1], "use fewer tokens at once")
        table = transformer.rotations(self.config, length, self.device)
        h = transformer.forward(
            self._weights,
            tensor.array(checked.reshape(-1), device=self.device),
            transformer.scratch(self._weights, checked.size, self.device),
            transformer.CausalAttention(self.config, checked.size // length, table),
        )
        return tensor.gemm(h, self._weights.head, dtype="float32").reshape(shape)

    def gradients(self, ids: Any) -> tuple[float, dict[str, Any]]:
        """The mean loss of predicting each token from those before it, and its float32 gradient for each weight."""
        checked = np.atleast_2d(token_ids("ids", ids, self.tokenizer, self.config, batched=True))
        if not checked[:, 1:].size:
            raise ValueError(f"ids must hold sequences of 2 or more tokens, got shape {checked.shape}")
        inputs, targets = checked[:, :-1], checked[:, 1:]
        require_positions(self.config, "the length of ids", inputs.shape[1])
        backpropagation = transformer.Backpropagation(self._weights, len(inputs), inputs.shape[1], self.device)
        loss, gradients = tensor.zeros((), "float32", self.device), backpropagation.gradients
        inputs, targets = (tensor.array(each.reshape(-1), device=self.device) for each in (inputs, targets))
        backpropagation(inputs, targets, loss)
        if backpropagation.gradient_scale != 1:
            tensor.scale(gradients.flat, 1 / backpropagation.gradient_scale, out=gradients.flat)
        return float(tensor.to_numpy(loss)), gradients.named()

    def generate(
        self,
        prompt: Any,
        max_new_tokens: int = 20,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | Sequence[int] = 0,
        stop_at_eos: bool = True,
    ) -> Any:
        """Continue a prompt: text gives the new text, ids a list of the new ids, and a list of prompts a list of those.

        Every prompt of a batch draws as it would alone, so give a list of seeds for different samples of one prompt.
        """
        return self._generator.generate(
            self.tokenizer, prompt, max_new_tokens, temperature, top_k, top_p, seed, stop_at_eos
        )

    def stream(
        self,
        prompt: Any,
        max_new_tokens: int = 20,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | Sequence[int] = 0,
        stop_at_eos: bool = True,
    ) -> Iterator[Any]:
        """`generate`, piece by piece: strings of whole characters for text, and one id at a time for ids.

        A batch gives a list at each step, with "" or None for a prompt that has nothing to add.
        """
        return self._generator.stream(
            self.tokenizer, prompt, max_new_tokens, temperature, top_k, top_p, seed, stop_at_eos
        )

    def save(self, folder: PathLike) -> None:
        """Write a folder that `lm.load` and transformers both open."""
        with checkpoint.writing(folder) as scratch:
            values = Weights(self.config, tensor.to_numpy(self._weights.flat))
            checkpoint.write(scratch, self.config, self.tokenizer, values.named())


def load(folder_or_name: PathLike, dtype: Any = "float32", device: DeviceLike = "auto") -> Model:
    """Open a Llama-architecture safetensors checkpoint: a folder, or a Hugging Face name such as "owner/model"."""
    _placement(Config(), dtype, device)
    folder = checkpoint.find(folder_or_name)
    config, tokenizer = checkpoint.read_description(folder)
    dtype, target = _placement(config, dtype, device)
    weights = Weights(config, np.zeros(flat_size(config), dtype))
    checkpoint.read_weights(folder, weights.named())
    return Model.__new__(Model)._adopt(weights, tokenizer, target)


def _placement(config: Config, dtype: Any, device: DeviceLike) -> tuple[np.dtype, Device]:
    chosen, target = as_dtype(dtype), resolve(device)
    if chosen not in FLOATS:
        raise TypeError(f'dtype must be "float32", "bfloat16" or "float16", got {dtype!r}')
    for each in {target, resolve("cpu")}:
        transformer.require_room(each, flat_size(config) * chosen.itemsize, "choose a smaller model")
    return chosen, target
