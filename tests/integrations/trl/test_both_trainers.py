"""What holds for both trainers: other models, two processes, and the model afterwards."""

import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from accelerate.state import AcceleratorState

from tests.integrations.support import tokens
from tests.integrations.trl.support import (
    DPO,
    GRPO,
    assert_same_as_stock,
    assert_same_outcome,
    both_outcomes,
    both_trainers,
    lora,
    new_model,
    new_trainer,
)


@both_trainers
@pytest.mark.parametrize(
    "name",
    [
        "ours",
        "patched qwen3_5_text",
        "qwen3_5_text",
        "patched llama",
        "mistral",
        "granite",
        "mixtral",
        "qwen3_5_moe_text",
        "patched qwen3_5_moe_text",
        "patched granitemoehybrid",
    ],
)
@pytest.mark.parametrize("with_lora", [False, True], ids=["full", "lora"])
@pytest.mark.slow_if(
    lambda kind, name, with_lora: with_lora or (name, kind) not in [("ours", DPO), ("patched qwen3_5_text", GRPO)]
)
def test_other_models_learn_as_under_the_stock_trainer(kind, name, with_lora, tmp_path):
    given = {"peft_config": lora(target_modules=["q_proj", "v_proj", "o_proj"])} if with_lora else None
    assert_same_as_stock(kind, tmp_path, name, given, beta=0.1, gradient_checkpointing=True)


def on_two_ranks(group, kinds, folder, options):
    """accelerate knows only the default group, and finds its rank in the environment."""
    ranks = {"RANK": group.rank(), "LOCAL_RANK": group.rank(), "WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 2, "CI": 1}
    world, dist.group.WORLD = dist.group.WORLD, group
    try:
        with mock.patch.dict(os.environ, {name: str(value) for name, value in ranks.items()}, OMP_NUM_THREADS="1"):
            return [both_outcomes(kind, folder, use_cpu=True, ddp_backend="gloo", **options) for kind in kinds]
    finally:
        AcceleratorState._reset_state(reset_partial_state=True)
        dist.group.WORLD = world


@pytest.mark.parametrize(
    "options",
    [{"given": {"peft_config": lora()}}, {"max_steps": 2}, {"name": "qwen3_moe"}],
    ids=["lora", "full", "experts"],
)
@pytest.mark.slow_if(lambda options: "given" not in options)
def test_two_processes_follow_the_stock_trainers(options, pool, tmp_path):
    options = dict(beta=0.1, gradient_checkpointing=True) | options
    first, second = pool.run(2, on_two_ranks, [GRPO, DPO], tmp_path, options)
    for outcomes, others in zip(first, second, strict=True):
        assert_same_outcome(*outcomes)
        assert_same_outcome(*others)
        assert torch.equal(outcomes[0].change, others[0].change)
        assert outcomes[0].passes != others[0].passes


@both_trainers
@pytest.mark.slow_if(lambda kind: kind is DPO)
def test_the_model_is_left_as_the_stock_trainer_leaves_it_and_reloads(kind, tmp_path):
    ours, stock = (new_trainer(kind, tmp_path, stock=x, gradient_checkpointing=True) for x in (False, True))
    states = []
    for trainer in (stock, ours):
        trainer.train()
        states.append([(set(vars(x)), x.training, len(x._forward_hooks)) for x in trainer.model.modules()])
    assert states[0] == states[1]
    assert ours.model.config.to_dict() == stock.model.config.to_dict()
    ours.save_model(tmp_path / "saved")
    loaded, ids = type(new_model()).from_pretrained(tmp_path / "saved").to(ours.model.device), tokens(2, 6)
    assert torch.equal(loaded(ids).logits, ours.model.eval()(ids).logits)
    assert torch.equal(loaded.generate(ids, max_new_tokens=3), ours.model.generate(ids, max_new_tokens=3))
