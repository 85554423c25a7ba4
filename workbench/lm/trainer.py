"""Training a model, and checkpoints from which a run goes on exactly."""

import dataclasses
import math
import numbers
import threading
from typing import TYPE_CHECKING, Any

import numpy as np

from workbench import _files
from workbench._checks import flag, integer, real
from workbench._files import PathLike
from workbench._runtime import memory
from workbench.device import DeviceLike
from workbench.lm import _activation
from workbench.lm._activation import Activation
from workbench.lm._data.corpus import Corpus
from workbench.lm._data.corpus import batches as batches_of
from workbench.lm._data.encoding import Data, as_corpus, resumed_corpus
from workbench.lm._ids import require_positions
from workbench.lm._storage import checkpoint, tensor_files, trainer_file
from workbench.lm._training import losses
from workbench.lm._training.settings import Settings, default_warmup_steps
from workbench.lm._training.step import Outcome, Stepper, require_room_to_train
from workbench.lm._weights import Weights, flat_size
from workbench.lm.model import Model, placement

if TYPE_CHECKING:
    import pandas as pd


class Trainer:
    """Trains a model in place with AdamW.

    Args:
        model: A new or a loaded `Model`.
        text: The data: a text, token ids, a list of documents or of conversations, or the path of a text file, a
            folder, a JSON Lines file, or a .npy or .bin file of ids. In a conversation, only the assistant's turns are
            learnt. A memory map is not copied.
        total_steps: The length of the schedule.
        warmup_steps: The steps over which the learning rate rises to `lr`; by default a tenth of the run, up to
            100. It then falls along a cosine.
        batch: How many windows go through the model at once.
        context: The number of tokens in a window.
        lr: The highest learning rate.
        dropout: The rate of dropout on the embeddings and on what each block adds.
        validation: The share at the end of `text` to hold out for `evaluate`, or separate data of any form.
        seed: Chooses the windows and the dropout masks.
        final_lr: The learning rate from `total_steps` on; by default a tenth of `lr`.
        weight_decay: Applies to the matrices, and not to gains and biases.
        betas: AdamW's two decay rates.
        clip: The limit of the gradient's norm, or None.
        accumulate: The batches in a step. It makes the update of a batch so many times as large, in less memory.
    """

    _training: Corpus
    _held_out: Corpus | None

    def __init__(
        self,
        model: Model,
        text: Data,
        total_steps: int = 2000,
        warmup_steps: int | None = None,
        batch: int = 64,
        context: int = 256,
        lr: float = 1e-3,
        dropout: float = 0.0,
        validation: float | Data = 0.1,
        seed: int = 0,
        *,
        final_lr: float | None = None,
        weight_decay: float = 0.1,
        betas: tuple[float, float] = (0.9, 0.99),
        clip: float | None = 1.0,
        accumulate: int = 1,
    ) -> None:
        if not isinstance(model, Model):
            raise TypeError(f"model must be an lm.Model, got {type(model).__name__}")
        is_share = validation is None or isinstance(validation, numbers.Number)
        settings = Settings(
            total_steps=total_steps,
            warmup_steps=default_warmup_steps(total_steps) if warmup_steps is None else warmup_steps,
            batch=batch,
            context=context,
            lr=lr,
            dropout=dropout,
            validation=validation if is_share else 0.0,
            seed=seed,
            final_lr=real("lr", lr, 0) / 10 if final_lr is None else final_lr,
            weight_decay=weight_decay,
            betas=betas,
            clip=clip,
            accumulate=accumulate,
        )
        require_positions(model.config, "context", settings.context)
        require_room_to_train(model.config, model.dtype, model.device, settings)
        corpus = as_corpus("text", text, model.tokenizer, model.config)
        self._start(model, settings, corpus, corpus.digest(), None if is_share else validation)

    def _start(self, model: Model, settings: Settings, corpus: Corpus, digest: str, validation: Data | None) -> None:
        self.model, self._settings, self._data_digest = model, settings, digest
        self._divergence: str | None = None
        self._lock = threading.RLock()  # steps, validation and saving share their arrays
        self._training, self._held_out = corpus.split(settings.validation, settings.context)
        if validation is not None:
            self._held_out = as_corpus("validation", validation, model.tokenizer, model.config)
        self._stepper = Stepper(model._transformer, settings, self._training)
        model._writers += 1

    def __getstate__(self) -> None:
        """A copy's recorded step would go on training the original."""
        raise TypeError("a Trainer cannot be copied or pickled; use trainer.save and Trainer.resume")

    def __repr__(self) -> str:
        return f"<Trainer at step {self.step:,} of {self._settings.total_steps:,}, on {self.model.device}>"

    @property
    def step(self) -> int:
        """How many steps have been taken."""
        return self._stepper.done

    @property
    def settings(self) -> dict[str, Any]:
        """A copy of the arguments from `total_steps` on, by name. `validation` is 0 if separate data was given."""
        return dataclasses.asdict(self._settings)

    def run(self, steps: int | None = None) -> "pd.DataFrame":
        """Train for some steps. Ctrl-C stops between two of them.

        Args:
            steps: How many to take; by default, those left until `total_steps`.

        Returns:
            A row for each step: its `step`, `loss`, `lr` and `gradient_norm` before clipping.

        Raises:
            FloatingPointError: A loss or gradient was not finite. The weights are those from before that step.
        """
        with self._lock:
            return self._run(steps)

    def _run(self, steps: int | None) -> "pd.DataFrame":
        first = self.step + 1
        last = self._settings.total_steps if steps is None else self.step + integer("steps", steps, 0)
        self._refuse_if_diverged("this run cannot go on")
        self._sync_master()
        outcomes: list[Outcome] = []
        while self.step < last:
            outcomes += self._stepper.advance(last - self.step)
            loss, norm = outcomes[-1]
            if not math.isfinite(loss + norm):
                self._divergence = f"at step {self.step + 1} the loss is {loss:g} and its gradient's norm is {norm:g}"
                self._refuse_if_diverged("training has stopped")
        import pandas as pd

        taken = np.arange(first, self.step + 1)
        rates = np.array([self._settings.learning_rate(each) for each in taken.tolist()])
        loss_column, norm_column = np.reshape(outcomes, (-1, 2)).T
        return pd.DataFrame({"step": taken, "loss": loss_column, "lr": rates, "gradient_norm": norm_column})

    def evaluate(self, batches: int | None = None) -> float:
        """The mean loss on the validation data, in nats per token and without dropout.

        Args:
            batches: Use at most this many batches, spread evenly over the data; by default, all of it.
        """
        most = None if batches is None else integer("batches", batches, 1)
        if self._held_out is None:
            raise ValueError("no text is held out: give validation= to the Trainer, or to Trainer.resume")
        chosen = batches_of(self._held_out, self._settings.batch, self._settings.context, most)
        with self._lock:
            return losses.mean_loss(self.model._transformer, self._stepper.state.logits, chosen)

    def save(self, folder: PathLike) -> None:
        """Write a checkpoint for `Trainer.resume`, which is also a model for `lm.load` and transformers.

        Args:
            folder: Where to write. However the save ends, an earlier checkpoint there is replaced whole or not at all.
        """
        with self._lock:
            self._save(folder)

    def _save(self, folder: PathLike) -> None:
        if not self._divergence and self._stepper.state.has_diverged():
            self._divergence = f"at or shortly before step {self.step} the loss or its gradient was not finite"
        self._refuse_if_diverged("nothing was saved")
        self._sync_master()
        model = self.model
        parts = {name: model._on_host(getattr(self._stepper.state, name)) for name in trainer_file.PARTS}
        with np.errstate(over="ignore"):
            rounded = Weights(model.config, parts["master"].flat.astype(model.dtype, copy=False))
        if not np.isfinite(rounded.flat).all():
            self._divergence = f"after step {self.step} some weights are infinite or NaN"
            self._refuse_if_diverged("nothing was saved")
        description = model._description()
        record = trainer_file.Record(
            step=self.step,
            settings=self._settings,
            text_sha256=self._data_digest,
            model=checkpoint.to_json(description, model.dtype),
            tokenizer=checkpoint.tokenizer_files(description),
            generation=description.generation,
        )
        with checkpoint.writing(folder) as scratch:
            checkpoint.write(scratch, description, rounded)
            trainer_file.write(scratch, record, parts)

    @classmethod
    def resume(
        cls,
        folder: PathLike,
        text: Data,
        device: DeviceLike = "auto",
        *,
        activation: Activation | None = None,
        validation: Data | None = None,
        total_steps: int | None = None,
        lr: float | None = None,
        strict: bool = True,
    ) -> "Trainer":
        """Go on from a checkpoint. On the same device, the losses are those of an unbroken run.

        Args:
            folder: What `save` wrote.
            text: The same data as before. A checkpoint holds only its hash.
            device: "auto", "cpu", "cuda" or "cuda:N".
            activation: The model's own activation, if it has one. A checkpoint holds no code.
            validation: Separate data for `evaluate`, which a checkpoint does not hold either.
            total_steps: A new length for the schedule. The rate becomes what that schedule has at this step.
            lr: A new highest rate. The final rate changes in proportion.
            strict: False accepts another `activation`, and a checkpoint that was saved with an edited architecture.
        """
        with _files.reading(checkpoint.as_folder(folder)) as found:
            if not (path := found / trainer_file.NAME).is_file():
                raise FileNotFoundError(
                    f"{folder} holds no {path.name}; Trainer.save writes one, and Model.save does not"
                )
            with tensor_files.opened(path) as file:
                record = trainer_file.read_record(file)
                saved = checkpoint.from_json(record.model, record.tokenizer, record.generation, path)
                settings, config = _rescheduled(record, total_steps, lr), saved.config
                activation = _activation.checked(activation)
                dtype, target = placement(config, record.model.get("torch_dtype", ""), device)
                if flag("strict", strict):
                    checkpoint.require_same_code(found, saved, activation, target)
                require_room_to_train(config, dtype, target, settings, flat_size(config) * dtype.itemsize)
                corpus = resumed_corpus("text", text, saved.tokenizer, config, record.text_sha256)
                if corpus is None:
                    raise ValueError(
                        f"text is not the text on which {folder} was trained. To train that model on another, "
                        "give lm.load(folder) to a new Trainer"
                    )
                master = trainer_file.read_part(file, "master", config)
                model = Model._from_saved(saved, Weights(config, master.astype(dtype)), target, activation)
                trainer = cls.__new__(cls)
                trainer._start(model, settings, corpus, record.text_sha256, _separate(validation, settings))
                state = trainer._stepper.state
                memory.copy_into(state.master, master)
                memory.copy_into(state.m, trainer_file.read_part(file, "m", config))
                memory.copy_into(state.v, trainer_file.read_part(file, "v", config))
        trainer._stepper.done = record.step
        return trainer

    def _sync_master(self) -> None:
        if self.model._writers > 1:
            self._stepper.state.sync_master()

    def _refuse_if_diverged(self, consequence: str) -> None:
        if self._divergence:
            remedy = "a lower lr or a dtype with more range" if self.model.dtype == np.float16 else "a lower lr"
            raise FloatingPointError(
                f"the loss is no longer finite, so {consequence}: {self._divergence}. "
                f"Saved checkpoints are as they were; try {remedy}"
            )


def _rescheduled(record: trainer_file.Record, total_steps: int | None, lr: float | None) -> Settings:
    settings = record.settings
    if total_steps is not None and total_steps != settings.total_steps:
        settings = dataclasses.replace(settings, total_steps=total_steps)
        if total_steps < record.step:
            raise ValueError(f"total_steps is {total_steps:,}, but the run has already taken {record.step:,} steps")
        if settings.warmup_steps > total_steps:
            settings = dataclasses.replace(settings, warmup_steps=default_warmup_steps(total_steps))
    if lr is not None and real("lr", lr, 0) != settings.lr:
        final_lr = settings.final_lr * lr / settings.lr if settings.lr else lr / 10
        settings = dataclasses.replace(settings, lr=lr, final_lr=final_lr)
    return settings


def _separate(validation: Data | None, settings: Settings) -> Data | None:
    """Another share would move the end of the training data, and so every window that is drawn."""
    if not isinstance(validation, numbers.Number):
        return validation
    if validation != settings.validation:
        raise ValueError(f"validation must stay {settings.validation} when a run is resumed, or be separate data")
    return None
