"""A language model learns to predict the next token of a text, and writes samples as it goes."""

import math
import re
import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, NamedTuple

from workbench import _files, lab
from workbench._checks import integer
from workbench.device import Device, resolve
from workbench_kernels.arithmetic import ceil_div

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from pandas import DataFrame

    from workbench import lm


class Size(NamedTuple):
    layers: int
    width: int
    mlp_width: int
    heads: int
    batch: int
    context: int
    steps: int  # at most, unless the user asks for more
    lr: float
    dropout: float


SIZES = {
    "tiny": Size(2, 64, 192, 2, batch=8, context=64, steps=1200, lr=5e-3, dropout=0.0),
    "mini": Size(3, 128, 352, 2, batch=8, context=128, steps=2000, lr=3e-3, dropout=0.0),
    "small": Size(6, 384, 1024, 6, batch=64, context=256, steps=1000, lr=1e-3, dropout=0.2),
}
_FINE_TUNING_ON_GPU: dict[str, Any] = {"batch": 8, "context": 256, "lr": 1e-4, "dropout": 0.0}
_FINE_TUNING_ON_CPU: dict[str, Any] = {"batch": 2, "context": 96, "lr": 1e-4, "dropout": 0.0}
# After about this many passes over a text, a model only memorises it.
_MOST_PASSES, _LEAST_STEPS = 24, 100
_MOST_FINE_TUNING_PASSES, _LEAST_FINE_TUNING_STEPS, _MOST_FINE_TUNING_STEPS = 3, 30, 1000
_BYTES_PER_TOKEN = 4  # for a pretrained tokenizer, roughly
_MAX_TEXT_BYTES = 1 << 30

# A row should take a few tenths of a second, and a step costs about its tokens times the model's parameters.
_CPU_WORK_PER_ROW, _MOST_CPU_STEPS_PER_ROW = 2.6e9, 20
_GPU_WORK_PER_ROW, _MOST_GPU_STEPS_PER_ROW = 1e13, 16
_LEAST_ROWS = 10  # so that a short run draws a curve, however fast its device is
# This keeps saving to a few hundredths of the time: every second for a tiny model, every two minutes for 135M.
_PARAMETERS_PER_CHECKPOINT_SECOND = 1e6
_VALIDATIONS, _LEAST_VALIDATION_PERIOD, _VALIDATION_BATCHES, _SAMPLES = 20, 5, 8, 6
_SAMPLE_BYTES, _SAMPLE_TOKENS, _SAMPLE_TEMPERATURE = 320, 48, 0.7
_SAMPLE_COLUMNS, _SAMPLE_LINES = 48, 9
_BASE_MODEL_FILE = "base_model.txt"
_FIRST_BFLOAT16_CAPABILITY = 80
_LABELS = {
    "loss": "training loss (nats per token)",
    "validation_loss": "validation loss (nats per token)",
    "tokens_per_s": "tokens per second",
}


def draw(figure: "Figure", metrics: "DataFrame", latest_row: dict[str, Any]) -> None:
    from matplotlib.ticker import EngFormatter

    axes = figure.subplot_mosaic([["loss", "sample"], ["loss", "rate"]], height_ratios=[2.2, 1])
    lab.plots.loss_curve(metrics, axes["loss"], unit="nats per token")

    rate = lab.plots.label(lab.plots.styled(axes["rate"]), "step", "tokens/s")
    if "tokens_per_s" in metrics:
        lab.plots.curve(rate, metrics["step"], metrics["tokens_per_s"], color="C2")
        rate.set_ylim(0, 1.3 * metrics["tokens_per_s"].max())
    rate.yaxis.set_major_formatter(EngFormatter())

    page = axes["sample"]
    page.set_axis_off()
    if "sample" in metrics:
        step, sample = metrics.loc[metrics["sample"].last_valid_index(), ["step", "sample"]]
        page.set_title(f"What it writes after step {step:,.0f}", loc="left", fontsize=10)
        lines = lab.plots.wrapped(sample, _SAMPLE_COLUMNS, _SAMPLE_LINES)
        page.text(0, 1, lines, va="top", family="monospace", fontsize=8.5, parse_math=False, in_layout=False)


@lab.experiment(figure=draw, labels=_LABELS)
def train(
    text: Annotated[Path | None, "a text or JSON Lines file, or a folder; auto is Python's language reference"] = None,
    size: Annotated[
        Literal["auto", "tiny", "mini", "small"], "0.1, 0.6 or 10 million weights; auto is small on a GPU, else tiny"
    ] = "auto",
    steps: Annotated[int | None, "optimiser steps; auto suits the size and the text"] = None,
    lr: Annotated[float | None, "the highest learning rate; auto suits the size"] = None,
    dropout: Annotated[float | None, "from 0 to under 1; auto suits the size"] = None,
    prompt: Annotated[str, "how each sample begins; empty starts a new line"] = "",
    seed: int = 0,
    device: str = "auto",
    model: Annotated[str, "a folder or Hugging Face name to fine-tune, in place of a new model"] = "",
    question: Annotated[str, "for a chat model: samples answer this, in place of continuing the prompt"] = "",
    batch: Annotated[int | None, "windows in a step; auto suits the size"] = None,
    context: Annotated[int | None, "tokens in a window; auto suits the size"] = None,
) -> Iterator[dict[str, Any]]:
    """Train a new language model on the bytes of a text, or fine-tune a pretrained one, and read what it writes.

    The last tenth of the text is held out for the validation loss. The run keeps a `checkpoint` folder up to date,
    which `lm.load` opens, and from which the run continues after it was stopped or killed.
    """
    if size not in ("auto", *SIZES):
        raise ValueError(f"size must be auto or one of {', '.join(SIZES)}, got {size!r}")
    if model and size != "auto":
        raise ValueError(f"size is for a new model, so leave it at auto to fine-tune {model}")
    if question and not model:
        raise ValueError("question needs a chat model as model; a new model only continues prompt")
    if steps is not None:
        integer("steps", steps, 1)
    chosen = {"total_steps": steps, "lr": lr, "dropout": dropout, "batch": batch, "context": context, "seed": seed}
    given = {name: value for name, value in chosen.items() if value is not None}
    data, target = read_text(None) if text is None else _files.as_path(text, "text"), resolve(device)
    if saved := lab.last_checkpoint():
        lab.status("loading the checkpoint")
        trainer = _resumed_trainer(saved, data, target, size, model, given)
    else:
        lab.status(f"loading {model}" if model else "building the model")
        trainer = _new_trainer(data, target, size, model, given)

    def save(folder: Path) -> None:
        trainer.save(folder)
        if model:
            (folder / _BASE_MODEL_FILE).write_text(model, encoding="utf-8")

    def sample() -> str:
        if question:
            return _reply(trainer.model, question)
        return _sample(trainer.model, prompt, trainer.settings["context"], seed)

    lab.status("taking the first step; a first run also compiles the kernels")
    trainer.model.compile_ahead(temperature=0 if question else _SAMPLE_TEMPERATURE)
    parameters = trainer.model.num_parameters()
    every_s = max(1.0, parameters / _PARAMETERS_PER_CHECKPOINT_SECOND)
    checkpoint = {"checkpoint": lab.Checkpoint("checkpoint", save, every_s=every_s)}
    for row in _rows(trainer, parameters, sample):
        yield row | checkpoint
        checkpoint = {}


def _rows(trainer: "lm.Trainer", parameters: int, sample: Callable[[], str]) -> Iterator[dict[str, Any]]:
    settings, first = trainer.settings, trainer.step
    steps, tokens = settings["total_steps"], settings["batch"] * settings["context"]
    work, most = _CPU_WORK_PER_ROW, _MOST_CPU_STEPS_PER_ROW
    if trainer.model.device.is_gpu:
        work, most = _GPU_WORK_PER_ROW, _MOST_GPU_STEPS_PER_ROW
    steps_per_row = max(1, min(most, int(work / (tokens * parameters)), steps // _LEAST_ROWS))
    validation_period = min(max(math.ceil(steps / _VALIDATIONS), _LEAST_VALIDATION_PERIOD), 250)
    sample_period = min(max(math.ceil(steps / _SAMPLES), _LEAST_STEPS), 500)
    has_sampled = False
    while (before := trainer.step) < steps:
        # The first step compiles or loads the kernels, so it is not timed. In a new run it has a row to itself.
        losses = trainer.run(1)["loss"].tolist() if before == first else []
        count, started = _end_of_row(before, steps_per_row, steps) - trainer.step, time.perf_counter()
        losses += trainer.run(count)["loss"].tolist() if count else []
        row = {"step": trainer.step, "loss": statistics.fmean(losses), "progress": trainer.step / steps}
        if count:
            row["tokens_per_s"] = count * tokens / (time.perf_counter() - started)
        is_last = trainer.step == steps
        if is_last or not before or trainer.step // validation_period > before // validation_period:
            row["validation_loss"] = trainer.evaluate(_VALIDATION_BATCHES)
        # Generating has kernels of its own to compile, which the first row does not wait for.
        is_due = not has_sampled or trainer.step // sample_period > before // sample_period
        if is_last or (is_due and before != first):
            row["sample"], has_sampled = sample(), True
        yield row


def _end_of_row(done: int, steps_per_row: int, steps: int) -> int:
    """After the first, no row is shorter than half of the usual: the mean of a few batches would draw a false jump."""
    if not done:
        return 1
    least = ceil_div(steps_per_row, 2)
    end = ceil_div(done + least, steps_per_row) * steps_per_row
    return steps if end + least > steps else end


def read_text(path: Path | str | None) -> str:
    """A file's text or, for None, the English of Python's `help()`."""
    from pydoc_data.topics import topics

    if path is not None:
        return _files.read_text(path, _MAX_TEXT_BYTES)
    # The topics overlap, and a repeated paragraph would leak into the validation text.
    paragraphs = dict.fromkeys(" ".join(each.split()) for topic in topics.values() for each in topic.split("\n\n"))
    # Headings, tables, grammar and code seldom end as a sentence does.
    return "\n".join(each for each in paragraphs if each.endswith((".", ":")) and not each.startswith(">>>"))


def _size_in_bytes(data: str | Path) -> int:
    if isinstance(data, str):
        return len(data)
    return sum(each.stat().st_size for each in (data.rglob("*") if data.is_dir() else [data]) if each.is_file())


def _config(size: Size) -> "lm.Config":
    from workbench import lm

    return lm.Config(
        num_hidden_layers=size.layers,
        hidden_size=size.width,
        intermediate_size=size.mlp_width,
        num_attention_heads=size.heads,
        tie_word_embeddings=True,
    )


def _dtype(device: Device) -> str:
    """float16, which older cards have, could overflow in a model that was made in bfloat16."""
    return "bfloat16" if device.capability >= _FIRST_BFLOAT16_CAPABILITY else "float32"


def _new_trainer(data: str | Path, device: Device, size: str, base: str, given: dict[str, Any]) -> "lm.Trainer":
    from workbench import lm

    if base:
        model = lm.load(base, _dtype(device), device)
        settings = (_FINE_TUNING_ON_GPU if device.is_gpu else _FINE_TUNING_ON_CPU) | given
        tokens = _MOST_FINE_TUNING_PASSES * _size_in_bytes(data) // _BYTES_PER_TOKEN
        least, most = _LEAST_FINE_TUNING_STEPS, _MOST_FINE_TUNING_STEPS
    else:
        chosen = SIZES[("small" if device.is_gpu else "tiny") if size == "auto" else size]
        model = lm.Model(_config(chosen), _dtype(device), device, given["seed"])
        settings = {name: getattr(chosen, name) for name in ("batch", "context", "lr", "dropout")} | given
        tokens, least, most = _MOST_PASSES * _size_in_bytes(data), _LEAST_STEPS, chosen.steps
    tokens_per_step = integer("batch", settings["batch"], 1) * integer("context", settings["context"], 1)
    settings.setdefault("total_steps", min(most, max(least, tokens // tokens_per_step)))
    return lm.Trainer(model, data, **settings)


def _resumed_trainer(
    saved: Path, data: str | Path, device: Device, size: str, base: str, given: dict[str, Any]
) -> "lm.Trainer":
    from workbench import lm

    try:
        trainer = lm.Trainer.resume(saved, data, device, total_steps=given.get("total_steps"), lr=given.get("lr"))
    except ValueError as error:  # the trainer's total_steps is this experiment's steps
        raise ValueError(re.sub(r"^total_steps\b", "steps", str(error))) from None
    changed = [name for name, value in given.items() if value != trainer.settings[name]]
    if size != "auto" and _config(SIZES[size]) != trainer.model.config:
        changed.append("size")
    named = saved / _BASE_MODEL_FILE
    if base != (named.read_text(encoding="utf-8") if named.is_file() else ""):
        changed.append("model")
    if changed:
        raise ValueError(f"{' and '.join(changed)} cannot change when a run continues; steps, lr and device can")
    return trainer


def _sample(model: "lm.Model", prompt: str, context: int, seed: int) -> str:
    """A model rambles past the context that it was trained on, so it goes on from its last half context."""
    ids = model.tokenizer.encode(prompt or "\n").tolist()
    wanted = len(ids) + (_SAMPLE_BYTES if model.config.vocab_size == 256 else _SAMPLE_TOKENS)
    half = max(1, context // 2)
    while len(ids) < wanted:
        count, fresh_seed = min(half, wanted - len(ids)), (seed + len(ids)) % 2**64
        ids += model.generate(ids[-half:], count, _SAMPLE_TEMPERATURE, seed=fresh_seed, stop_at_eos=False)
    text = model.tokenizer.decode(ids)
    return text if prompt else text.removeprefix("\n")


def _reply(model: "lm.Model", question: str) -> str:
    return f"{question}\n{model.generate([{'role': 'user', 'content': question}], _SAMPLE_TOKENS)}"
