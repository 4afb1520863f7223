"""`SharedPrefixDPOTrainer` against TRL's trainer."""

import pytest
from datasets import Dataset

from tests.integrations.trl.support import DPO, PAIRS, assert_same_as_stock, cases, lora, new_trainer, outcome
from tests.models.shared_prefix.support import counting_tokens

UNSORTED = (
    "sigmoid hinge ipo exo_pair nca_pair robust bco_pair sppo_hard apo_zero apo_down discopop sft sigmoid_norm udpo"
)
QUICK = {
    "defaults": dict(gradient_checkpointing=True, pad_to_multiple_of="auto"),
    "lora": dict(given={"peft_config": lora()}, gradient_accumulation_steps=2, gradient_checkpointing=True),
    "weighted losses": dict(
        loss_type=UNSORTED.split(), label_smoothing=0.1, use_weighting=True, ld_alpha=0.5, learning_rate=50.0
    ),
    "precomputed": dict(precompute_ref_log_probs=True, precompute_ref_batch_size=4, max_steps=2),
}
SLOW = {
    "all losses": dict(loss_type=[*UNSORTED.split(), "aot", "aot_unpaired"], label_smoothing=0.1),
    "experts": dict(name="qwen3_moe", gradient_checkpointing=True, router_aux_loss_coef=1.0),
    "precomputed with lora": dict(given={"peft_config": lora()}, precompute_ref_log_probs=True, ld_alpha=0.3),
    **{name: dict(f_divergence_type=name) for name in ("forward_kl", "js_divergence", "alpha_divergence")},
    "keep_start": dict(max_length=28),
    "keep_end": dict(max_length=30, truncation_mode="keep_end"),
    "padding_free": dict(padding_free=True),
    "synced reference": dict(sync_ref_model=True, ref_model_sync_steps=1, max_steps=2),
    "evaluation": dict(given={"eval_dataset": Dataset.from_dict(PAIRS)}, eval_strategy="steps", eval_steps=1),
}


@pytest.mark.parametrize("options", cases(QUICK, SLOW))
def test_gradients_and_metrics_are_the_stock_trainers(options, tmp_path):
    assert_same_as_stock(DPO, tmp_path, **options)


def test_policy_and_reference_read_a_prompt_once_and_give_it_no_logits(tmp_path):
    pairs = Dataset.from_dict({"prompt": ["a" * 40, "b" * 9], "chosen": ["yes", "c"], "rejected": ["no", "d"]})
    trainer = new_trainer(DPO, tmp_path, given={"train_dataset": pairs})
    with counting_tokens(trainer.ref_model.model.embed_tokens, trainer.ref_model.lm_head) as counts:
        passes = outcome(trainer).passes
    assert passes == [49 + 11] and counts == [49 + 11, 0, 11]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:`return_outputs=True`")
def test_compute_metrics_gets_the_plain_batchs_logits(tmp_path):
    given = {"eval_dataset": Dataset.from_dict(PAIRS), "compute_metrics": lambda x: {"mean": x.predictions.mean()}}
    assert_same_as_stock(DPO, tmp_path, given=given, eval_strategy="steps", eval_steps=1)
