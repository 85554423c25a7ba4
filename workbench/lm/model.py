"""The model that users hold."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from workbench import _files, tensor
from workbench._checks import UINT64_MAX, flag, integer
from workbench._files import PathLike
from workbench._runtime import memory
from workbench.device import Device, DeviceLike, resolve
from workbench.lm import _activation
from workbench.lm._activation import Activation
from workbench.lm._data.corpus import batches
from workbench.lm._data.encoding import Data, as_corpus
from workbench.lm._generation.generator import Generator, Options, Prompt
from workbench.lm._generation.request import checked_sampling
from workbench.lm._ids import IGNORED, TextOrIds, checked_labels, require_positions, token_ids
from workbench.lm._memory import Array, require_room
from workbench.lm._scoring import BATCH_TOKENS, Scorer, checked_pairs
from workbench.lm._storage import checkpoint
from workbench.lm._storage.checkpoint import Description
from workbench.lm._storage.families import MAX_LAYERS
from workbench.lm._training import losses
from workbench.lm._transformer import Transformer
from workbench.lm._weights import Weights, flat_size, initial_weights
from workbench.lm.config import Config
from workbench.lm.tokenizer import ByteTokenizer, Tokenizer

_EVALUATION_CONTEXT = 2048


class Model:
    """A Llama-style language model with random weights, which reads text as UTF-8 bytes. `load` opens a saved one.

    Args:
        config: Its sizes and features.
        dtype: "float32", "bfloat16" or "float16". The first is fastest on a CPU, and the others on a GPU.
        device: "auto", "cpu", "cuda" or "cuda:N".
        seed: Chooses the weights, which are the same on every device.
        activation: A `tensor.elementwise` function of one array, to replace SiLU in the MLP.
    """

    def __init__(
        self,
        config: Config,
        dtype: DTypeLike = "float32",
        device: DeviceLike = "auto",
        seed: int = 0,
        *,
        activation: Activation | None = None,
    ) -> None:
        if not isinstance(config, Config):
            raise TypeError(f"config must be an lm.Config, got {type(config).__name__}; lm.load opens a saved model")
        activation, (dtype, target) = _activation.checked(activation), placement(config, dtype, device)
        weights = initial_weights(config, dtype, integer("seed", seed, 0, UINT64_MAX))
        self._adopt(Description(config, ByteTokenizer()), weights, target, activation)

    @classmethod
    def _from_saved(
        cls, saved: Description, weights: Weights, device: Device, activation: Activation | None
    ) -> "Model":
        model = cls.__new__(cls)
        model._adopt(saved, weights, device, activation)
        return model

    def _adopt(self, description: Description, weights: Weights, device: Device, activation: Activation | None) -> None:
        """Become the model with these weights, which are on the host."""
        self.config, self._tokenizer = weights.config, description.tokenizer
        self.device, self.dtype = device, weights.flat.dtype
        self._family, self._generation_config = description.family, description.generation
        self._weights = Weights(self.config, memory.to_device(weights.flat, device.index)) if device.is_gpu else weights
        self._writers = 0  # how many trainers, and callers of `weights`, can have changed the weights
        self._transformer = Transformer(self._weights, device, activation)
        self._scorer, self._generator = Scorer(self._transformer), Generator(self._transformer)

    def __getstate__(self) -> tuple[Any, ...]:
        """Copied one by one, the weights would no longer be views of the flat array that training updates."""
        description = Description(self.config, self.tokenizer, self._family, self._generation_config)
        return description, tensor.to_numpy(self._weights.flat), self.device.name, self.activation

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        description, flat, device, activation = state
        # Dask and joblib hand over large arrays read-only.
        weights = Weights(description.config, np.require(flat, requirements="W"))
        self._adopt(description, weights, resolve(device), activation)

    def __repr__(self) -> str:
        count, layers = self.num_parameters(), self.config.num_hidden_layers
        own = "" if self.activation is None else f" with {self.activation.name}"
        return f"<Model: {count:,} parameters in {layers} layers{own}, {self.dtype}, on {self.device}>"

    @property
    def activation(self) -> Activation | None:
        """The user's own activation in the MLP, or None for SiLU."""
        return self._transformer.activation

    @property
    def tokenizer(self) -> Tokenizer:
        """What turns text into ids. To use your own, assign an `lm.Tokenizer` or anything that it accepts."""
        return self._tokenizer

    @tokenizer.setter
    def tokenizer(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer if isinstance(tokenizer, Tokenizer) else Tokenizer(tokenizer)
        self._family = None  # transformers chooses a tokenizer by the family too

    def num_parameters(self) -> int:
        """The number of weights, with a tied embedding counted once."""
        return sum(view.size for view in self._weights.named().values())

    def weights(self) -> dict[str, Array]:
        """The model's own arrays, under transformers' names. Writing to them changes the model."""
        self._writers += 1
        return self._weights.named()

    def logits(self, ids: TextOrIds) -> Array:
        """The scores of every possible next token, at each position.

        Args:
            ids: A text, or token ids [T] or [B, T].

        Returns:
            Float32 [T, vocabulary] or [B, T, vocabulary], on the model's device.
        """
        checked = token_ids("ids", ids, self.tokenizer, self.config, batched=True)
        shape, length = (*checked.shape, self.config.vocab_size), checked.shape[-1]
        require_positions(self.config, "the length of ids", length)
        if not checked.size:
            return tensor.zeros(shape, "float32", self.device)
        return self._scorer.logits(np.atleast_2d(checked)).reshape(shape)

    def log_probs(self, prompts: Iterable[Prompt], completions: Iterable[TextOrIds]) -> list[np.ndarray]:
        """The log-probability of each token of each completion, after its prompt. No end token is added or scored.

        Args:
            prompts: For each pair, a text, token ids or messages, which are read as `generate` reads them.
            completions: For each pair, a text or token ids. A text is tokenised apart from its prompt, so put the
                space between two words at its start.

        Returns:
            A float32 NumPy array for each pair, in nats. Its sum is the log-probability of the whole completion.
        """
        return self._scorer.log_probs(checked_pairs(prompts, completions, self.tokenizer, self.config))

    def gradients(self, ids: TextOrIds, labels: TextOrIds | None = None) -> tuple[float, dict[str, Array]]:
        """The mean loss of predicting each token from those before it, and its gradient.

        Args:
            ids: A text, or token ids [T] or [B, T].
            labels: What to predict in place of `ids`, with the same shape. As in transformers, they are shifted by one
                position for you, and -100 leaves a position out of the loss.

        Returns:
            The loss in nats per token, and a float32 gradient for each of `weights()`.
        """
        checked = token_ids("ids", ids, self.tokenizer, self.config, batched=True)
        wanted = checked if labels is None else checked_labels(labels, checked.shape, self.config)
        inputs, targets = np.atleast_2d(checked)[:, :-1], np.atleast_2d(wanted)[:, 1:]
        if not targets.size:
            raise ValueError(f"ids must hold sequences of 2 or more tokens, got shape {checked.shape}")
        if (targets == IGNORED).all():
            raise ValueError(f"labels leaves nothing to predict: it is {IGNORED} at every position after the first")
        require_positions(self.config, "the length of ids", inputs.shape[1])
        loss, gradients = losses.loss_and_gradients(self._transformer, (inputs, targets))
        return loss, gradients.named()

    def evaluate(self, data: Data, *, context: int | None = None) -> float:
        """The mean loss of predicting each token of some data, in nats per token. Its exponential is the perplexity.

        It scores what training learns. For a prompt and a completion, that is the completion and the end token after
        it, and for a conversation it is the assistant's turns with their end tokens. To compare answers, use
        `log_probs`, which scores no end token.

        Args:
            data: Anything that `Trainer` takes.
            context: Longer data is cut into windows of this many tokens. The default is 2,048, or the model's limit.
                Give the `context` of training if that was shorter, as a model does badly beyond it.
        """
        if context is None:
            context = min(_EVALUATION_CONTEXT, self.config.max_position_embeddings)
        require_positions(self.config, "context", context := integer("context", context, 1))
        corpus = as_corpus("data", data, self.tokenizer, self.config)
        length = min(context, corpus.longest)
        rows = max(1, min(BATCH_TOKENS // length, corpus.window_count(length)))
        return losses.mean_loss(self._transformer, self._scorer.logits, batches(corpus, rows, length))

    def generate(
        self,
        prompt: Prompt | Sequence[Prompt],
        max_new_tokens: int = 20,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | Sequence[int] = 0,
        stop_at_eos: bool = True,
        *,
        stop: str | Sequence[str] | None = None,
        repetition_penalty: float = 1.0,
        min_p: float | None = None,
    ) -> Any:
        """Continue a prompt, or reply to a conversation. Returns only what is new: text, or a list of ids for ids.

        Args:
            prompt: Text, token ids [T], or messages such as `[{"role": "user", "content": "Hi"}]`. A list of prompts,
                or ids [B, T], is decoded as one batch and gives a list of results.
            max_new_tokens: The most tokens to add to each prompt.
            temperature: 0 always takes the likeliest token, and 1 draws by the model's own probabilities. The default
                is 1 if `top_k`, `top_p` or `min_p` is given, and otherwise 0.
            top_k: Draw only among this many of the likeliest tokens.
            top_p: Draw only among the fewest likeliest tokens whose probabilities add up to this.
            seed: One seed, which gives each prompt of a batch its own random stream, or a list with one for each.
            stop_at_eos: Whether an end-of-text token ends a result. The token itself is left out.
            stop: A string, or several. A text ends just before the first of them that it would contain.
            repetition_penalty: Above 1, makes tokens less likely once they are in the prompt or the result.
            min_p: Draw only among tokens that are at least this fraction as likely as the likeliest.
        """
        sampling = checked_sampling(temperature, top_k, top_p, min_p, repetition_penalty)
        options = Options(self.config, self.tokenizer, max_new_tokens, sampling, seed, stop_at_eos, stop)
        return self._generator.generate(prompt, options)

    def stream(
        self,
        prompt: Prompt | Sequence[Prompt],
        max_new_tokens: int = 20,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | Sequence[int] = 0,
        stop_at_eos: bool = True,
        *,
        stop: str | Sequence[str] | None = None,
        repetition_penalty: float = 1.0,
        min_p: float | None = None,
    ) -> Iterator[Any]:
        """`generate`, piece by piece: strings of whole characters for text and messages, and single ids for ids.

        The arguments are those of `generate`. A batch gives a list at each step, with "" or None for a prompt that has
        nothing to add.
        """
        sampling = checked_sampling(temperature, top_k, top_p, min_p, repetition_penalty)
        options = Options(self.config, self.tokenizer, max_new_tokens, sampling, seed, stop_at_eos, stop)
        return self._generator.stream(prompt, options)

    def compile_ahead(
        self, temperature: float | None = None, top_k: int | None = None, top_p: float | None = None
    ) -> None:
        """On a GPU, start to compile on other cores what `generate` needs for these arguments, and return at once.

        Call it before other slow work, such as training, to spare the first `generate` most of its wait.
        """
        self._generator.compile_ahead(checked_sampling(temperature, top_k, top_p, None, 1.0))

    def save(self, folder: PathLike) -> None:
        """Write a folder that `lm.load` and transformers both open.

        Args:
            folder: Where to write. However the save ends, an earlier model there is replaced whole or not at all.
        """
        description, weights = self._description(), self._on_host(self._weights.flat)
        with checkpoint.writing(folder) as scratch:
            checkpoint.write(scratch, description, weights)

    def _description(self) -> Description:
        activation = _activation.as_saved(self.activation, self.device)
        return Description(self.config, self.tokenizer, self._family, self._generation_config, activation)

    def _on_host(self, flat: Array) -> Weights:
        return Weights(self.config, tensor.to_numpy(flat))


def load(
    folder_or_name: PathLike,
    dtype: DTypeLike = "float32",
    device: DeviceLike = "auto",
    *,
    revision: str | None = None,
    activation: Activation | None = None,
    strict: bool = True,
) -> Model:
    """Open a safetensors checkpoint of the Llama, Mistral, Qwen2 or Qwen3 family.

    Args:
        folder_or_name: A folder, or a Hugging Face name such as "HuggingFaceTB/SmolLM2-135M-Instruct".
        dtype: "float32", "bfloat16" or "float16", whatever the type of the stored weights.
        device: "auto", "cpu", "cuda" or "cuda:N".
        revision: For a Hugging Face name, the branch, tag or commit to download.
        activation: A `tensor.elementwise` function to use in the MLP. A model saved with one needs it again.
        strict: False opens a model that will not compute what it did when it was saved, because `activation` is
            another function, or because it was saved with an edited architecture.
    """
    activation = _activation.checked(activation)
    placement(Config(), dtype, device)
    with _files.reading(checkpoint.find(folder_or_name, revision)) as folder:
        saved = checkpoint.read_description(folder)
        dtype, target = placement(saved.config, dtype, device)
        if flag("strict", strict):
            # A model of SiLU needs no activation=, so to give one is to ask for the change.
            checkpoint.require_same_code(folder, saved, activation if saved.activation else None, target)
        weights = checkpoint.read_weights(folder, saved.config, dtype)
    return Model._from_saved(saved, weights, target, activation)


def placement(config: Config, dtype: DTypeLike, device: DeviceLike) -> tuple[np.dtype, Device]:
    """The type and the device that a user means, once it is clear that the model can live there."""
    chosen, target = tensor.as_dtype(dtype), resolve(device)
    if chosen not in tensor.FLOATS:
        raise TypeError(f'dtype must be "float32", "bfloat16" or "float16", got {dtype!r}')
    for each in {target, resolve("cpu")}:
        require_room(each, flat_size(config) * chosen.itemsize, "choose a smaller model")
    integer("num_hidden_layers", config.num_hidden_layers, 1, MAX_LAYERS)
    return chosen, target
