import json
from contextlib import contextmanager

import pytest
import torch
from safetensors.torch import load_file
from torch.nn.modules.module import register_module_forward_pre_hook

from fla_layers import FLAConfig, FLAForCausalLM
from fla_layers.cli.data.byte_tokenizer import byte_tokenizer
from fla_layers.cli.main import main
from tests.cli.support import losses
from tests.cli.training.support import assert_same_run, stopped_run, train
from tests.models.support import TINY

STEPS = ["--batch-size", 2, "--logging-steps", 1, "--precision", "float32"]


@contextmanager
def passes_of_indexed_layers():
    """Lists for each pass whether it trains, and whether it is dense."""
    passes = []

    def note(module, _):
        if hasattr(module, "dense_warmup"):
            passes.append((module.training, module.dense_warmup))

    with register_module_forward_pre_hook(note):
        yield passes


@pytest.mark.filterwarnings("error:.*indexer")
@pytest.mark.parametrize("mixer", ["neighborhood", "heavily-compressed", "compressed-sparse", "minimax-sparse"])
def test_a_preset_learns_with_all_of_its_weights(tmp_path, text_file, mixer):
    flags = ["--model", f"tiny-{mixer}", "--data", text_file, "--max-steps", 8, "--sequence-length", 96, *STEPS]
    with passes_of_indexed_layers() as passes:
        assert train(tmp_path, *flags, "--save-steps", 4) == 0
    assert losses(tmp_path)[-1] < losses(tmp_path)[0] - 1
    assert not any(dense for _, dense in passes)

    # Weight decay alone would change the weights too, but not their direction.
    before, after = (load_file(each / "model.safetensors") for each in (tmp_path / "checkpoints/step-4", tmp_path))
    assert any("indexer" in name for name in after) == mixer.endswith("sparse")
    for name, weight in after.items():
        directions = (x.double() / x.double().norm() for x in (weight, before[name]))
        assert torch.dist(*directions) > 1e-5, name


def save_model(folder, mixer):
    FLAForCausalLM(FLAConfig(**TINY | {"vocab_size": 257}, mixers=["gla", mixer])).save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)


@pytest.mark.parametrize(
    ("mixer", "context_length"),
    [("neighborhood", None), ("heavily_compressed", 8192), ("compressed_sparse", 8192), ("minimax_sparse", 8192)],
)
def test_evaluation_limits_the_context_of_a_cache_that_grows(tmp_path, text_file, capsys, mixer, context_length):
    save_model(tmp_path, mixer)
    assert main(["evaluate", "--model", str(tmp_path), "--data", str(text_file)]) == 0
    assert json.loads(capsys.readouterr().out)["context_length"] == context_length


@pytest.fixture(scope="module")
def warming_up(tmp_path_factory, text_file):
    """The flags of 5 steps, 3 of them dense, of a model with one indexer."""
    folder = tmp_path_factory.mktemp("indexed")
    torch.manual_seed(0)
    save_model(folder, {"type": "minimax_sparse", "block_size": 4, "top_k": 2})
    steps = ["--max-steps", 5, "--dense-warmup-steps", 3, "--gradient-accumulation", 2, "--save-steps", 2]
    return ["--model", folder, "--data", text_file, "--sequence-length", 24, *steps, *STEPS]


def test_the_dense_warmup_ends_at_its_step_also_across_a_resume(tmp_path, warming_up):
    with passes_of_indexed_layers() as unbroken:
        assert train(tmp_path / "unbroken", *warming_up) == 0
    with passes_of_indexed_layers() as resumed:
        stopped_run(tmp_path / "resumed", *warming_up, step=2)
        stopped_run(tmp_path / "resumed", "--resume", step=2)
        assert train(tmp_path / "resumed", "--resume") == 0
    for passes in (unbroken, resumed):
        assert [dense for training, dense in passes if training] == [True] * 6 + [False] * 4
        assert {dense for training, dense in passes if not training} == {False}
    assert_same_run(tmp_path / "resumed", tmp_path / "unbroken")


@pytest.mark.parametrize(
    ("model", "steps", "reason"),
    [("tiny-heavily-compressed", 2, "no mixer has an indexer"), ("tiny-minimax-sparse", -1, "--dense-warmup-steps")],
)
def test_an_impossible_dense_warmup_is_refused(tmp_path, text_file, refusal, model, steps, reason):
    flags = ["--model", model, "--data", text_file, "--dense-warmup-steps", steps]
    assert reason in refusal("train", "--output-dir", tmp_path, *flags)
    assert not list(tmp_path.rglob("*.safetensors"))
