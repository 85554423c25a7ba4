import pytest

from tests.lm.reference import TEXT
from workbench import lab, lm
from workbench.experiments import train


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


def test_one_step_on_the_default_text(tmp_path):
    run = lab.run(train, {"steps": 1, "prompt": "", "device": "cpu"}, directory=tmp_path)
    assert list(run.metrics["step"]) == [1] and (run.path / "figure.png").is_file()


@pytest.mark.parametrize("params", [{"steps": 0}, {"size": "huge"}, {"lr": -1.0}, {"dropout": 1.0}])
def test_wrong_parameters_are_refused_by_name(params):
    with pytest.raises(ValueError, match=next(iter(params))):
        next(train(**params, device="cpu"))
