"""The model that users hold."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from workbench import tensor
from workbench._checks import UINT64_MAX, integer, real
from workbench._files import PathLike
from workbench._runtime import arrays
from workbench.device import Device, DeviceLike, resolve
from workbench.lm import checkpoint, decoding, transformer
from workbench.lm.config import Config, end_tokens
from workbench.lm.decoding import GraphDecoder, Request
from workbench.lm.tokenizer import ByteTokenizer, TextStream, Tokenizer
from workbench.lm.weights import Weights, flat_size, initial_values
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
        self._idle_decoders: list[GraphDecoder] = []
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
        checked = self._ids("ids", ids, batched=True)
        shape, length = (*checked.shape, self.config.vocab_size), checked.shape[-1]
        self._require_positions("the length of ids", length)
        if not checked.size:
            return tensor.zeros(shape, "float32", self.device)
        transformer.require_room(self.device, 4 * checked.size * shape[-1], "use fewer tokens at once")
        table = transformer.rotations(self.config, length, self.device)
        h = transformer.forward(
            self._weights,
            tensor.array(checked.reshape(-1), device=self.device),
            decoding.scratch(self._weights, checked.size, self.device),
            transformer.CausalAttention(self.config, checked.size // length, table),
        )
        return tensor.gemm(h, self._weights.head, dtype="float32").reshape(shape)

    def gradients(self, ids: Any) -> tuple[float, dict[str, Any]]:
        """The mean loss of predicting each token from those before it, and its float32 gradient for each weight."""
        checked = np.atleast_2d(self._ids("ids", ids, batched=True))
        if not checked[:, 1:].size:
            raise ValueError(f"ids must hold sequences of 2 or more tokens, got shape {checked.shape}")
        inputs, targets = checked[:, :-1], checked[:, 1:]
        self._require_positions("the length of ids", inputs.shape[1])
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
        prompts, is_batch = _as_batch(prompt)
        steps = list(self._pieces(prompts, max_new_tokens, temperature, top_k, top_p, seed, stop_at_eos))
        pieces = [[step[row] for step in steps if step[row] is not None] for row in range(len(prompts))]
        results = ["".join(own) if isinstance(each, str) else own for each, own in zip(prompts, pieces, strict=True)]
        return results if is_batch else results[0]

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
        prompts, is_batch = _as_batch(prompt)
        steps = self._pieces(prompts, max_new_tokens, temperature, top_k, top_p, seed, stop_at_eos)
        return (step if is_batch else step[0] for step in steps if any(piece not in ("", None) for piece in step))

    def save(self, folder: PathLike) -> None:
        """Write a folder that `lm.load` and transformers both open."""
        with checkpoint.writing(folder) as scratch:
            values = Weights(self.config, tensor.to_numpy(self._weights.flat))
            checkpoint.write(scratch, self.config, self.tokenizer, values.named())

    def _ids(self, name: str, given: Any, *, batched: bool = False) -> np.ndarray:
        """Text or ids as checked int32 ids on the host."""
        wanted = f"{name} must be text or integer token ids of shape [T]{' or [B, T]' * batched}"
        if isinstance(given, str):
            ids = self.tokenizer.encode(given)
        else:
            try:
                ids = np.asarray(given) if arrays.as_array(given) is None else tensor.to_numpy(given)
            except ValueError:
                raise ValueError(f"{wanted}, got rows of different lengths") from None
        if ids.size and ids.dtype.kind not in "iu":
            raise TypeError(f"{wanted}, got {type(given).__name__}" + f" of {ids.dtype}" * bool(ids.ndim))
        if not 1 <= ids.ndim <= 1 + batched:
            raise ValueError(f"{wanted}, got shape {ids.shape}")
        for extreme in (ids.min(), ids.max()) if ids.size else ():
            if not 0 <= extreme < self.config.vocab_size:
                raise ValueError(
                    f"{name} holds token {extreme}, but the vocabulary is 0 to {self.config.vocab_size - 1}"
                )
        return ids.astype(np.int32, order="C")

    def _require_positions(self, what: str, count: int) -> None:
        if count > (limit := self.config.max_position_embeddings):
            raise ValueError(f"{what} is {count:,}, but the model's max_position_embeddings is {limit:,}")

    def _pieces(
        self, prompts: list[Any], count: Any, temperature: Any, top_k: Any, top_p: Any, seed: Any, stop_at_eos: bool
    ) -> Iterator[list[Any]]:
        """Checks the arguments at once, and generates when asked."""
        ids = [self._ids("prompt", each) for each in prompts]
        if not all(map(len, ids)):
            raise ValueError('prompt must hold at least one token, but is empty; "\\n" starts a text from nothing')
        sampling = (
            real("temperature", temperature, 0),
            None if top_k is None else integer("top_k", top_k, 1),
            None if top_p is None else real("top_p", top_p, 0, 1),
        )
        seeds = list(seed) if np.iterable(seed) else [seed] * len(ids)
        seeds = [integer("seed", each, 0, UINT64_MAX) for each in seeds]
        if len(seeds) != len(ids):
            raise ValueError(f"seed must be one integer, or one for each of the {len(ids)} prompts, got {len(seeds)}")
        request = Request(ids, integer("max_new_tokens", count, 0), np.array(seeds, np.uint64), sampling)
        self._require_positions("the prompt's length plus max_new_tokens", request.positions)
        texts = [
            TextStream(self.tokenizer, own.tolist()) if isinstance(each, str) else None
            for each, own in zip(prompts, ids, strict=True)
        ]
        return _as_pieces(self._draw(request), texts, end_tokens(self.config.eos_token_id) if stop_at_eos else ())

    def _draw(self, request: Request) -> Any:
        if not request.new_tokens:
            return
        if not (self.device.is_gpu and decoding.fits_fused_kernels(self.config)):
            yield from decoding.decode_by_operations(self._weights, self.device, request)
            return
        # The last decoder is kept for its graph. One that is in use is off the list, so streams can interleave.
        decoder = None
        with contextlib.suppress(IndexError):
            decoder = self._idle_decoders.pop()
        if decoder is None or not decoder.serves(request):
            del decoder
            decoder = GraphDecoder(self._weights, self.device, request)
        try:
            yield from decoder.decode(request)
        finally:
            self._idle_decoders[:] = [decoder]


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


def _as_batch(prompt: Any) -> tuple[list[Any], bool]:
    if isinstance(prompt, list | tuple):
        is_batch = bool(prompt) and all(isinstance(each, str | list | tuple) or np.ndim(each) for each in prompt)
    else:
        is_batch = getattr(prompt, "ndim", 1) == 2 and len(prompt) > 0
    return (list(prompt), True) if is_batch else ([prompt], False)


def _as_pieces(steps: Any, texts: list[TextStream | None], ends: tuple[int, ...]) -> Iterator[list[Any]]:
    """For each step, what it adds to each prompt: a string for text, and an id or None for ids."""
    running = [True] * len(texts)
    with contextlib.closing(steps):
        for drawn in steps:
            pieces: list[Any] = []
            for row, (token, text) in enumerate(zip(drawn.tolist(), texts, strict=True)):
                if token < 0:
                    with contextlib.suppress(ValueError):
                        tensor.check()  # clears the flag that the sampler raised
                    raise ValueError("the model's logits are not finite: its weights hold NaN, or float16 overflowed")
                running[row] &= token not in ends
                if running[row]:
                    pieces.append(text.add(token) if text else token)
                else:
                    pieces.append(text.flush() if text else None)
            yield pieces
            if not any(running):
                break
    yield [text.flush() if text else None for text in texts]
