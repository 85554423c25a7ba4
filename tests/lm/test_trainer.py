import copy
import dataclasses
import math
import pickle
import signal
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from tests.lm.reference import TEXT, TINY, error, exact_loss, exact_weights, host, make_model
from workbench import lm, tensor
from workbench.device import simulator_problem
from workbench.lm._storage import tensor_files
from workbench.lm._training import step
from workbench_kernels.tensor import adamw

SAMPLES = Path(__file__).parent / "samples"
SETTINGS = {"total_steps": 20, "warmup_steps": 2, "batch": 3, "context": 21, "lr": 3e-3}


def make_trainer(device, dtype="float32", text=TEXT, **changes):
    return lm.Trainer(make_model(device, dtype=dtype), text, **SETTINGS | changes)


def assert_same_weights(model, other):
    for ours, theirs in zip(model.weights().values(), other.weights().values(), strict=True):
        np.testing.assert_array_equal(host(ours), host(theirs))


@pytest.mark.parametrize("dropout", [0, 0.25])
def test_steps_match_pytorch(device, dropout):
    torch = pytest.importorskip("torch")
    trainer = make_trainer(device, dropout=dropout, clip=0.5)
    weights = exact_weights(trainer.model)
    groups = [
        {"params": [each for each in weights.values() if each.ndim == rank], "weight_decay": decay}
        for rank, decay in ((1, 0), (2, 0.1))
    ]
    optimiser = torch.optim.AdamW(groups, betas=(0.9, 0.99))
    for row in trainer.run(5).itertuples():

        def drop(site, x, counter=row.step):
            ones, seed = np.ones(x.shape, np.float32), trainer._stepper.state._dropout.seeds[site]
            return x * torch.tensor(tensor.dropout(ones, dropout, seed, counter))

        ids, targets = trainer._training.draw(0, row.step, 3, 21)
        loss = exact_loss(trainer.model.config, weights, ids, targets, drop=drop)
        optimiser.zero_grad()
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(weights.values(), 0.5)
        for group in optimiser.param_groups:
            group["lr"] = row.lr
        optimiser.step()
        assert (row.loss, row.gradient_norm) == pytest.approx((loss.item(), norm.item()), rel=1e-4)
    assert max(error(each, weights[name]) for name, each in trainer.model.weights().items()) < 1e-4


def test_the_rate_warms_up_and_then_follows_a_cosine():
    rates = make_trainer("cpu", total_steps=6, lr=1e-2).run(7)["lr"]
    assert list(rates) == pytest.approx([5e-3, 1e-2, 8.682e-3, 5.5e-3, 2.318e-3, 1e-3, 1e-3], rel=1e-4)


@pytest.mark.parametrize(("total_steps", "warmup_steps"), [(1, 1), (50, 5), (1000, 100), (5000, 100)])
def test_the_default_warm_up_is_a_tenth_of_the_run_up_to_100_steps(total_steps, warmup_steps):
    assert lm.Trainer(make_model("cpu"), TEXT, total_steps, batch=1).settings["warmup_steps"] == warmup_steps


def test_a_run_that_is_shortened_to_less_than_its_warm_up_still_reaches_its_rate(tmp_path):
    make_trainer("cpu", total_steps=2000, warmup_steps=None).save(tmp_path)
    assert lm.Trainer.resume(tmp_path, TEXT, "cpu", total_steps=5).run()["lr"].max() == SETTINGS["lr"]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_it_learns(device, dtype):
    trainer = make_trainer(device, dtype, total_steps=40)
    before = trainer.evaluate()
    assert list(trainer.run()["step"]) == list(range(1, 41))
    assert trainer.evaluate() < 2 < math.log(256) < before
    assert trainer.run().empty


def test_validation_predicts_each_held_out_token_once_without_dropout(device):
    trainer = make_trainer(device, text=TEXT[:1000], dropout=0.5)
    held_out, weights = np.frombuffer(TEXT[900:1000].encode(), np.uint8), exact_weights(trainer.model)
    windows = [held_out[start : start + 22] for start in range(0, 99, 21)]
    total = sum(exact_loss(trainer.model.config, weights, w[:-1], w[1:]).item() * (len(w) - 1) for w in windows)
    assert trainer.evaluate() == pytest.approx(total / 99, rel=1e-5)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_resumed_run_is_bit_for_bit_an_unbroken_one(device, dtype, tmp_path):
    unbroken, broken = (make_trainer(device, dtype, dropout=0.1, seed=7) for _ in range(2))
    parts = [broken.run(1), broken.run(2)]
    broken.evaluate()
    broken.model.generate("1", 2)
    parts.append(broken.run(2))
    broken.save(tmp_path)
    assert_same_weights(lm.load(tmp_path, dtype, device), broken.model)
    resumed = lm.Trainer.resume(tmp_path, TEXT, device)
    parts.append(resumed.run())
    pd.testing.assert_frame_equal(pd.concat(parts, ignore_index=True), unbroken.run(), check_exact=True)
    assert_same_weights(resumed.model, unbroken.model)


def test_changes_to_16_bit_weights_reach_a_trainer_that_exists_already(device, tmp_path):
    def halve(model):
        embedding = model.weights()["model.embed_tokens.weight"]
        embedding[...] = tensor.array(host(embedding) / 2, "bfloat16", device)
        return model

    late = lm.Trainer(lm.Model(TINY, "bfloat16", device), TEXT, **SETTINGS)
    early = lm.Trainer(halve(lm.Model(TINY, "bfloat16", device)), TEXT, **SETTINGS)
    halve(late.model)
    assert late.run(3).equals(early.run(3))
    halve(late.model)
    late.save(tmp_path)
    assert_same_weights(lm.load(tmp_path, "bfloat16", device), late.model)


def test_a_trainer_of_a_16_bit_model_goes_on_from_what_another_has_learnt(device):
    model = lm.Model(TINY, "bfloat16", device)
    idle = lm.Trainer(model, TEXT, **SETTINGS | {"lr": 0})
    lm.Trainer(model, TEXT, **SETTINGS).run(3)
    learnt = copy.deepcopy(model)
    idle.run(1)
    assert_same_weights(model, learnt)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_the_kernel_keeps_the_extra_bits_of_master_weights_that_were_not_changed(device, dtype):
    if device == "cpu" and (problem := simulator_problem()):
        pytest.skip(problem)
    wanted = np.random.default_rng(0).standard_normal(1152, np.float32)
    master, rounded = tensor.array(wanted, device=device), wanted.astype(tensor.as_dtype(dtype))
    rounded[::7] = wanted[::7] = 5
    step._sync_master.launch(tensor.array(rounded, dtype, device), master, over=1152 // 8)
    np.testing.assert_array_equal(tensor.to_numpy(master), wanted)


@pytest.mark.parametrize(("arch", "dtype"), [("sm_75", "float16"), ("sm_90", "bfloat16")])
def test_the_kernel_for_master_weights_compiles_cleanly(compiles_cleanly, arch, dtype):
    compiles_cleanly(step._sync_master, np.zeros(8, tensor.as_dtype(dtype)), np.zeros(8, np.float32))


def test_two_threads_that_run_one_trainer_take_turns():
    shared, alone = make_trainer("cpu"), make_trainer("cpu")
    with ThreadPoolExecutor() as pool:
        parts = list(pool.map(shared.run, [4, 4]))
    assert list(pd.concat(parts).sort_values("step")["loss"]) == list(alone.run(8)["loss"])


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_keeping_activations_in_the_gradients_memory_changes_no_bit(device, dtype, monkeypatch):
    def trainer():
        return lm.Trainer(make_model(device, dtype=dtype, num_hidden_layers=5), TEXT, **SETTINGS)

    sharing = trainer()
    monkeypatch.setattr("workbench.lm._training.step.GradientArena", lambda *_: None)
    last_layer = sharing._stepper.state._backpropagation._buffers.activations.layers[-1]
    assert np.may_share_memory(last_layer.qkv, sharing._stepper.state._gradients)
    assert sharing.run(3).equals(trainer().run(3))


def test_a_deleted_trainer_frees_its_memory_at_once(device):
    trainer = make_trainer(device)
    trainer.run(1)
    stepper = weakref.ref(trainer._stepper.state)
    del trainer
    assert stepper() is None


def test_a_checkpoint_of_format_1_resumes():
    trainer = lm.Trainer.resume(SAMPLES / "checkpoint-1", "abcabd" * 20, "cpu")
    assert list(trainer.run()["loss"]) == pytest.approx([1.34055, 1.3434, 1.33725], rel=1e-4)
    assert lm.load(SAMPLES / "checkpoint-1", device="cpu").generate("ab", 1) in "abcd"


def test_a_checkpoint_of_format_2_resumes():
    data = [{"prompt": "ab", "completion": each} for each in ("c", "dd", "abc")]
    trainer = lm.Trainer.resume(SAMPLES / "checkpoint-2", data, "cpu")
    assert list(trainer.run()["loss"]) == pytest.approx([4.92864, 5.73907, 4.86671], rel=1e-4)


def test_a_run_of_format_1_goes_on_reading_its_file_as_plain_text(tmp_path):
    (path := tmp_path / "letters.jsonl").write_text("abcabd" * 20)
    lm.Trainer.resume(SAMPLES / "checkpoint-1", path, "cpu").save(tmp_path / "again")
    losses = lm.Trainer.resume(tmp_path / "again", path, "cpu").run()["loss"]
    assert list(losses) == pytest.approx([1.34055, 1.3434, 1.33725], rel=1e-4)


def test_resuming_with_a_longer_schedule_or_another_rate(tmp_path):
    trainer = make_trainer("cpu", total_steps=4)
    trainer.run()
    trainer.save(tmp_path)
    longer = lm.Trainer.resume(tmp_path, TEXT, "cpu", total_steps=9, lr=1e-3).run()
    wanted = make_trainer("cpu", total_steps=9, lr=1e-3).run()[4:]
    np.testing.assert_allclose(longer[["step", "lr"]], wanted[["step", "lr"]])
    for wrong in ({"total_steps": 3}, {"validation": 0.5}, {"lr": -1}):
        with pytest.raises(ValueError, match=next(iter(wrong))):
            lm.Trainer.resume(tmp_path, TEXT, "cpu", **wrong)


@pytest.mark.parametrize("accumulate", [1, 2])
def test_no_step_after_one_that_is_not_finite_changes_a_weight(device, accumulate):
    ids = np.arange(4000) % 200
    ids[::400] = 255

    def poisoned():
        trainer = make_trainer(device, text=ids, accumulate=accumulate, weight_decay=0, batch=1)
        trainer.model.weights()["model.embed_tokens.weight"][255] = np.nan
        return trainer

    diverged, stopped_in_time = poisoned(), poisoned()
    with pytest.raises(FloatingPointError) as raised:
        diverged.run(200)
    assert diverged.step % 16 < 15 and f"at step {diverged.step + 1} " in str(raised.value)
    stopped_in_time.run(diverged.step)
    assert_same_weights(diverged.model, stopped_in_time.model)


def test_resuming_needs_a_checkpoint_and_its_text(tmp_path):
    trainer = make_trainer("cpu")
    trainer.model.save(tmp_path)
    with pytest.raises(FileNotFoundError, match=r"Trainer\.save writes one"):
        lm.Trainer.resume(tmp_path, TEXT)
    trainer.save(tmp_path)
    with pytest.raises(ValueError, match="not the text"):
        lm.Trainer.resume(tmp_path, TEXT + ".", "cpu")
    state = tmp_path / "trainer.safetensors"
    state.write_bytes(state.read_bytes().replace(b"final_lr", b"final_xx"))
    with pytest.raises(ValueError, match="damaged"):
        lm.Trainer.resume(tmp_path, TEXT, "cpu")


def test_a_loss_that_is_not_finite_stops_the_run_and_spares_the_checkpoint(device, tmp_path):
    trainer = make_trainer(device, lr=1e30)
    trainer.save(tmp_path)
    files = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(FloatingPointError, match=r"no longer finite.*at step \d.*lower lr"):
        trainer.run()
    with pytest.raises(FloatingPointError, match="nothing was saved"):
        trainer.save(tmp_path)
    assert files == {path: path.read_bytes() for path in tmp_path.iterdir()}


def test_a_save_that_fails_midway_spares_the_checkpoint(tmp_path, monkeypatch):
    trainer, write = make_trainer("cpu"), tensor_files.write
    trainer.save(tmp_path)
    files = {path: path.read_bytes() for path in tmp_path.iterdir()}
    trainer.run(1)

    def fill_the_disk(path, *rest):
        write(path, *rest)
        if path.name == "trainer.safetensors":
            raise OSError("no space left")

    monkeypatch.setattr(tensor_files, "write", fill_the_disk)
    with pytest.raises(OSError, match="no space"):
        trainer.save(tmp_path)
    assert files == {path: path.read_bytes() for path in tmp_path.iterdir()}


def test_ctrl_c_leaves_no_half_step(monkeypatch):
    interrupted, unbroken, update = make_trainer("cpu"), make_trainer("cpu"), adamw.adamw_on_cpu
    presses = [signal.SIGINT]

    def update_and_interrupt(*arguments):
        update(*arguments)
        if presses:
            signal.raise_signal(presses.pop())

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(adamw, "adamw_on_cpu", update_and_interrupt)
        interrupted.run(3)
    assert list(interrupted.run(2)["loss"]) == list(unbroken.run(3)["loss"][1:])


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_a_file_reads_like_its_text(tmp_path, encoding, newline):
    path, text = tmp_path / "text.txt", "é" + TEXT
    path.write_text(text, encoding, newline=newline)
    losses = [make_trainer("cpu", text=each).run(1)["loss"].item() for each in (text, path, str(path))]
    assert losses == losses[:1] * 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"text": "a few words"}, "too short for context=21"),
        ({"text": ""}, "too short"),
        ({"text": "missing/file.txt"}, "no file"),
        ({"validation": 1e-5}, "too short for validation"),
        ({"context": 2049}, "max_position_embeddings"),
        ({"dropout": 1}, "dropout"),
        ({"lr": math.nan}, "lr"),
        ({"batch": 0}, "batch"),
    ],
)
def test_wrong_arguments_are_refused(options, message):
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        make_trainer("cpu", **options)


def test_a_batch_that_cannot_fit_is_refused_at_once():
    with pytest.raises(MemoryError, match="smaller batch"):
        make_trainer("cpu", batch=10**9)


def test_a_trainer_counts_all_that_it_needs_before_it_allocates():
    model = make_model("cpu", vocab_size=50_000)
    state_bytes = 12 * model._weights.flat.size
    model.device = dataclasses.replace(model.device, memory_bytes=state_bytes + 1000)
    tracemalloc.start()
    with pytest.raises(MemoryError, match="smaller batch"):
        lm.Trainer(model, TEXT, **SETTINGS)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < state_bytes / 100


@pytest.mark.gpu
def test_the_small_model_learns_shakespeare(reference_data):
    model = lm.Model(lm.Config(tie_word_embeddings=True), "bfloat16", "cuda")
    trainer = lm.Trainer(model, reference_data / "data" / "tinyshakespeare.txt")
    while trainer.evaluate() > 1.53:
        assert trainer.step < 1000
        trainer.run(25)


def test_a_copy_of_a_model_trains_like_it_and_apart_from_it(device):
    model = make_model(device)
    models = copy.deepcopy(model), pickle.loads(pickle.dumps(model)), model
    trainers = [lm.Trainer(each, TEXT, **SETTINGS) for each in models]
    first, *others = (each.run(2) for each in trainers)
    assert all(map(first.equals, others))
    with pytest.raises(TypeError, match=r"trainer\.save"):
        copy.deepcopy(trainers[0])
