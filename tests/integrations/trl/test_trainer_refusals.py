"""Options that the trainers cannot honour, and releases of TRL whose hooks have moved."""

import pytest
import torch
from datasets import Dataset
from peft import PromptTuningConfig
from trl import GRPOTrainer

from fla_layers.models.shared_prefix import CannotSharePrefixes
from tests.integrations.support import VOCABULARY
from tests.integrations.trl.support import DPO, GRPO, lora, new_model, new_trainer
from tests.models.shared_prefix.support import llama_style


@pytest.mark.parametrize(
    ("kind", "name", "value"),
    [
        (GRPO, "use_vllm", True),
        (GRPO, "use_transformers_continuous_batching", True),
        (GRPO, "use_liger_kernel", True),
        (GRPO, "neftune_noise_alpha", 5.0),
        (DPO, "activation_offloading", True),
        (DPO, "torch_compile", True),
        (DPO, "deepspeed", "zero2.json"),
        (DPO, "fsdp", True),
        (DPO, "parallelism_config", object()),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_an_option_is_refused_before_the_model_is_loaded(kind, name, value, tmp_path):
    args = kind.config(tmp_path, bf16=False)
    setattr(args, name, value)
    with pytest.raises(CannotSharePrefixes, match=f"^{name} is"):
        kind.ours(str(tmp_path / "no model"), None, args)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (dict(cache_implementation="static"), "cache_implementation is 'static'"),
        (dict(generation_kwargs={"guidance_scale": 2.0}), "guidance_scale is 2.0"),
        (dict(given={"peft_config": lora(lora_dropout=0.1)}), "lora_dropout.*Set disable_dropout=True"),
        (dict(given={"peft_config": lora(alora_invocation_tokens=[5])}), "alora_invocation_tokens"),
        (dict(given={"peft_config": PromptTuningConfig("CAUSAL_LM", num_virtual_tokens=2)}), "virtual tokens"),
        (dict(given={"eval_dataset": {"a": Dataset.from_dict({"prompt": ["a"], "image": [None]})}}), "column image"),
        (dict(model=lambda: new_model(attention_dropout=0.1), disable_dropout=True), "attention_dropout is 0.1"),
        (dict(model=lambda: new_model("mixtral", router_jitter_noise=0.1)), "jitter_noise is 0.1"),
        (dict(model=lambda: new_model("ours", mixers=["minimax_sparse"])), "indexer in model.layers.0"),
        (dict(model=lambda: llama_style("gpt2", vocab_size=VOCABULARY), disable_dropout=True), "wpe holds absolute"),
    ],
)
def test_other_obstacles_are_refused_at_construction(options, words, tmp_path):
    with pytest.raises(CannotSharePrefixes, match=words):
        new_trainer(GRPO, tmp_path, **options | {"model": options.get("model", new_model)()})


def test_what_else_a_collator_adds_is_refused(tmp_path):
    trainer = new_trainer(DPO, tmp_path)
    collate = trainer.data_collator
    trainer.data_collator = lambda rows: collate(rows) | {"pixel_values": torch.zeros(4, 3)}
    with pytest.raises(CannotSharePrefixes, match="the batch has pixel_values"):
        trainer.train()
    assert not any("_compiled_call_impl" in vars(model) for model in (trainer.model, trainer.ref_model))


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        (GRPO, "_generate_single_turn"),
        (GRPO, "_get_per_token_logps_and_entropies"),
        (GRPO, "_compute_loss"),
        (DPO, "compute_ref_log_probs"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_a_hook_that_is_gone_or_has_other_parameters_is_named(kind, name, monkeypatch):
    monkeypatch.setattr(kind.stock, name, lambda self, something_new: None)
    with pytest.raises(CannotSharePrefixes, match=rf"TRL .*{name} takes \['something_new'\]"):
        kind.ours("no model")
    monkeypatch.delattr(kind.stock, name)
    with pytest.raises(CannotSharePrefixes, match=f"has no {name}"):
        kind.ours("no model")


def plain_loss(self, model, inputs, *_):
    return model(input_ids=inputs.get("input_ids", inputs.get("prompt_ids"))).logits.mean()


def with_entropy(self, model, inputs):
    ids, mask = inputs["prompt_ids"], inputs["prompt_mask"]
    return self._get_per_token_logps_and_entropies(model, ids, mask, 2, compute_entropy=True)[1].mean()


def copied_inputs(self, generation_batch, prepare=GRPOTrainer._prepare_inputs):
    return dict(prepare(self, generation_batch))


@pytest.mark.parametrize(
    ("kind", "name", "method", "words"),
    [
        (GRPO, "_compute_loss", plain_loss, "never called _get_per_token_logps_and_entropies"),
        (GRPO, "_compute_loss", with_entropy, "the loss depends on the entropy"),
        (GRPO, "_generate_single_turn", lambda *_: ([[3]] * 8, None, None), "never called the model's generate"),
        (GRPO, "_prepare_inputs", copied_inputs, "_buffered_inputs"),
        (DPO, "_compute_loss", plain_loss, "fused_lm_head=True 0 times"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_a_trl_that_goes_another_way_is_noticed(kind, name, method, words, monkeypatch, tmp_path):
    trainer = new_trainer(kind, tmp_path)
    monkeypatch.setattr(kind.stock, name, method)
    with pytest.raises(CannotSharePrefixes, match=words):
        trainer.train()
