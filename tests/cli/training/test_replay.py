"""Training through CUDA graphs, which are simulated where there is no GPU."""

import json

import pytest
import torch
from safetensors.torch import load_file

from fla_layers.cli.data.records import IGNORED
from fla_layers.cli.data.token_file import SEPARATOR
from fla_layers.cli.data.windows import Packer
from fla_layers.cli.training import replay
from tests.cli.support import losses
from tests.cli.training.support import STEPS, assert_same_run, stopped_run, train
from tests.models.graphs import SimulatedGraph, count_replays, real_on_a_gpu

pytestmark = real_on_a_gpu


@pytest.fixture
def replays(monkeypatch):
    if not torch.cuda.is_available():
        monkeypatch.setattr(replay, "_obstacle_in_device", lambda *_: None)
        monkeypatch.setattr(replay, "_alias", torch.detach)  # a simulated graph has no pool
        monkeypatch.setattr(SimulatedGraph, "replay", torch.no_grad(SimulatedGraph.replay))
    return count_replays(monkeypatch)


@pytest.fixture
def flags(start):
    """On the CPU, attention reads the boundaries on the host."""
    return start if torch.cuda.is_available() else [*start, "--model", "tiny"]


@pytest.mark.parametrize(
    ("others", "passes"),
    [
        (["--eval-steps", 3], STEPS),
        (["--batch-size", 1, "--gradient-accumulation", 3], 3 * STEPS),
        pytest.param(["--gradient-checkpointing"], STEPS, marks=pytest.mark.gpu),
        pytest.param(["--lora", 4], STEPS, marks=pytest.mark.gpu),
        pytest.param(["--model", "tiny-delta"], STEPS, marks=pytest.mark.gpu),
    ],
    ids=["plain", "accumulation", "checkpointing", "lora", "delta"],
)
def test_a_replayed_run_equals_an_eager_one(tmp_path, flags, replays, others, passes):
    assert train(tmp_path / "eager", *flags, *others, "--no-cuda-graph") == 0
    assert not replays
    assert train(tmp_path / "replayed", *flags, *others) == 0
    assert len(replays) == passes - 1 > len(set(replays))
    name = "adapter_model.safetensors" if "--lora" in others else "model.safetensors"
    assert_same_run(tmp_path / "replayed", tmp_path / "eager", exact=False, name=name)


@pytest.mark.gpu
def test_master_weights_take_autocasts_step_with_each_mixer(tmp_path, start):
    mixers = ["gla", "cascade", *({"type": name, "head_dim": 64} for name in ("gated_delta", "kda", "mamba2"))]
    config = {"hidden_size": 64, "num_heads": 2, "num_hidden_layers": 5, "mixers": mixers}
    (file := tmp_path / "config.json").write_text(json.dumps(config))
    flags = [*start, "--model", file, "--precision", "bfloat16", "--schedule", "constant"]
    assert train(tmp_path / "masters", *flags, "--max-steps", 1) == 0
    assert train(tmp_path / "autocast", *flags, "--max-steps", 1, "--no-cuda-graph") == 0
    for name in ("model.safetensors", "checkpoints/step-1/optimizer.safetensors"):
        found, expected = (load_file(tmp_path / run / name) for run in ("masters", "autocast"))
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-8)
    assert train(tmp_path / "masters", "--resume", "--max-steps", 4, "--no-cuda-graph") == 0
    assert train(tmp_path / "autocast", "--resume", "--max-steps", 4, "--cuda-graph") == 0
    assert losses(tmp_path / "masters") == pytest.approx(losses(tmp_path / "autocast"), rel=1e-3)


@pytest.mark.gpu
@pytest.mark.parametrize("others", [[], ["--gradient-accumulation", 2, "--optimizer", "muon"]], ids=["adamw", "muon"])
def test_a_replayed_run_resumes_with_the_same_bits(tmp_path, start, others):
    flags = [*start, "--model", "tiny", "--precision", "bfloat16", "--cuda-graph", *others]
    assert train(tmp_path / "whole", *flags) == 0
    assert train(stopped_run(tmp_path / "stopped", *flags), "--resume") == 0
    assert_same_run(tmp_path / "stopped", tmp_path / "whole", exact=True)


@pytest.mark.gpu
@pytest.mark.parametrize("accumulation", [1, 2])
def test_a_run_goes_on_after_a_capture_fails(tmp_path, start, replays, monkeypatch, capsys, accumulation):
    flags, record = [*start, "--gradient-accumulation", accumulation, "--eval-steps", 2], replay.PassReplay._record

    def waiting(*arguments):
        result = record(*arguments)
        return result[0].item() if replays else result

    monkeypatch.setattr(replay.PassReplay, "_record", waiting)
    assert train(tmp_path / "failed", *flags) == 0
    assert replays and capsys.readouterr().err.count("Going on without CUDA graphs, since a capture failed") == 1
    assert train(tmp_path / "eager", *flags, "--no-cuda-graph") == 0
    assert_same_run(tmp_path / "failed", tmp_path / "eager")


@pytest.mark.parametrize(
    ("others", "cause"),
    [
        (["--device", "cpu"], "the run is on cpu with the torch backend"),
        (["--compile"], "so is --compile"),
        (["--model", "tiny-neighborhood"], "reads the documents' lengths on the host"),
    ],
)
def test_a_graph_that_is_asked_for_and_unsafe_is_refused(tmp_path, start, refusal, others, cause):
    assert cause in refusal("train", "--output-dir", tmp_path, *start, "--cuda-graph", *others)


def test_padding_adds_unscored_tokens_and_empty_documents():
    rows = [torch.tensor(row).numpy() for row in ([1, 2, SEPARATOR, 3, 4, 5], [6, SEPARATOR, 7])]
    batch = replay.padded(Packer(8, 9)(rows), length=64)
    assert batch["input_ids"].tolist() == [[1, 2, 8, 3, 4, 0, 0, 0], [6, 8, 8, 8, 8, 0, 0, 0]]
    assert batch["shift_labels"].tolist() == [[2, 9, 3, 4, 5, *[IGNORED] * 3], [9, 7, *[IGNORED] * 6]]
    assert batch["cu_seqlens"].tolist() == [0, 2, 8, 9, *[16] * 5]
