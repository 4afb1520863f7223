"""`SharedPrefixGRPOTrainer` against TRL's trainer."""

import pytest
import torch
from datasets import Dataset
from trl.chat_template_utils import qwen3_chat_template
from trl.trainer import grpo_trainer

from fla_layers.cli.data.byte_tokenizer import byte_tokenizer
from fla_layers.integrations.trl import SharedPrefixGRPOTrainer
from fla_layers.integrations.trl.micro_batches import rows_per_pass
from tests.helpers import relative_error
from tests.integrations.trl.support import (
    DPO,
    GRPO,
    PROMPTS,
    assert_same_as_stock,
    assert_same_outcome,
    both_outcomes,
    cases,
    lora,
    new_model,
    new_trainer,
    outcome,
)
from tests.models.graphs import count_replays, real_on_a_gpu


def rollout(prompts, trainer):
    """With tokens that the environment wrote."""
    completions = [torch.randint(3, 50, (2 + row % 3,)).tolist() for row in range(len(prompts))]
    masks = [[1, 0, *[1] * (len(ids) - 2)] for ids in completions]
    ids = trainer.processing_class(prompts)["input_ids"]
    return {"prompt_ids": ids, "completion_ids": completions, "logprobs": None, "env_mask": masks}


EVALUATION = dict(eval_strategy="steps", eval_steps=1, per_device_eval_batch_size=8)
QUICK = {
    "defaults": dict(gradient_checkpointing=True, pad_to_multiple_of="auto"),
    "lora": dict(given={"peft_config": lora()}, beta=0.1, gradient_checkpointing=True, temperature=0.7),
    "two steps a generation": dict(steps_per_generation=4, max_steps=2, pad_to_multiple_of=None),
    "bnpo": dict(loss_type="bnpo"),
    "entropy bonus": dict(entropy_coef=0.5),
    "experts": dict(name="qwen3_moe", router_aux_loss_coef=1.0),
}
SLOW = {
    **{name: dict(loss_type=name) for name in ("grpo", "dr_grpo", "cispo", "sapo", "vespo", "luspo")},
    "two iterations": dict(num_iterations=2, max_steps=2, beta=0.1, pad_to_multiple_of=None, epsilon=0.01),
    "sequence level": dict(importance_sampling_level="sequence", loss_type="grpo", num_iterations=2, max_steps=2),
    "entropy quantile": dict(top_entropy_quantile=0.4),
    "adaptive entropy": dict(use_adaptive_entropy=True, entropy_coef=0.3, entropy_target=9.0, max_steps=2),
    "off-policy mask": dict(off_policy_mask_threshold=0.0, num_iterations=2, max_steps=2, delta=1.5),
    "truncated": dict(mask_truncated_completions=True, pad_to_multiple_of=None),
    "filtered sampling": dict(top_k=9, top_p=0.9, min_p=0.01, repetition_penalty=1.2),
    "two generations a step": dict(steps_per_generation=2, gradient_accumulation_steps=4),
    "steps across generations": dict(
        per_device_train_batch_size=2, steps_per_generation=6, gradient_accumulation_steps=4, max_steps=5
    ),
    "no common divisor": dict(steps_per_generation=2, gradient_accumulation_steps=3, max_steps=3),
    "split groups": dict(per_device_train_batch_size=2, gradient_accumulation_steps=4),
    "reentrant": dict(
        given={"peft_config": lora()}, gradient_checkpointing=True,
        gradient_checkpointing_kwargs={"use_reentrant": True}
    ),
    "dropout disabled": dict(given={"peft_config": lora(lora_dropout=0.1)}, disable_dropout=True),
    "trained head": dict(given={"peft_config": lora(modules_to_save=["lm_head"])}, beta=0.1),
    "synced reference": dict(beta=0.1, sync_ref_model=True, ref_model_sync_steps=1, max_steps=2),
    "float32 head": dict(cast_lm_head_to_fp32=True, beta=0.1),
    "rollout": dict(given={"rollout_func": rollout}),
    "evaluation": dict(given={"eval_dataset": Dataset.from_dict({"prompt": PROMPTS})}, max_steps=2, **EVALUATION),
    "iterable": dict(given={"train_dataset": Dataset.from_dict({"prompt": PROMPTS}).to_iterable_dataset()}),
}  # fmt: skip


@pytest.mark.filterwarnings("ignore:You are using `rollout_func`")
@pytest.mark.parametrize("options", cases(QUICK, SLOW))
def test_gradients_metrics_and_random_draws_are_the_stock_trainers(options, tmp_path):
    assert_same_as_stock(GRPO, tmp_path, **options)


@pytest.mark.slow
def test_a_turn_after_a_tool_call_is_shared_too(monkeypatch, tmp_path):
    def echo(text: str) -> str:
        """Repeats.

        Args:
            text: What to repeat.
        """
        return text

    def parse(tokenizer, ids, **_):
        call = {"type": "function", "function": {"name": "echo", "arguments": {"text": "x"}}}
        return {"role": "assistant", "content": ""} | ({"tool_calls": [call]} if ids[0] % 2 else {})

    monkeypatch.setattr(grpo_trainer, "parse_response", parse)
    outcomes = []
    for stock in (False, True):
        tokenizer = byte_tokenizer()
        tokenizer.add_special_tokens({"eos_token": "<|im_end|>"})
        tokenizer.chat_template = qwen3_chat_template
        model = new_model(vocab_size=len(tokenizer))
        model.generation_config.eos_token_id = [*range(0, len(tokenizer), 2), tokenizer.eos_token_id]
        chats = Dataset.from_dict({"prompt": [[{"role": "user", "content": text}] for text in PROMPTS]})
        given = {"tools": [echo], "train_dataset": chats, "processing_class": tokenizer}
        options = dict(max_completion_length=150, max_tool_calling_iterations=1)
        outcomes.append(outcome(new_trainer(GRPO, tmp_path, model, stock, given, **options)))
    assert outcomes[0].logs[0]["tools/call_frequency"] > 0
    assert_same_outcome(*outcomes)


def test_each_pass_has_a_prompt_once(tmp_path):
    prompts = Dataset.from_dict({"prompt": ["a" * 40, "b" * 40]})
    given = {"train_dataset": prompts, "peft_config": lora()}
    ours = outcome(new_trainer(GRPO, tmp_path, given=given, beta=0.1))
    prefill, *steps, reference, first, second = ours.passes
    assert prefill == 80 and set(steps) == {8}
    assert reference == first + second
    assert 40 < first <= 60 and 40 < second <= 60


def test_a_subclass_with_its_own_loss_keeps_the_stock_micro_batches(tmp_path):
    class Mine(SharedPrefixGRPOTrainer):
        def _compute_loss(self, model, inputs):
            return super()._compute_loss(model, inputs)

    assert not new_trainer(GRPO._replace(ours=Mine), tmp_path).can_regroup()


@pytest.mark.parametrize(("own", "size"), [(1, 12), (10, 8), (11, 4), (40, 2)])
def test_a_pass_without_gradients_takes_the_rows_whose_tree_fits_in_a_micro_batch(own, size):
    input_ids = torch.cat(
        [(torch.arange(12)[:, None] // 4).expand(12, 20), torch.arange(12)[:, None].expand(12, own)], 1
    )
    batch_size = 4 if own < 40 else 2
    assert rows_per_pass(input_ids, torch.ones_like(input_ids), batch_size) == size


@pytest.mark.slow
def test_resuming_within_a_generation_follows_the_stock_trainer(tmp_path):
    outcomes = []
    for stock in (False, True):
        folder, options = tmp_path / str(stock), dict(steps_per_generation=4, max_steps=3, stock=stock)
        new_trainer(GRPO, folder, save_strategy="steps", save_steps=1, **options).train()
        outcomes.append(outcome(new_trainer(GRPO, folder, **options), resume_from_checkpoint=folder / "checkpoint-1"))
    assert_same_outcome(*outcomes)


@pytest.mark.slow
@pytest.mark.parametrize("in_float32", [False, True])
def test_mixed_precision_is_as_accurate_as_the_stock_trainers(in_float32, tmp_path):
    fixed = [[3 + row, 9, 4 + row % 3] for row in range(8)]

    def same_rollout(prompts, trainer):
        return {"prompt_ids": trainer.processing_class(prompts)["input_ids"], "completion_ids": fixed, "logprobs": None}

    options = dict(given={"rollout_func": same_rollout}, cast_lm_head_to_fp32=in_float32, beta=0.1)
    exact = outcome(new_trainer(GRPO, tmp_path, stock=True, **options)).change
    ours, stock = (relative_error(x.change, exact) for x in both_outcomes(GRPO, tmp_path, bf16=True, **options))
    assert 1e-4 < ours < 2 * stock


REPLAYED = {"defaults": {}, "lora": dict(given={"peft_config": lora()})}
ALSO_REPLAYED = {
    "no checkpointing": dict(gradient_checkpointing=False),
    "float32": dict(bf16=False),
    "after another trainer": dict(is_second=True),
    **{name: dict(name=name) for name in ("ours", "patched llama", "qwen3_5_text", "patched qwen3_5_text")},
}


@pytest.mark.parametrize(
    "options",
    [pytest.param(*x.values, id=x.id, marks=[*x.marks, *real_on_a_gpu]) for x in cases(REPLAYED, ALSO_REPLAYED)],
)
def test_decoding_steps_are_replayed_in_the_stock_trainers_precision(options, monkeypatch, tmp_path):
    options = dict(bf16=True, gradient_checkpointing=True, max_completion_length=10, max_steps=2) | options
    options["generation_kwargs"], name = {"min_new_tokens": 10}, options.pop("name", "llama")
    model = new_model(name)
    if options.pop("is_second", False):
        new_trainer(DPO, tmp_path, model, bf16=True).train()
    replays, trainer = count_replays(monkeypatch), new_trainer(GRPO, tmp_path, model, **options)
    linear, dtypes = torch.nn.functional.linear, set()

    def noting(x, weight, *bias):
        result = linear(x, weight, *bias)
        if x.shape[:2] == (8, 1):
            dtypes.add(result.dtype)
        return result

    monkeypatch.setattr(torch.nn.functional, "linear", noting)
    trainer.train()
    assert len(replays) >= 2 * 8  # of 2 * 9 steps
    ours = set(dtypes)
    dtypes.clear()
    new_trainer(GRPO, tmp_path, new_model(name), stock=True, **options | {"max_steps": 1}).train()
    assert ours == dtypes
