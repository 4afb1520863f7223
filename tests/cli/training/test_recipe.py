"""Optimizers, schedules, held-out data and compilation: each does what it says, and resumes exactly."""

import math
import shutil
from functools import partial

import pytest
import torch
from safetensors.torch import load_file
from torch.nn.functional import cross_entropy
from transformers import AutoModelForCausalLM

from fla_layers.cli.training.trainer import PackedTrainer
from tests.cli.support import losses, read_log
from tests.cli.training.support import DOCUMENTS, ROUNDING, assert_same_run, forked_run, stopped_run, train
from tests.helpers import assert_close
from tests.integrations.support import ONE_OF_EACH_RECURRENCE, stock_model
from tests.models.support import one_plain_step

HELD_OUT = ["21 is odd", "22 is even!!"]


def rates(folder):
    return [entry["learning_rate"] / 0.001 for entry in read_log(folder)["history"] if "loss" in entry]


def weights_of(folder):
    return load_file(folder / "model.safetensors")


@pytest.fixture
def held_out(tmp_path):
    (file := tmp_path / "held-out.csv").write_text("\n".join(["text", *HELD_OUT]))
    return file


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (["--warmup-steps", 2], [0, 0.5, *((1 + math.cos(math.pi * n / 6)) / 2 for n in range(6))]),
        (["--schedule", "wsd", "--warmup-steps", 2, "--decay-steps", 4], [0, 0.5, 1, 1, 1, 0.75, 0.5, 0.25]),
        (["--schedule", "constant", "--warmup-steps", 4, "--optimizer", "muon"], [0, 0.25, 0.5, 0.75, 1, 1, 1, 1]),
    ],
    ids=["cosine", "wsd", "constant with muon"],
)
def test_a_recipe_has_its_rates_and_resumes_exactly(tmp_path, start, held_out, flags, expected):
    flags = [*start, *flags, "--weight-decay", 0.3, "--eval-data", held_out, "--eval-steps", 2]
    assert train(tmp_path / "whole", *flags) == 0
    assert rates(tmp_path / "whole") == pytest.approx(expected)
    assert train(stopped_run(tmp_path / "stopped", *flags), "--resume") == 0
    assert_same_run(tmp_path / "stopped", tmp_path / "whole")


def test_a_constant_run_can_be_ended_with_a_decay(tmp_path, start):
    ending = ["--schedule", "wsd", "--decay-steps", 4, "--max-steps", 8]
    assert train(tmp_path / "whole", *start, *ending) == 0
    assert train(tmp_path / "two", *start, "--schedule", "constant", "--max-steps", 3) == 0
    assert train(tmp_path / "two", "--resume", *ending) == 0
    for name, weight in weights_of(tmp_path / "two").items():
        assert_close(weight, weights_of(tmp_path / "whole")[name], ROUNDING, name)


def test_muon_updates_the_blocks_matrices_and_adamw_the_rest(tmp_path, start):
    updates, before = {}, weights_of(start[1])
    for optimizer in ("adamw", "muon"):
        flags = ["--max-steps", 1, "--optimizer", optimizer, "--weight-decay", 0]
        assert train(tmp_path / optimizer, *start, *flags) == 0
        updates[optimizer] = {name: (x - before[name]) / -0.001 for name, x in weights_of(tmp_path / optimizer).items()}
    state = load_file(tmp_path / "muon/checkpoints/step-1/optimizer.safetensors")
    for name, update in updates["muon"].items():
        if update.ndim != 2 or "embeddings" in name:
            assert_close(update, updates["adamw"][name], 1e-2, name)  # a difference of float32 weights
            continue
        # The gradient's singular vectors, with values of about one, at the size of AdamW's updates.
        u, values, v = torch.linalg.svd(state[f"{name}.momentum_buffer"].double(), full_matrices=False)
        along = (u.T @ update.double() @ v.T).diagonal() / (0.2 * max(update.shape) ** 0.5)
        assert ((along > 0.6) & (along < 1.3))[values > 0.02 * values[0]].all(), name
        assert f"{name}.exp_avg" not in state


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_weight_decay_shrinks_the_matrices_by_its_rate(tmp_path, start, optimizer):
    for decay in (0, 5):
        flags = ["--max-steps", 1, "--optimizer", optimizer, "--weight-decay", decay]
        assert train(tmp_path / str(decay), *start, *flags) == 0
    free, decayed = weights_of(tmp_path / "0"), weights_of(tmp_path / "5")
    for name, weight in weights_of(start[1]).items():
        assert_close(decayed[name], free[name] - 0.005 * weight * (weight.ndim > 1), ROUNDING, name)


@pytest.mark.parametrize("name", ONE_OF_EACH_RECURRENCE)
def test_rates_and_skips_of_transformers_models_get_no_weight_decay(tmp_path, name):
    trainer = PackedTrainer(model := stock_model(name), one_plain_step(tmp_path), save=None)
    expected = [name for name, weight in model.named_parameters() if weight.squeeze().ndim > 1]
    assert sorted(trainer.get_decay_parameter_names(model)) == sorted(expected)


@pytest.mark.parametrize("flags", [pytest.param([], marks=pytest.mark.slow), ["--fsdp"]], ids=["ddp", "fsdp"])
def test_muon_on_two_processes_goes_on_from_one(tmp_path, start, flags):
    muon = [*start, "--optimizer", "muon", "--max-steps", 3, "--schedule", "constant"]
    assert train(tmp_path / "one", *muon) == 0
    forked_run(stopped_run(tmp_path / "two", *muon, step=1), "--resume", "--batch-size", 2, *flags)
    assert losses(tmp_path / "two") == pytest.approx(losses(tmp_path / "one"), rel=ROUNDING)
    assert read_log(tmp_path / "two")["held_out_loss"] == pytest.approx(
        read_log(tmp_path / "one")["held_out_loss"], rel=ROUNDING
    )


def test_with_eval_data_all_data_is_trained_on_and_that_is_scored(tmp_path, start, held_out, capsys):
    assert train(tmp_path / "out", *start, "--eval-data", held_out, "--max-steps", 1) == 0
    assert f"{sum(len(text) + 1 for text in DOCUMENTS)} tokens to train on" in capsys.readouterr().err
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "out").double()
    rows = [torch.tensor([256, *text.encode(), 256]) for text in HELD_OUT]
    logits = torch.cat([model(row[None, :-1]).logits[0] for row in rows])
    expected = cross_entropy(logits, torch.cat([row[1:] for row in rows]))
    assert read_log(tmp_path / "out")["held_out_loss"] == pytest.approx(expected.item(), rel=ROUNDING)
    assert not list(tmp_path.glob("out/checkpoints/tokens*"))


def test_eval_data_may_move_but_not_change(tmp_path, start, held_out, refusal):
    folder = stopped_run(tmp_path / "out", *start, "--eval-data", held_out, "--max-steps", 4)
    moved = shutil.copy(held_out, tmp_path / "moved.csv")
    held_out.write_text("text\nother")
    assert "--eval-data is not what the run began with" in refusal("train", "--output-dir", folder, "--resume")
    held_out.unlink()
    assert train(folder, "--resume") == 0
    assert train(folder, "--resume", "--max-steps", 5, "--eval-data", moved) == 0


def test_eval_data_that_is_trained_on_is_refused(tmp_path, start, refusal, monkeypatch):
    data, command = start[start.index("--data") + 1], ["train", "--output-dir", tmp_path / "out", *start]
    (link := tmp_path / "link.jsonl").symlink_to(data)
    for name in (data, link, shutil.copy(data, tmp_path / "copy.jsonl")):
        assert "is in --data too" in refusal(*command, "--eval-data", name)
    monkeypatch.setattr("fla_layers.cli.data.corpus.require", lambda *_: None)  # nothing is read
    hub = ["--data", "owner/set", "--eval-data", "owner/set", "--eval-split", "train"]
    assert "both the split train of owner/set" in refusal(*command[:3], *hub)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--optimizer", "muon"], "--optimizer was adamw, and is now muon"),
        (["--eval-data", "other.txt"], "--eval-data was not given"),
        (["--schedule", "constant"], "the run is complete, so another --schedule would have no effect"),
        (["--max-steps", 9, "--decay-steps", 2], "--decay-steps applies to --schedule wsd"),
        (["--max-steps", 9, "--schedule", "wsd", "--warmup-steps", 9], "9 steps of warm-up and 1 of decay are more"),
        (["--eval-split", "test", "--max-steps", 9], "--eval-split applies to --eval-data"),
        (["--max-steps", 9, "--device", "cuda:99"], "--device is 'cuda:99', expected one that this machine has: cpu"),
    ],
)
def test_flags_that_do_not_fit_the_run_are_refused(tmp_path, unbroken, refusal, flags, message):
    assert message in refusal("train", "--output-dir", shutil.copytree(unbroken, tmp_path / "run"), "--resume", *flags)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def test_a_run_takes_the_device_that_is_named(tmp_path, start, device):
    devices = set()
    with torch.nn.modules.module.register_module_forward_hook(
        lambda module, _, output: devices.add(str(output.device)) if isinstance(module, torch.nn.Embedding) else None
    ):
        assert train(tmp_path, *start, "--max-steps", 1, "--device", device) == 0
    assert devices == {device} == {read_log(tmp_path)["settings"]["device"]}


@pytest.mark.parametrize("backend", ["eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_a_compiled_run_equals_a_plain_one_and_resumes_exactly(tmp_path, start, unbroken, monkeypatch, backend):
    graphs = []

    def counting(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend(backend)(graph, inputs)

    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=counting))
    torch.compiler.reset()
    assert train(tmp_path / "whole", *start, "--compile") == 0
    assert len(graphs) == 2  # one for each kind of block, though the batches differ in their documents
    assert_same_run(tmp_path / "whole", unbroken, exact=False)
    stopped_run(tmp_path / "stopped", *start, "--compile")
    if backend == "inductor":  # as in a new process, whose first batch is another
        torch.compiler.reset()
    assert train(tmp_path / "stopped", "--resume") == 0
    assert_same_run(tmp_path / "stopped", tmp_path / "whole")


def test_a_compiler_that_fails_gets_one_line(tmp_path, start, monkeypatch, refusal):
    def fail(*_):
        raise RuntimeError("no C++ compiler")

    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=fail))
    line = refusal("train", "--output-dir", tmp_path, *start, "--compile")
    assert "no C++ compiler" in line and "--no-compile" in line
