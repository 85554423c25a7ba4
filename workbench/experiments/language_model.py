"""A Llama-style model learns to predict the next byte of a text, and writes samples as it goes."""

import math
import textwrap
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, NamedTuple

from workbench import _files, lab
from workbench.device import resolve
from workbench.lab import wording

if TYPE_CHECKING:
    from workbench import lm


class Size(NamedTuple):
    layers: int
    width: int
    mlp_width: int
    heads: int
    batch: int
    context: int
    steps: int
    lr: float
    dropout: float
    cpu_steps_a_row: int  # a few tenths of a second on two cores


SIZES = {
    "tiny": Size(2, 64, 192, 2, batch=8, context=64, steps=1200, lr=5e-3, dropout=0.0, cpu_steps_a_row=20),
    "mini": Size(3, 128, 352, 2, batch=8, context=128, steps=2000, lr=3e-3, dropout=0.0, cpu_steps_a_row=4),
    "small": Size(6, 384, 1024, 6, batch=64, context=256, steps=1000, lr=1e-3, dropout=0.2, cpu_steps_a_row=1),
}
_GPU_STEPS_A_ROW = 16
# After about this many passes over a text, the small model only memorises it.
_MOST_PASSES, _LEAST_STEPS = 24, 100
_VALIDATIONS, _VALIDATION_BATCHES, _SAMPLES = 20, 8, 6
_SAMPLE_BYTES, _SAMPLE_TEMPERATURE = 320, 0.7
_SAMPLE_COLUMNS, _SAMPLE_LINES = 52, 9


def draw(figure: Any, metrics: Any, latest_row: dict[str, Any]) -> None:
    axes = figure.subplot_mosaic([["loss", "sample"], ["loss", "rate"]], height_ratios=[2.2, 1])
    lab.plots.loss_curve(metrics, axes["loss"], unit="nats a byte")

    rate = lab.plots.label(lab.plots.styled(axes["rate"]), "step", "tokens/s")
    if "tokens_per_s" in metrics:
        lab.plots.curve(rate, metrics["step"], metrics["tokens_per_s"], color="C2")
        rate.set_ylim(0, 1.3 * metrics["tokens_per_s"].max())
    rate.yaxis.set_major_formatter(lambda value, _: "{:.3g} {}".format(*wording.with_prefix(value)).strip())

    page = axes["sample"]
    page.set_axis_off()
    if "sample" in metrics:
        step, sample = metrics.loc[metrics["sample"].last_valid_index(), ["step", "sample"]]
        page.set_title(f"What it writes after step {step:,.0f}", loc="left", fontsize=10)
        page.text(0, 1, _as_page(sample), va="top", family="monospace", fontsize=8.5, parse_math=False, in_layout=False)


def _as_page(sample: str) -> str:
    from matplotlib import font_manager

    # Matplotlib warns of each letter that its font lacks.
    font = font_manager.findfont(font_manager.FontProperties(family="monospace"))
    letters = font_manager.get_font(font).get_charmap()
    known = "".join(each if ord(each) in letters or each in "\n\t" else "\ufffd" for each in wording.printable(sample))
    lines = [line for paragraph in known.split("\n") for line in textwrap.wrap(paragraph, _SAMPLE_COLUMNS)]
    return "\n".join(lines[:_SAMPLE_LINES])


@lab.experiment(figure=draw)
def train(
    text: Annotated[Path | None, "a text file; auto is Python's language reference"] = None,
    size: Annotated[
        Literal["auto", "tiny", "mini", "small"], "0.1, 0.6 or 10 million weights; auto is small on a GPU, else tiny"
    ] = "auto",
    steps: Annotated[int | None, "optimiser steps; auto suits the size and the text"] = None,
    lr: Annotated[float | None, "the highest learning rate; auto suits the size"] = None,
    dropout: Annotated[float | None, "from 0 to under 1; auto suits the size"] = None,
    prompt: Annotated[str, "how each sample begins"] = "The ",
    seed: int = 0,
    device: str = "auto",
) -> Iterator[dict[str, Any]]:
    """Train a language model on the bytes of a text, and read what it writes as it learns.

    The last tenth of the text is held out for the validation loss. The stored run's `checkpoint` folder opens with
    `lm.load` or `lm.Trainer.resume`.
    """
    if size not in ("auto", *SIZES):
        raise ValueError(f"size must be auto or one of {', '.join(SIZES)}, got {size!r}")
    if steps is not None and steps < 1:
        raise ValueError(f"steps must be at least 1, got {steps}")
    lab.status("building the model")
    target = resolve(device)
    chosen = SIZES[("small" if target.is_gpu else "tiny") if size == "auto" else size]
    content = read_text(text)
    if steps is None:
        steps = min(chosen.steps, max(_LEAST_STEPS, _MOST_PASSES * len(content) // (chosen.batch * chosen.context)))
    lr, dropout = chosen.lr if lr is None else lr, chosen.dropout if dropout is None else dropout
    chosen = chosen._replace(steps=steps, lr=lr, dropout=dropout)
    trainer = _make_trainer(chosen, content, seed, target)
    validation_period = min(math.ceil(steps / _VALIDATIONS), 250)
    sample_period = min(max(math.ceil(steps / _SAMPLES), _LEAST_STEPS), 500)
    steps_a_row = _GPU_STEPS_A_ROW if target.is_gpu else chosen.cpu_steps_a_row

    # The first step compiles or loads the kernels, so it gives no rate.
    row = {"step": 1, "loss": trainer.run(1)["loss"].item()}
    row |= {"checkpoint": lab.Artifact("checkpoint", trainer.save, at_end=True)}
    previous = -1
    while True:
        is_last = trainer.step == steps
        if is_last or trainer.step // validation_period > previous // validation_period:
            row["validation_loss"] = trainer.evaluate(_VALIDATION_BATCHES)
        if is_last or trainer.step // sample_period > previous // sample_period:
            row["sample"] = _sample(trainer.model, prompt, chosen.context, seed)
        yield row | {"progress": trainer.step / steps}
        if is_last:
            return
        previous, started = trainer.step, time.perf_counter()
        losses = trainer.run(min(steps_a_row - previous % steps_a_row, steps - previous))["loss"]
        tokens_per_s = len(losses) * chosen.batch * chosen.context / (time.perf_counter() - started)
        row = {"step": trainer.step, "loss": losses.mean(), "tokens_per_s": tokens_per_s}


def read_text(path: Path | str | None) -> str:
    """A file's text or, for None, the English of Python's `help()`."""
    from pydoc_data.topics import topics

    if path is not None:
        return _files.read_text(path, 1 << 30)
    # The topics overlap, and a repeated paragraph would leak into the validation text.
    paragraphs = dict.fromkeys(" ".join(each.split()) for topic in topics.values() for each in topic.split("\n\n"))
    # Headings, tables, grammar and code seldom end as a sentence does.
    return "\n".join(each for each in paragraphs if each.endswith((".", ":")) and not each.startswith(">>>"))


def _make_trainer(size: Size, text: str, seed: int, device: Any) -> "lm.Trainer":
    from workbench import lm

    config = lm.Config(
        num_hidden_layers=size.layers,
        hidden_size=size.width,
        intermediate_size=size.mlp_width,
        num_attention_heads=size.heads,
        tie_word_embeddings=True,
    )
    model = lm.Model(config, "bfloat16" if device.is_gpu else "float32", device, seed)
    warmup_steps = min(100, math.ceil(size.steps / 10))
    return lm.Trainer(model, text, size.steps, warmup_steps, size.batch, size.context, size.lr, size.dropout, seed=seed)


def _sample(model: "lm.Model", prompt: str, context: int, seed: int) -> str:
    """A model rambles past the context that it was trained on, so it goes on from its last half context."""
    ids = model.tokenizer.encode(prompt or "\n").tolist()
    wanted, half = len(ids) + _SAMPLE_BYTES, context // 2
    while len(ids) < wanted:
        count, fresh_seed = min(half, wanted - len(ids)), (seed + len(ids)) % 2**64
        ids += model.generate(ids[-half:], count, _SAMPLE_TEMPERATURE, seed=fresh_seed)
    return model.tokenizer.decode(ids)
