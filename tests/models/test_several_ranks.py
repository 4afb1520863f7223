"""Models on several ranks against one process: slices of a sequence, and training under DDP and FSDP2."""

from copy import deepcopy
from functools import partial

import pytest
import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel

from fla_layers import ContextGroup, FLAForSequenceClassification, shared_prefix_logprobs
from fla_layers.models.shared_prefix import CannotSharePrefixes
from tests.helpers import DEVICE, TOLERANCE, assert_close
from tests.models.oracle import next_token_loss
from tests.models.shared_prefix.support import (
    MODELS,
    both_kinds,
    left_padded,
    named_gradients,
    plain_logprobs,
    random_rows,
)
from tests.models.support import EXACT, HYBRID, gradients, make_model, make_tokens

ROUNDING = TOLERANCE[torch.float32]


def loss_of_slice(group, model, lengths, input_ids, mask, cu_seqlens, checkpointing):
    if checkpointing:
        model.gradient_checkpointing_enable()
    context, targets = ContextGroup(group, lengths), F.pad(input_ids[:, 1:], (0, 1), value=-100)
    if cu_seqlens is not None:
        targets[0, cu_seqlens[1:] - 1] = -100
    loss = model(
        context.slice(input_ids),
        None if mask is None else context.slice(mask),
        cu_seqlens=cu_seqlens,
        shift_labels=context.slice(targets),
        num_items_in_batch=(targets != -100).sum(),
        process_group=group,
    ).loss
    return loss.detach(), named_gradients(model, loss)


@pytest.mark.parametrize("lengths", [[81, 59], [2, 71, 0, 67]], ids=["2 ranks", "4 ranks"])
@pytest.mark.parametrize("case", ["dense", "masked", "packed"])
@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.slow_if(lambda lengths, case, checkpointing: ((case == "masked") == checkpointing) == (len(lengths) == 2))
def test_slices_have_the_loss_and_gradients_of_one_process(pool, lengths, case, checkpointing):
    model, input_ids = make_model(torch.float32, mixers=HYBRID).train(), make_tokens(1 if case == "packed" else 2, 140)
    mask = (torch.rand(2, 140) < 0.7).to(DEVICE) if case == "masked" else None
    cu_seqlens = torch.tensor([0, 2, 9, 100, 140], device=DEVICE) if case == "packed" else None
    results = pool.run(len(lengths), loss_of_slice, model, lengths, input_ids, mask, cu_seqlens, checkpointing)
    expected = model(input_ids, mask, cu_seqlens=cu_seqlens, labels=input_ids).loss
    assert_close(sum(loss for loss, _ in results), expected, ROUNDING, "loss")
    for name, gradient in named_gradients(model, expected).items():
        assert_close(sum(found[name] for _, found in results), gradient, ROUNDING, name)


def raise_on_bad_calls(group):
    model, tokens = make_model(torch.float32), make_tokens(2, 4)
    assert len(model(tokens, process_group=group)) == 1  # no cache, though the model is not training
    calls = {
        "labels came with process_group": {"labels": tokens},
        "expected num_items_in_batch too": {"shift_labels": tokens},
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


def shard(model, group, *units, **options):
    mesh = DeviceMesh.from_group(group, "cpu")
    for unit in (*model.model.layers, *units, model):
        fully_shard(unit, mesh=mesh, **{"reshard_after_forward": True} | options)
    return model


def shard_the_head_alone(model, group):
    return shard(model, group, model.lm_head)


def shard_as_accelerate_does(model, group):
    fully_shard(
        [model.model.norm, model.lm_head], mesh=DeviceMesh.from_group(group, "cpu"), reshard_after_forward=False
    )
    return shard(model, group, model.get_input_embeddings())


def weights_after_training(group, name, wrap):
    """Two steps of two calls each, and a call without gradients between backward pass and update."""
    torch.manual_seed(0)
    alone = MODELS[name]().cpu().double().train()
    model, before = deepcopy(alone), deepcopy(alone.state_dict())
    batches = [[x.cpu() for x in left_padded(random_rows(seed, count=3 + 4 * seed))] for seed in range(2)]
    model.gradient_checkpointing_enable()
    wrapped = wrap(model, group)
    logprobs = partial(shared_prefix_logprobs, wrapped, *batches[group.rank()], chunk_size=8)
    optimizer = torch.optim.SGD([{"params": each.parameters()} for each in (alone, model)], lr=1e-3, foreach=False)
    for _ in range(2):
        sum(plain_logprobs(alone, *batch).sum() for batch in batches).backward()
        (logprobs() * 2 if wrap is wrap_in_ddp else logprobs() + logprobs()).sum().backward()  # the ranks' mean counts
        with torch.no_grad():
            logprobs()
        optimizer.step()
        optimizer.zero_grad()
    after = {name: x if wrap is wrap_in_ddp else x.full_tensor() for name, x in model.state_dict().items()}
    return [{name: x - before[name] for name, x in weights.items()} for weights in (after, alone.state_dict())]


@both_kinds
@pytest.mark.parametrize("wrap", [wrap_in_ddp, shard, shard_the_head_alone, shard_as_accelerate_does])
@pytest.mark.slow_if(lambda name, wrap: name == "llama" and wrap in (wrap_in_ddp, shard_the_head_alone))
def test_each_rank_may_have_its_own_prefix_tree(pool, name, wrap):
    for found, expected in pool.run(2, weights_after_training, name, wrap):
        for weight, change in found.items():
            assert_close(change, expected[weight], ROUNDING, weight)


def dtype_under_mixed_precision(group):
    model = shard(
        MODELS["llama"]().cpu(), group, mp_policy=MixedPrecisionPolicy(torch.bfloat16, output_dtype=torch.bfloat16)
    )
    logprobs = shared_prefix_logprobs(model, torch.tensor([[1, 2, 3]]))
    logprobs.sum().backward()
    assert all(weight.grad is not None for weight in model.parameters())
    return logprobs.dtype


def test_fsdp_does_not_round_the_result(pool):
    assert pool.run(2, dtype_under_mixed_precision) == [torch.float32] * 2


def raise_on_a_sharded_part_of_the_head(group):
    model = MODELS["llama"]().cpu()
    model.lm_head = torch.nn.Sequential(model.lm_head)
    with pytest.raises(CannotSharePrefixes, match="gathers its output layer anew"):
        shared_prefix_logprobs(shard(model, group, model.lm_head[0]), torch.tensor([[1, 2]]))


def test_a_head_that_communicates_in_each_call_is_refused(pool):
    pool.run(2, raise_on_a_sharded_part_of_the_head)


def hook_the_sharded_head(model, group):
    shard_the_head_alone(model, group).lm_head.register_forward_hook(lambda _, inputs, logits: logits.tanh())
    return model


def train_without_logits(group, wrap):
    """Two calls add up, after one without gradients. The ranks have different numbers of tokens."""
    torch.manual_seed(0)
    alone, batches = make_model(num_hidden_layers=1).cpu().train(), [make_tokens(1, n).cpu() for n in (2, 11)]
    model, own = deepcopy(alone), batches[group.rank()]
    loss = partial(wrap(model, group), own, labels=own, return_logits=False)
    with torch.no_grad():
        loss()
    for _ in range(2):
        loss().loss.backward()
    found = [x.grad if wrap is wrap_in_ddp else x.grad.full_tensor() for x in model.parameters()]
    finish = torch.tanh if wrap is hook_the_sharded_head else torch.clone
    expected = sum(next_token_loss(finish(alone(tokens).logits), tokens) for tokens in batches)
    return torch.cat([x.flatten() for x in found]), gradients(alone, expected)


@pytest.mark.parametrize(
    "wrap", [wrap_in_ddp, shard, shard_the_head_alone, shard_as_accelerate_does, hook_the_sharded_head]
)
def test_the_loss_without_logits(pool, wrap):
    for found, expected in pool.run(2, train_without_logits, wrap):
        assert_close(found, expected, EXACT)
