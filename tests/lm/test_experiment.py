import signal

import pandas as pd
import pytest
from matplotlib.figure import Figure

from tests.lm.reference import TEXT, chat, chat_model, json_lines
from workbench import lab, lm
from workbench.experiments import train
from workbench.experiments.language_model import draw, read_text
from workbench.lab import _fonts


@pytest.mark.filterwarnings("error:Glyph")
def test_a_run_learns_samples_and_keeps_its_checkpoint(device, tmp_path):
    path = tmp_path / "sums.txt"
    path.write_text(TEXT, "utf-16")
    params = {"text": path, "size": "tiny", "steps": 25, "prompt": "$\\frac{ 漢", "device": device}
    run = lab.run(train, params, directory=tmp_path / "runs")
    first, last = run.metrics.iloc[0], run.metrics.iloc[-1]
    assert (run.status, last.step) == ("finished", 25)
    assert last.validation_loss < first.validation_loss / 2 and last.tokens_per_s > 0
    assert last["sample"].startswith("$\\frac{ 漢") and "1" in last["sample"]
    assert (run.path / "figure.png").is_file()
    assert lm.Trainer.resume(run.path / "checkpoint", path, device).evaluate() == last.validation_loss


@pytest.mark.parametrize(("family", "first_line"), [("Some Sans", "漢" * 24), (None, "[U+6F22]" * 4)])
def test_a_sample_in_chinese_fits_its_page_with_or_without_a_font(monkeypatch, family, first_line):
    monkeypatch.setattr(_fonts, "_family_with", lambda letter: family)
    row, figure = {"step": 1, "loss": 5.0, "sample": "漢" * 100}, Figure()
    draw(figure, pd.DataFrame([row]), row)
    [page] = [text.get_text() for ax in figure.axes for text in ax.texts]
    assert page.split("\n")[:4] == [first_line] * 4


@pytest.mark.parametrize(("steps", "shown"), [(10, [*range(1, 11)]), (30, [1, *range(3, 31, 3)])])
def test_a_short_run_has_enough_rows_for_a_curve(device, steps, shown):
    assert [row["step"] for row in train(size="tiny", steps=steps, device=device)] == shown


def test_one_step_on_the_default_text(tmp_path):
    run = lab.run(train, {"steps": 1, "prompt": "", "device": "cpu"}, directory=tmp_path)
    assert list(run.metrics["step"]) == [1] and (run.path / "figure.png").is_file()


def run_quietly(params, tmp_path, **options):
    return lab.run(train, params, directory=tmp_path / "runs", progress=False, figures=False, **options)


def test_a_run_that_ctrl_c_stopped_continues_as_if_unbroken(tmp_path, monkeypatch):
    params, real_run = {"steps": 50, "batch": 2, "context": 16, "device": "cpu"}, lm.Trainer.run

    def press_ctrl_c(trainer, steps):
        if trainer.step == 1:
            signal.raise_signal(signal.SIGINT)
        return real_run(trainer, steps)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(lm.Trainer, "run", press_ctrl_c)
        run_quietly(params, tmp_path)
    continued, unbroken = run_quietly({}, tmp_path, resume=True), run_quietly(params, tmp_path)
    assert continued.metrics["step"].is_unique and continued.metrics["step"].iloc[-1] == 50
    results = ["validation_loss", "sample"]
    assert list(continued.metrics.iloc[-1][results]) == list(unbroken.metrics.iloc[-1][results])

    assert run_quietly({"steps": 52, "lr": 1e-4}, tmp_path, resume=continued).metrics["step"].iloc[-1] == 52
    for change in ({"size": "mini"}, {"dropout": 0.5}, {"seed": 1}, {"model": "someone/model"}):
        with pytest.raises(ValueError, match=f"{next(iter(change))} cannot change"):
            run_quietly(change, tmp_path, resume=continued)


def test_no_row_of_a_continued_run_is_the_loss_of_a_few_batches(tmp_path):
    run_quietly({"steps": 41, "batch": 2, "context": 16, "device": "cpu"}, tmp_path)
    steps = run_quietly({"steps": 61}, tmp_path, resume=True).metrics["step"]
    assert steps.tolist() == [1, *range(4, 37, 4), 41, 48, 54, 61]
    with pytest.raises(ValueError, match=r"^steps is 5, but"):
        run_quietly({"steps": 5}, tmp_path, resume=True)


def test_a_run_that_diverges_keeps_a_checkpoint_from_before(tmp_path):
    with pytest.raises(FloatingPointError):
        run_quietly({"lr": 3e4, "batch": 2, "context": 16, "device": "cpu"}, tmp_path)
    [checkpoint] = tmp_path.glob("runs/*/checkpoint")
    assert lm.Trainer.resume(checkpoint, read_text(None), "cpu").step >= 1


def test_fine_tuning_a_chat_model_on_conversations(device, tmp_path):
    chat_model("cpu").save(tmp_path / "base")
    (tmp_path / "chats.jsonl").write_text(json_lines({"messages": chat(f"{n}?", "Yes.")} for n in range(40)))
    params = {"model": str(tmp_path / "base"), "text": tmp_path / "chats.jsonl", "question": "7?", "lr": 1e-2}
    run = run_quietly(params | {"batch": 2, "context": 40, "device": device}, tmp_path)
    assert run.metrics["sample"].iloc[-1].startswith("7?\nYes.<end>")


@pytest.mark.parametrize(
    "params",
    [{"steps": 0}, {"size": "huge"}, {"lr": -1.0}, {"dropout": 1.0}, {"batch": 0}, {"question": "Why?"}],
)
def test_wrong_parameters_are_refused_by_name(params):
    with pytest.raises(ValueError, match=next(iter(params))):
        next(train(**params, device="cpu"))
