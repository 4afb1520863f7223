import os
import shutil
import signal

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from fla_layers import GatedDeltaNet, GatedLinearAttention
from fla_layers.cli.configs import build_preset
from fla_layers.cli.main import main
from fla_layers.cli.presets import PRESETS
from fla_layers.cli.training.trainer import PackedTrainer
from tests.cli.support import (
    CHECKOUT,
    QUICK,
    TEXT,
    contents,
    losses,
    read_log,
    save_tokenizer,
)
from tests.forks import ForkedPython, run_forked
from tests.models.support import ALL_STEPPED, make_model, one_plain_step

SCRIPT = CHECKOUT / "scripts" / "train.py"


@pytest.fixture
def train(tmp_path_factory, text_file):
    def run(*flags, data=text_file, into=None):
        folder = into or tmp_path_factory.mktemp("run") / "model"
        assert main(["train", *map(str, ["--data", data, "--output-dir", folder, *QUICK, *flags])]) == 0
        return folder

    return run


@pytest.fixture
def old_model(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "old")


def test_the_log_holds_the_loss_curve_and_the_speed(trained):
    log = read_log(trained)
    steps = [entry for entry in log["history"] if "loss" in entry]
    assert [entry["step"] for entry in steps] == [1, 25, 50, 60]
    assert steps[0]["loss"] > 5 and steps[-1]["loss"] < 0.3
    assert steps[-1]["epoch"] == 60 / 13  # 52 windows, 4 to a step
    speeds = [entry["tokens_per_second"] for entry in steps]
    assert 0 < min(speeds) <= log["tokens_per_second"] <= max(speeds)


def test_the_reloaded_model_has_the_reported_held_out_loss(trained):
    model = AutoModelForCausalLM.from_pretrained(trained)
    stream = torch.tensor([*AutoTokenizer.from_pretrained(trained).encode(TEXT), 256])
    held_out = stream[-(len(stream) // 20) - 1 :]
    logits = torch.cat([model(window[None]).logits[0] for window in held_out[:-1].split(48)])
    expected = torch.nn.functional.cross_entropy(logits, held_out[1:])
    assert read_log(trained)["held_out_loss"] == pytest.approx(expected.item(), rel=5e-3)
    assert model.config.use_cache and model.generation_config.use_cache is not False


def test_progress_goes_to_standard_error(train, capsys):
    train("--max-steps", "3", "--eval-steps", "2")
    out, err = capsys.readouterr()
    assert out == ""
    assert "tokens/s" in err
    assert [line.split()[1] for line in err.splitlines() if "  held-out loss" in line] == ["2/3", "3/3"]


def test_the_seed_decides_the_run(train):
    first, again, other = (losses(train("--seed", seed, "--precision", "float32")) for seed in (1, 1, 2))
    assert first == pytest.approx(again, rel=1e-5)
    assert first != pytest.approx(other, rel=1e-4)


def test_accumulated_batches_equal_one_large_batch(train):
    flags = ["--precision", "float32", "--max-steps", "3", "--logging-steps", "1"]
    accumulated = train(*flags, "--batch-size", "2", "--gradient-accumulation", "2")
    assert losses(accumulated) == pytest.approx(losses(train(*flags)), rel=1e-3)


def test_precision_follows_the_flag_or_else_the_device(train):
    half, full, auto = (train("--precision", name) for name in ("bfloat16", "float32", "auto"))
    assert losses(half) != losses(full)
    assert losses(half) == pytest.approx(losses(full), rel=0.02)
    assert read_log(auto)["settings"]["precision"] == ("bfloat16" if torch.cuda.is_available() else "float32")


def test_a_saved_model_trains_on_in_its_own_folder(train, old_model):
    weights = contents(old_model)["model.safetensors"]
    train("--model", old_model, "--overwrite", into=old_model)
    assert losses(old_model)[0] < 0.5
    assert contents(old_model)["model.safetensors"] != weights


def test_the_shortest_text_trains_and_a_shorter_one_is_refused(train, refusal, tmp_path):
    file = tmp_path / "short.txt"
    file.write_text("a" * 39)
    assert read_log(train(data=file))["held_out_loss"] > 0
    file.write_text("a" * 38)
    assert "the data has 39 tokens" in refusal("train", "--data", file, "--output-dir", tmp_path / "out")


def test_a_model_is_not_overwritten_unasked(refusal, old_model, trained):
    assert "pass --overwrite" in refusal("train", "--output-dir", old_model)
    assert contents(old_model) == contents(trained)


@pytest.mark.parametrize(("poisoned", "loss"), [("x", "training loss"), ("#", "held-out loss")])
def test_a_non_finite_loss_fails_the_run_and_keeps_the_old_model(refusal, old_model, tmp_path, poisoned, loss):
    weights = load_file(old_model / "model.safetensors")
    weights["model.embeddings.weight"][ord(poisoned)] = torch.nan
    save_file(weights, old_model / "model.safetensors")
    before = contents(old_model)
    (tmp_path / "text").write_text(TEXT + "#" * 100, encoding="utf-8")
    flags = ["--model", old_model, "--data", tmp_path / "text", "--output-dir", old_model, "--overwrite", *QUICK]
    assert f"the {loss} is nan" in refusal("train", *flags)
    assert contents(old_model) == before


def test_the_backend_reaches_every_layer_and_is_not_saved(train):
    backends = set()

    def record(module, inputs):
        if isinstance(module, GatedLinearAttention):
            backends.add(module.backend)

    with torch.nn.modules.module.register_module_forward_pre_hook(record):
        folder = train("--backend", "torch")
    assert backends == {"torch"}
    assert AutoModelForCausalLM.from_pretrained(folder).config.backend == "auto"


def test_triton_without_a_gpu_is_refused(text_file, tmp_path):
    flags = ["--data", text_file, "--output-dir", "out", "--backend", "triton"]
    result = run_forked(SCRIPT, *flags, cwd=tmp_path, CUDA_VISIBLE_DEVICES="", TRITON_INTERPRET="0")
    assert result.returncode == 1
    assert result.stderr.splitlines()[-1].startswith("fla-layers: error: backend='triton' cannot run")


def test_ctrl_c_saves_a_checkpoint_and_keeps_the_old_model(old_model, trained, text_file):
    flags = ["--data", text_file, "--output-dir", old_model, "--overwrite", *QUICK, "--max-steps", "5000"]
    with ForkedPython(SCRIPT, *flags, "--backend", "torch", cwd=CHECKOUT) as process:
        process.wait_for("step 1/5000")
        os.kill(process.pid, signal.SIGINT)
        rest = process.wait().stderr
    assert process.returncode == 130
    assert rest.endswith("; go on with --resume\n") and "Traceback" not in rest
    (checkpoint,) = (old_model / "checkpoints").glob("step-*")
    assert f"stopped and saved at step {checkpoint.name.removeprefix('step-')};" in rest
    assert contents(old_model) == contents(trained)


def test_a_preset_takes_the_size_and_the_special_tokens_of_a_tokenizer(train, tmp_path):
    (text := tmp_path / "words.txt").write_text("w5 w8 w13 w21 " * 200)
    folder = train("--tokenizer", save_tokenizer(tmp_path / "tokenizer"), "--max-steps", "30", data=text)
    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    assert (model.config.vocab_size, model.config.bos_token_id, model.config.eos_token_id) == (50, 1, 2)
    assert tokenizer.decode(model.generate(torch.tensor([[5, 8]]), max_new_tokens=3)[0]) == "w5 w8 w13 w21 w5"


@pytest.mark.hub
def test_a_tokenizer_from_the_hub(train):
    folder = train("--tokenizer", "HuggingFaceTB/SmolLM2-135M-Instruct")
    assert AutoModelForCausalLM.from_pretrained(folder).config.vocab_size == 49152
    assert read_log(folder)["held_out_loss"] < losses(folder)[0]


def test_a_tokenizer_without_an_end_token_is_refused(refusal, text_file, tmp_path):
    tokenizer = save_tokenizer(tmp_path / "tokenizer", {"bos_token": "<s>"})
    flags = ["--data", text_file, "--tokenizer", tokenizer, "--output-dir", tmp_path / "out"]
    assert "no end-of-text token" in refusal("train", *flags)


def test_presets_grow_and_the_largest_have_the_published_sizes():
    with torch.device("meta"):
        sizes = [
            build_preset(preset)[0].num_parameters() for preset in PRESETS.values() if "mixers" not in preset.config
        ]
    assert sizes == sorted(sizes)
    assert sizes[-2:] == [341_707_776, 1_365_514_240]


def test_the_large_hybrid_has_attention_heads_of_size_64_in_every_fourth_block():
    with torch.device("meta"):
        model, _ = build_preset(PRESETS["340M-hybrid"])
    assert model.config.layer_types == (["linear_attention"] * 3 + ["full_attention"]) * 6
    assert {block.attn.head_dim for block in model.model.layers[3::4]} == {64}


def test_the_large_delta_hybrid_has_heads_of_size_128_and_the_size_in_its_name():
    with torch.device("meta"):
        model, _ = build_preset(PRESETS["340M-delta"])
    assert model.config.layer_types == (["linear_attention"] * 3 + ["full_attention"]) * 6
    first = model.model.layers[0].attn
    assert (type(first), first.head_k_dim, first.head_v_dim) == (GatedDeltaNet, 128, 128)
    assert model.num_parameters() == pytest.approx(340e6, rel=0.01)


def test_rates_steps_and_skips_get_no_weight_decay(tmp_path):
    model = make_model(**ALL_STEPPED)
    trainer = PackedTrainer(model, one_plain_step(tmp_path, weight_decay=0.1), save=None)
    decayed = {
        id(x) for group in trainer.create_optimizer().param_groups if group["weight_decay"] for x in group["params"]
    }
    for name, weight in model.named_parameters():
        assert (id(weight) in decayed) == (weight.ndim > 1), name


@pytest.mark.parametrize("preset", ["tiny-hybrid", "tiny-delta"])
def test_a_tiny_hybrid_learns_a_text_and_recites_it(train, preset):
    folder = train("--model", preset, "--max-steps", "60", "--precision", "float32")
    model, tokens = AutoModelForCausalLM.from_pretrained(folder), torch.tensor([list(TEXT.encode()[:40])])
    assert model.config.layer_types == ["linear_attention", "full_attention"]
    assert torch.equal(model.generate(tokens[:, :12], max_new_tokens=28), tokens)


def test_a_tilde_means_the_home_folder(tmp_path, monkeypatch, refusal):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "config.json").touch()
    assert f"{tmp_path} already holds a model" in refusal("train", "--output-dir=~")
    assert f"{tmp_path} holds no saved tokenizer" in refusal("generate", "--model=~", "--prompt", "a")


def test_the_model_is_not_saved_among_its_data(text_file, refusal):
    assert "inside --data" in refusal("train", "--data", text_file.parent, "--output-dir", text_file.parent / "out")


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_running_out_of_memory_is_one_line(tmp_path, text_file, monkeypatch, refusal, device):
    monkeypatch.setattr(
        "fla_layers.cli.training.starting_model.build_preset", lambda *_: torch.empty(2**56, device=device)
    )
    assert "out of memory; lower --batch-size" in refusal("train", "--data", text_file, "--output-dir", tmp_path)
