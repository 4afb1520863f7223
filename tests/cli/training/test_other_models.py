"""`train` on transformers' models, whole or through an adapter, against their own code in float64."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from huggingface_hub import constants
from peft import AutoPeftModelForCausalLM, LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from torch.nn.functional import cross_entropy
from transformers import AutoConfig, AutoModelForCausalLM

from fla_layers.cli.loading import load_saved
from fla_layers.cli.main import main
from tests.cli.support import contents, losses, read_log, save_tokenizer
from tests.cli.training.support import ROUNDING, assert_same_run, forked_run, stopped_run, train
from tests.helpers import DEVICE, assert_close
from tests.integrations.support import ATTENTION, COMMON, MODELS, UNUSUAL, Oracle, randomised, stock_model
from tests.models.fla_format import hub_folder

# `patch` lacks these. GPT-2 has dropout and learned positions, and Mamba computes its loss by itself.
OTHERS = {
    "gpt2": dict(vocab_size=61, n_embd=32, n_layer=2, n_head=4, n_positions=32, bos_token_id=1, eos_token_id=2),
    "mamba": COMMON,
    "rwkv": COMMON | dict(num_hidden_layers=3, rescale_every=1),
    "falcon": COMMON | dict(num_attention_heads=4),
    "phimoe": ATTENTION | dict(num_local_experts=4),
    "mpt": dict(vocab_size=61, d_model=32, n_heads=4, n_layers=1, max_seq_len=16),
    "bert": COMMON | dict(num_attention_heads=4, intermediate_size=48),
}
NO_DROPOUT = dict(resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0)
QUICK = ("qwen3_5_text", "mamba2", "gpt2", "rwkv")
FLAGS = ["--sequence-length", 24, "--precision", "float32", "--logging-steps", 1, "--learning-rate", 0.003]


def random_records(count, seed):
    random = torch.Generator().manual_seed(seed)
    lengths = torch.randint(2, 14, [count], generator=random).tolist()
    return [torch.randint(3, 50, [length], generator=random).tolist() for length in lengths]


RECORDS = {"data": random_records(12, 0), "eval-data": random_records(5, 1)}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder, flags = tmp_path_factory.mktemp("records"), []
    for name, records in RECORDS.items():
        (file := folder / f"{name}.jsonl").write_text("".join(json.dumps({"input_ids": x}) + "\n" for x in records))
        flags += [f"--{name}", file]
    return [*flags, *FLAGS]


def saved(folder, name, **options):
    if name in OTHERS:
        model = randomised(AutoModelForCausalLM.from_config(AutoConfig.for_model(name, **OTHERS[name] | options)))
    else:
        model = stock_model(name, **options)
    model.save_pretrained(folder)
    save_tokenizer(folder)
    return model


def oracle_loss(oracle, records):
    """Each record runs alone."""
    rows = [torch.tensor(ids, device=DEVICE) for ids in records]
    logits = torch.cat([oracle(row[None]).logits[0, :-1] for row in rows])
    return cross_entropy(logits, torch.cat([row[1:] for row in rows]))


def reopened(folder, **options):
    return AutoModelForCausalLM.from_pretrained(folder, **options).to(DEVICE)


@pytest.mark.slow_if(lambda name: name not in QUICK)
@pytest.mark.parametrize("name", [*MODELS, *UNUSUAL, "gpt2", "mamba", "rwkv"])
def test_a_step_matches_the_oracle_and_the_model_keeps_its_type(tmp_path, data, name):
    model = saved(tmp_path / "start", name, **NO_DROPOUT if name == "gpt2" else {})
    one_step = ["--max-steps", 1, "--batch-size", 4, "--gradient-accumulation", 3]
    assert train(tmp_path / "out", "--model", tmp_path / "start", *data, *one_step) == 0
    oracle, log = Oracle(model), read_log(tmp_path / "out")
    if name == "rwkv":  # in evaluation mode its weights, and so their gradients, are scaled
        oracle.model.train()
    (loss := oracle_loss(oracle, RECORDS["data"])).backward()
    norm = torch.cat([x.grad.flatten() for x in oracle.model.parameters() if x.grad is not None]).norm()
    assert [log["history"][0][key] for key in ("loss", "grad_norm")] == pytest.approx(
        [loss.item(), norm.item()], rel=ROUNDING
    )

    after = reopened(tmp_path / "out", attn_implementation=model.config._attn_implementation)
    assert type(after) is type(model) and "auto_map" not in after.config.to_dict()
    assert (
        load_file(tmp_path / "out/model.safetensors").keys() == load_file(tmp_path / "start/model.safetensors").keys()
    )
    assert log["held_out_loss"] == pytest.approx(oracle_loss(Oracle(after), RECORDS["eval-data"]).item(), rel=ROUNDING)
    assert oracle_loss(Oracle(after), RECORDS["data"]) != loss


@pytest.mark.slow_if(lambda name: name not in ("qwen3_5_text", "gpt2"))
@pytest.mark.parametrize("name", [*MODELS, *UNUSUAL, "gpt2", "mamba", "falcon", "phimoe"])
def test_an_adapter_resumes_exactly_and_opens_in_peft(tmp_path, data, name):
    model = saved(tmp_path / "base", name)
    before = contents(tmp_path / "base")
    flags = ["--model", tmp_path / "base", "--lora", 2, *data, "--max-steps", 3, "--learning-rate", 0.01]
    whole = tmp_path / "whole"
    assert train(whole, *flags) == 0
    assert train(stopped_run(tmp_path / "stopped", *flags, step=1), "--resume") == 0
    assert_same_run(tmp_path / "stopped", whole, name="adapter_model.safetensors")
    assert contents(tmp_path / "base") == before and not {"README.md", "model.safetensors"} & contents(whole).keys()

    attention = {"attn_implementation": model.config._attn_implementation}
    for tuned in AutoPeftModelForCausalLM.from_pretrained(whole, **attention), load_saved(str(whole))[0]:
        loss = oracle_loss(Oracle(tuned.to(DEVICE)), RECORDS["eval-data"]).item()
        assert read_log(whole)["held_out_loss"] == pytest.approx(loss, rel=ROUNDING)
        assert oracle_loss(Oracle(tuned), RECORDS["data"]) < oracle_loss(Oracle(model), RECORDS["data"]) - 0.01


@pytest.mark.slow_if(lambda name: name != "gpt2")
@pytest.mark.parametrize("name", ["gpt2", "qwen3_5_moe_text", "kimi_linear", "zamba2"])
def test_a_whole_model_resumes_exactly_with_its_dropout_and_buffers(tmp_path, data, name):
    saved(tmp_path / "start", name)
    flags = ["--model", tmp_path / "start", *data, "--max-steps", 3, "--batch-size", 2, "--gradient-checkpointing"]
    assert train(tmp_path / "whole", *flags) == 0
    assert train(stopped_run(tmp_path / "stopped", *flags, step=1), "--resume") == 0
    assert_same_run(tmp_path / "stopped", tmp_path / "whole")


@pytest.mark.slow_if(lambda name, flags: (name, len(flags)) != ("qwen3_5_text", 3))
@pytest.mark.parametrize("flags", [[], ["--fsdp"], ["--lora", 2], ["--lora", 2, "--fsdp"]], ids=str)
@pytest.mark.parametrize("name", ["qwen3_5_text", "gpt2", "qwen3_5_moe_text", "zamba2"])
def test_two_processes_train_as_one_does(tmp_path, data, name, flags):
    saved(tmp_path / "start", name, **NO_DROPOUT if name == "gpt2" else {})
    common = ["--model", tmp_path / "start", *data, "--max-steps", 2]
    assert train(tmp_path / "one", *common, "--batch-size", 4, *(x for x in flags if x != "--fsdp")) == 0
    forked_run(tmp_path / "two", *common, "--batch-size", 2, *flags)
    for key in ("loss", "grad_norm", "eval_loss"):
        two, one = ([x[key] for x in read_log(tmp_path / n)["history"] if key in x] for n in ("two", "one"))
        assert two == pytest.approx(one, rel=ROUNDING), key


@pytest.mark.parametrize("name", ["mixtral", pytest.param("gpt_oss", marks=pytest.mark.slow)])
def test_a_routers_loss_counts_once_in_a_step_and_not_in_the_held_out_loss(tmp_path, data, name):
    logs = []
    for weight in (0.0, 0.5):
        saved(start := tmp_path / f"start-{weight}", name, output_router_logits=True, router_aux_loss_coef=weight)
        flags = ["--max-steps", 1, "--batch-size", 2, "--gradient-accumulation", 6, "--learning-rate", 1e-12]
        assert train(tmp_path / str(weight), "--model", start, *data, *flags) == 0
        logs.append(read_log(tmp_path / str(weight)))
    assert logs[0]["held_out_loss"] == pytest.approx(logs[1]["held_out_loss"], rel=ROUNDING)
    # Two of four experts for each token: 2 if they are balanced, and at most 4.
    assert 0.9 < (logs[1]["history"][0]["loss"] - logs[0]["history"][0]["loss"]) / 0.5 < 4


@pytest.fixture
def adapter(tmp_path, data):
    saved(tmp_path / "base", "llama")
    flags = ["--model", tmp_path / "base", "--lora", 2, *data, "--max-steps", 1, "--batch-size", 2]
    assert train(tmp_path / "adapter", *flags) == 0
    return tmp_path / "adapter", flags


def test_models_and_adapters_replace_one_another_only_when_asked(adapter, data, refusal):
    folder, flags = adapter
    (folder / "README.md").write_text("mine")
    whole = ["--model", folder.parent / "base", *data, "--max-steps", 1]
    assert "pass --overwrite" in refusal("train", "--output-dir", folder, *whole)
    for each, name in (whole, "model.safetensors"), (flags, "adapter_model.safetensors"):
        assert train(folder, *each, "--overwrite") == 0
        assert [file.name for file in folder.glob("*.safetensors")] == [name]
    assert (folder / "README.md").read_text() == "mine" and not (folder / "config.json").exists()
    assert "not part of a model of fla-layers" in refusal("train", "--output-dir", whole[1], *whole, "--overwrite")


def test_an_adapter_needs_its_base_and_all_its_weights(adapter, refusal):
    folder, flags = adapter
    base, generate = folder.parent / "base", ["generate", "--model", folder, "--prompt", "w3", "--max-new-tokens", 1]
    assert main(list(map(str, generate))) == 0
    assert "which it would replace" in refusal("train", *flags, "--output-dir", base, "--overwrite")
    assert "is an adapter already" in refusal("train", *flags, "--model", folder, "--output-dir", folder.parent / "b")
    assert "--lora was 2, and is now 3" in refusal("train", "--output-dir", folder, "--resume", "--lora", 3)

    weights = load_file(folder / "adapter_model.safetensors")
    save_file(dict(list(weights.items())[1:]), folder / "adapter_model.safetensors")
    with pytest.warns(UserWarning, match="missing adapter keys"):
        assert "(1 missing in all)" in refusal(*generate)
    save_file({name: x + 1 for name, x in load_file(base / "model.safetensors").items()}, base / "model.safetensors")
    for command in generate, ["train", "--output-dir", folder, "--resume", "--max-steps", 2, "--overwrite"]:
        assert f"{base} is not the one that it was trained on (model.safetensors has changed)" in refusal(*command)
    shutil.rmtree(base)
    assert f"its base model {base} is gone" in refusal(*generate)


def test_an_adapter_on_one_of_our_models_learns(tmp_path, start):
    assert train(tmp_path, *start, "--lora", 4, "--learning-rate", 0.03, "--gradient-checkpointing") == 0
    assert losses(tmp_path)[-1] < losses(tmp_path)[0] - 0.05
    merged, base = load_saved(str(tmp_path))[0], load_saved(str(start[1]))[0]
    assert torch.equal(merged.lm_head.weight, base.lm_head.weight)
    assert not torch.equal(merged.model.layers[0].attn.q_proj.weight, base.model.layers[0].attn.q_proj.weight)


def test_an_adapter_of_a_hub_model_stays_with_its_revision(tmp_path, data, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    saved(first := hub_folder(tmp_path / "hub", "owner/model"), "llama")
    assert train(tmp_path / "out", "--model", "owner/model", "--lora", 2, *data, "--max-steps", 1) == 0
    expected = load_saved(str(tmp_path / "out"))[0].state_dict()
    saved(first.with_name("b" * 40), "llama", intermediate_size=40)
    (first.parents[1] / "refs" / "main").write_text("b" * 40)
    for name, weight in load_saved(str(tmp_path / "out"))[0].state_dict().items():
        assert_close(weight, expected[name], 1e-300, name)


def test_a_bfloat16_base_stays_so_under_its_float32_adapter(tmp_path, data):
    saved(tmp_path / "base", "qwen3_5_text").bfloat16().save_pretrained(tmp_path / "base")
    flags = ["--model", tmp_path / "base", "--lora", 2, *data, "--max-steps", 2]
    dtypes = set()
    with torch.nn.modules.module.register_module_forward_pre_hook(
        lambda module, _: dtypes.add(module.weight.dtype) if isinstance(module, torch.nn.Embedding) else None
    ):
        assert train(tmp_path / "half", *flags, "--precision", "bfloat16") == 0
    assert train(tmp_path / "full", *flags) == 0
    assert dtypes == {torch.bfloat16} and losses(tmp_path / "half") == pytest.approx(
        losses(tmp_path / "full"), rel=0.02
    )
    assert {x.dtype for x in load_file(tmp_path / "half/adapter_model.safetensors").values()} == {torch.float32}


@pytest.mark.parametrize(
    ("name", "options", "flags", "message"),
    [
        ("bert", {}, [], "looks ahead"),
        ("gemma3_text", {"use_bidirectional_attention": True}, [], "looks ahead"),
        ("mpt", {}, [], "the model's limit is 16"),
        ("llama", {"num_key_value_heads": 3}, [], "cannot train --model"),
        ("gpt2", {}, ["--sequence-length", 33], "the model's limit is 32"),
        ("llama", {}, ["--backend", "torch"], "--backend applies to this package's models"),
        ("llama", {}, ["--dense-warmup-steps", 1], "--dense-warmup-steps applies to this package's models"),
    ],
)
def test_what_cannot_be_trained_is_refused(tmp_path, data, refusal, name, options, flags, message):
    saved(tmp_path / "start", name, **options)
    assert message in refusal("train", "--output-dir", tmp_path / "out", "--model", tmp_path / "start", *data, *flags)
    assert not Path(tmp_path / "out").exists()


def test_an_encoder_in_bfloat16_is_refused_too(tmp_path, data, refusal):
    saved(tmp_path / "start", "bert").bfloat16().save_pretrained(tmp_path / "start")
    flags = ["--model", tmp_path / "start", *data, "--lora", 2, "--precision", "bfloat16"]
    assert "looks ahead" in refusal("train", "--output-dir", tmp_path / "out", *flags)


def test_an_adapter_beside_many_stacked_experts_opens_again(tmp_path, data):
    """With 20 layers or more to adapt, PEFT names them by their endings, which its experts have too."""
    saved(tmp_path / "base", "qwen3_moe", num_hidden_layers=5, mlp_only_layers=[0, 1], layer_types=None)
    assert train(tmp_path / "out", "--model", tmp_path / "base", "--lora", 2, *data, "--max-steps", 1) == 0
    loss = oracle_loss(Oracle(load_saved(str(tmp_path / "out"))[0].to(DEVICE)), RECORDS["eval-data"])
    assert read_log(tmp_path / "out")["held_out_loss"] == pytest.approx(loss.item(), rel=ROUNDING)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("target", ["embed_tokens", "lm_head"])
def test_an_adapter_on_one_side_of_tied_weights_is_merged_into_that_side(tmp_path, target):
    saved(tmp_path / "base", "llama", tie_word_embeddings=True)
    config = LoraConfig(r=2, target_modules=[target], init_lora_weights=False, task_type="CAUSAL_LM")
    (adapted := get_peft_model(reopened(tmp_path / "base"), config)).save_pretrained(tmp_path / "adapter")
    load_saved(save_tokenizer(tmp_path / "adapter"))[0].save_pretrained(tmp_path / "merged")
    ids = torch.tensor(RECORDS["data"][:1], device=DEVICE)
    assert_close(reopened(tmp_path / "merged")(ids).logits, adapted(input_ids=ids).logits, ROUNDING)


@pytest.mark.parametrize("flags", [[], ["--lora", 2]], ids=["whole", "lora"])
def test_settings_that_transformers_only_loads_are_saved_too(tmp_path, data, flags):
    saved(start := tmp_path / "start", "llama")
    (start / "generation_config.json").write_text('{"temperature": 0.6}')
    odd = {"return_dict": False, "auto_map": {"AutoModelForCausalLM": "gone.Model"}}
    (start / "config.json").write_text(json.dumps(json.loads((start / "config.json").read_text()) | odd))
    assert train(tmp_path / "out", "--model", start, *data, "--max-steps", 1, *flags) == 0
    assert load_saved(str(tmp_path / "out"))[0].generation_config.temperature == 0.6
    assert all("gone.Model" not in file.read_text() for file in tmp_path.glob("out/*.json"))
