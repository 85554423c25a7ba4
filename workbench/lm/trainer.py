"""Training a model on a text, and checkpoints from which a run goes on exactly."""

import dataclasses
import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from workbench import tensor
from workbench._checks import integer
from workbench._files import PathLike
from workbench.device import DeviceLike
from workbench.lm._ids import require_positions, token_ids
from workbench.lm._storage import checkpoint
from workbench.lm._training import corpus
from workbench.lm._training.corpus import IGNORED, Corpus
from workbench.lm._training.step import Settings, Stepper
from workbench.lm._weights import Weights, flat_size
from workbench.lm.model import Model, _placement
from workbench.tensor import copy

if TYPE_CHECKING:
    import pandas as pd

FORMAT_VERSION = 1
# Everything that `resume` needs is in this one file, so one rename replaces a checkpoint as a whole.
_STATE_FILE = "trainer.safetensors"
_STATE_PARTS = "master", "m", "v"


class Trainer:
    """Trains `model` in place with AdamW, on windows of `context` tokens drawn at random from `text`.

    `text` is a string, the path of a text file, or token ids. Its last `validation` share is held out. The learning
    rate rises to `lr` over `warmup_steps`, and falls along a cosine to `final_lr` (a tenth of `lr`) at `total_steps`.
    """

    def __init__(
        self,
        model: Model,
        text: Any,
        total_steps: int = 2000,
        warmup_steps: int = 100,
        batch: int = 64,
        context: int = 256,
        lr: float = 1e-3,
        dropout: float = 0.0,
        validation: float = 0.1,
        seed: int = 0,
        *,
        final_lr: float | None = None,
        weight_decay: float = 0.1,
        betas: tuple[float, float] = (0.9, 0.99),
        clip: float | None = 1.0,
    ) -> None:
        if not isinstance(model, Model):
            raise TypeError(f"model must be an lm.Model, got {type(model).__name__}")
        given: Any = total_steps, warmup_steps, batch, context, lr, dropout, validation, seed
        given += final_lr, weight_decay, betas, clip
        self.model, self._settings = model, Settings(*given)
        self._corpus = Corpus(
            token_ids("text", corpus.read(text), model.tokenizer, model.config),
            self._settings.context,
            self._settings.validation,
        )
        require_positions(model.config, "context", self._settings.context)
        self._stepper = Stepper(model._weights, model.device, self._settings, self._corpus)
        self._divergence: str | None = None

    def __getstate__(self) -> None:
        """A copy's recorded step would go on training the original."""
        raise TypeError("a Trainer cannot be copied or pickled; use trainer.save and Trainer.resume")

    def __repr__(self) -> str:
        return f"<Trainer at step {self.step:,} of {self._settings.total_steps:,}, on {self.model.device}>"

    @property
    def step(self) -> int:
        """How many steps have been taken."""
        return self._stepper.done

    def run(self, steps: int | None = None) -> "pd.DataFrame":
        """Take `steps` steps, by default those left. Returns each one's step, loss, lr and gradient_norm.

        A loss or gradient that is not finite raises FloatingPointError, and changes no weight.
        """
        first = self.step + 1
        last = self._settings.total_steps if steps is None else self.step + integer("steps", steps, 0)
        self._refuse_if_diverged("this run cannot go on")
        reports = [np.empty((0, 2))]
        while self.step < last:
            reports.append(self._stepper.advance(last - self.step))
            for step, (loss, norm) in enumerate(reports[-1], self.step - len(reports[-1]) + 1):
                if not np.isfinite(loss + norm):
                    self._divergence = f"at step {step} the loss is {loss:g} and its gradient's norm is {norm:g}"
                    self._refuse_if_diverged("training has stopped")
        import pandas as pd

        losses, norms = np.concatenate(reports).T
        numbers = np.arange(first, self.step + 1)
        rates = np.array([self._settings.learning_rate(each) for each in numbers.tolist()])
        return pd.DataFrame({"step": numbers, "loss": losses, "lr": rates, "gradient_norm": norms})

    def evaluate(self, batches: int | None = None) -> float:
        """The mean loss in nats a token over the held-out text, or over at most `batches` batches spread across it."""
        most = None if batches is None else integer("batches", batches, 1)
        if not self._settings.validation:
            raise ValueError("no text is held out, as this Trainer was made with validation=0")
        total, count = 0.0, 0
        for ids, targets in self._corpus.validation_batches(self._settings.batch, most):
            total += self._stepper.total_loss(ids, targets)
            count += int(np.count_nonzero(targets != IGNORED))
        return total / count

    def save(self, folder: PathLike) -> None:
        """Write a checkpoint for `Trainer.resume`. The folder is also a model for `lm.load` and transformers."""
        self._refuse_if_diverged("nothing was saved")
        model = self.model
        state = {part: Weights(model.config, tensor.to_numpy(getattr(self._stepper, part))) for part in _STATE_PARTS}
        with np.errstate(over="ignore"):
            rounded = Weights(model.config, state["master"].flat.astype(model.dtype, copy=False))
        if not np.isfinite(rounded.flat).all():
            self._divergence = f"after step {self.step} some weights are infinite or NaN"
            self._refuse_if_diverged("nothing was saved")
        description = {
            "version": FORMAT_VERSION,
            "step": self.step,
            "settings": dataclasses.asdict(self._settings),
            "text_sha256": self._corpus.digest,
            "model": checkpoint.describe(model.config, model.tokenizer, model.dtype),
            "tokenizer": model.tokenizer._files,
        }
        tensors = {f"{part}.{name}": view for part in state for name, view in state[part].named().items()}
        with checkpoint.writing(folder) as scratch:
            checkpoint.write(scratch, model.config, model.tokenizer, rounded.named())
            checkpoint.write_tensors(scratch / _STATE_FILE, tensors, {"workbench": json.dumps(description)})

    @classmethod
    def resume(cls, folder: PathLike, text: Any, device: DeviceLike = "auto") -> "Trainer":
        """Go on from a checkpoint, with the same text. On the same device the losses are those of an unbroken run."""
        path = checkpoint.as_folder(folder) / _STATE_FILE
        if not path.is_file():
            raise FileNotFoundError(
                f"{folder} holds no {_STATE_FILE}; Trainer.save writes one, and Model.save does not"
            )
        with checkpoint.open_tensors(path) as file:
            saved = _read_description(file, path)
            config, tokenizer = checkpoint.interpret(saved["model"], saved["tokenizer"], path)
            dtype, target = _placement(config, saved["model"].get("torch_dtype"), device)
            state = {part: Weights(config, np.zeros(flat_size(config), np.float32)) for part in _STATE_PARTS}
            for part in state:
                for name, view in state[part].named().items():
                    checkpoint.read_tensor(file, f"{part}.{name}", view, path)
        model = Model.__new__(Model)._adopt(Weights(config, state["master"].flat.astype(dtype)), tokenizer, target)
        trainer = cls(model, text, **saved["settings"])
        if trainer._corpus.digest != saved["text_sha256"]:
            raise ValueError(
                f"text is not the text on which {folder} was trained. To train that model on another, "
                "give lm.load(folder) to a new Trainer"
            )
        for part in _STATE_PARTS:
            copy(tensor.array(state.pop(part).flat, device=target), getattr(trainer._stepper, part))
        trainer._stepper.done = integer("the checkpoint's step", saved["step"], 0)
        return trainer

    def _refuse_if_diverged(self, consequence: str) -> None:
        if self._divergence:
            remedy = "a lower lr" + ' or dtype="bfloat16"' * (self.model.dtype == np.float16)
            raise FloatingPointError(
                f"the loss is no longer finite, so {consequence}: {self._divergence}. "
                f"Saved checkpoints are as they were; try {remedy}"
            )


def _read_description(file: Any, path: Path) -> dict[str, Any]:
    kinds = {"step": int, "settings": dict, "text_sha256": str, "model": dict, "tokenizer": dict}
    try:
        saved = json.loads((file.metadata() or {}).get("workbench", ""))
    except json.JSONDecodeError:
        saved = None
    if isinstance(saved, dict):
        checkpoint.require_version(saved.get("version"), FORMAT_VERSION, path)
        is_whole = all(isinstance(saved.get(key), kind) for key, kind in kinds.items())
        if is_whole and set(saved["settings"]) == {field.name for field in dataclasses.fields(Settings)}:
            return saved
    raise ValueError(f"{path} was not written by Trainer.save, or has been damaged")
