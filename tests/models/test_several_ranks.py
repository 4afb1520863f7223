"""Models on several ranks against one process: slices of a sequence, and prefix trees under DDP and FSDP2."""

import pytest
import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel

from fla_layers import ContextGroup, FLAForSequenceClassification, shared_prefix_logprobs
from fla_layers.models.shared_prefix import CannotSharePrefixes
from tests.helpers import DEVICE, TOLERANCE, assert_close
from tests.models.shared_prefix.support import (
    MODELS,
    both_kinds,
    left_padded,
    named_gradients,
    plain_logprobs,
    random_rows,
)
from tests.models.support import HYBRID, make_model, make_tokens

ROUNDING = TOLERANCE[torch.float32]


def loss_of_slice(group, model, lengths, input_ids, mask, cu_seqlens, checkpointing):
    if checkpointing:
        model.gradient_checkpointing_enable()
    context, targets = ContextGroup(group, lengths), F.pad(input_ids[:, 1:], (0, 1), value=-100)
    loss = model(
        context.slice(input_ids),
        None if mask is None else context.slice(mask),
        cu_seqlens=cu_seqlens,
        shift_labels=context.slice(targets),
        num_items_in_batch=(targets != -100).sum(),
        process_group=group,
    ).loss
    return loss.detach(), named_gradients(model, loss)


@pytest.mark.parametrize("lengths", [[81, 59], [2, 70, 1, 67]], ids=["2 ranks", "4 ranks"])
@pytest.mark.parametrize("case", ["dense", "masked", "packed"])
@pytest.mark.parametrize("checkpointing", [False, True])
def test_slices_have_the_loss_and_gradients_of_one_process(pool, lengths, case, checkpointing):
    model, input_ids = make_model(torch.float32, mixers=HYBRID).train(), make_tokens(1 if case == "packed" else 2, 140)
    mask = (torch.rand(2, 140) < 0.7).to(DEVICE) if case == "masked" else None
    cu_seqlens = torch.tensor([0, 2, 9, 100, 140], device=DEVICE) if case == "packed" else None
    results = pool.run(len(lengths), loss_of_slice, model, lengths, input_ids, mask, cu_seqlens, checkpointing)
    expected = model(input_ids, mask, cu_seqlens=cu_seqlens, labels=input_ids).loss
    assert_close(sum(loss for loss, _ in results), expected, ROUNDING, "loss")
    for name, gradient in named_gradients(model, expected).items():
        assert_close(sum(gradients[name] for _, gradients in results), gradient, ROUNDING, name)


def raise_on_bad_calls(group):
    model, tokens = make_model(torch.float32), make_tokens(2, 4)
    assert len(model(tokens, process_group=group)) == 1  # no cache, though the model is not training
    calls = {
        "labels came with process_group": {"labels": tokens},
        "position_ids came with process_group": {"position_ids": tokens},
        "came with a cache": {"use_cache": True},
        "batch": {"cu_seqlens": torch.tensor([0, 8, 16])},
    }
    for words, arguments in calls.items():
        with pytest.raises(ValueError, match=words):
            model(tokens, process_group=group, **arguments)
    with pytest.raises(ValueError, match=r"batch sizes \[1, 2\]"):
        model(tokens[: 1 + group.rank()], process_group=group)
    with pytest.raises(TypeError, match="process_group"):
        make_model(torch.float32, FLAForSequenceClassification)(tokens, process_group=group)


def test_bad_calls_are_named_on_every_rank(pool):
    pool.run(2, raise_on_bad_calls)


def wrap_in_ddp(model, group):
    return DistributedDataParallel(model, process_group=group, find_unused_parameters=True)


def shard(model, group, *more):
    for module in (*model.model.layers, *more, model):
        fully_shard(module, mesh=DeviceMesh.from_group(group, "cpu"), reshard_after_forward=True)
    return model


def gradients_through_wrapper(group, name, wrap):
    torch.manual_seed(0)
    model = MODELS[name]().cpu().train()
    batches = [[x.cpu() for x in left_padded(random_rows(seed, count=3 + 4 * seed))] for seed in range(2)]
    expected = named_gradients(model, sum(plain_logprobs(model, *batch).sum() for batch in batches))
    model.gradient_checkpointing_enable()
    wrapped = wrap(model, group)
    for _ in range(2):
        shared_prefix_logprobs(wrapped, *batches[group.rank()], chunk_size=8).sum().backward()
    found = {name: weight.grad for name, weight in model.named_parameters()}
    return {name: x.full_tensor() if wrap is shard else x for name, x in found.items()}, expected


@both_kinds
@pytest.mark.parametrize("wrap", [wrap_in_ddp, shard])
def test_each_rank_may_have_its_own_prefix_tree(pool, name, wrap):
    for found, expected in pool.run(2, gradients_through_wrapper, name, wrap):
        for weight, gradient in found.items():
            assert_close(gradient, expected[weight], ROUNDING, weight)  # twice the mean of two ranks


def raise_on_a_sharded_head(group):
    model = MODELS["llama"]().cpu()
    with pytest.raises(CannotSharePrefixes, match="shards its output layer separately"):
        shared_prefix_logprobs(shard(model, group, model.lm_head), torch.tensor([[1, 2]]))


def test_a_separately_sharded_head_is_refused(pool):
    pool.run(2, raise_on_a_sharded_head)
