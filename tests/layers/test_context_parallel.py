"""Slices of a sequence on several ranks, against the float64 oracle on the whole of it."""

import random
from collections import Counter
from contextlib import ExitStack, contextmanager
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from fla_layers import ContextGroup
from fla_layers.runtime import gpu
from fla_layers.runtime.collectives import all_gather, start_all_to_all
from tests.helpers import DEVICE, assert_close
from tests.layers.oracle import float64_weights, mix_batch
from tests.layers.support import (
    CONVOLUTION,
    STEPPED,
    layer_tolerance,
    make_cascade,
    make_case,
    make_input,
    make_layer,
    stepped_case,
)
from tests.ops.gla.test_tilings import SMALL_CARD

LAYERS = {
    "gla": (make_layer, {}),
    # Without a feature map and with this epsilon, the gradients are well-conditioned enough for bfloat16.
    "convolution": (make_layer, CONVOLUTION | {"feature_map": None, "norm_eps": 1e-2}),
    "shared convolution": (make_layer, {"use_short_conv": True, "share_conv_kernel": True}),
    "softmax": (make_cascade, {"num_kv_heads": 2}),
    "window": (make_cascade, {"num_kv_heads": 2, "window": 6}),
    **{name: stepped_case(name) for name in STEPPED},
}
CASES = ["dense", "masked", "packed", "masked and packed"]
EXCHANGES = ["all_gather", "all_reduce", "all_to_all_single", "broadcast", "send", "recv", "isend", "irecv", "barrier"]


def run_slice(group, layer, x, cotangent, lengths, call, bare=False):
    context = ContextGroup(group, lengths)
    x = context.slice(x).detach().requires_grad_()
    call = {name: context.slice(value) if name == "attention_mask" else value for name, value in call.items()}
    output = layer(x, **call, process_group=group if bare else context)
    return output.detach(), *torch.autograd.grad(output, [x, *layer.parameters()], context.slice(cotangent))


def assert_slices_match_oracle(pool, name, lengths, batch, call, dtype=torch.float64, backend="torch", work=run_slice):
    make, options = LAYERS[name]
    layer, x = make(dtype, **options, backend=backend), make_input(batch, sum(lengths), dtype)
    cotangent = torch.randn_like(x)
    outputs, dx, *parts = zip(*pool.run(len(lengths), work, layer, x, cotangent, lengths, call), strict=True)

    weights, exact_x = float64_weights(layer), x.detach().double().cpu().requires_grad_()
    expected = mix_batch(weights, exact_x, **{name: value.cpu() for name, value in call.items()}, **options)
    wanted = expected, *torch.autograd.grad(expected, [exact_x, *weights.values()], cotangent.double().cpu())
    found = torch.cat(outputs, 1), torch.cat(dx, 1), *(sum(x.double() for x in part) for part in parts)
    for label, actual, exact in zip(["output", "x", *weights], found, wanted, strict=True):
        assert_close(actual, exact, layer_tolerance(dtype), f"{label}, lengths {lengths}, {call}")


def run_slice_of_bare_group(*arguments):
    return run_slice(*arguments, bare=True)


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("lengths", [[23, 7], [3, 9, 1, 17]], ids=["2 ranks", "4 ranks"])
@pytest.mark.slow_if(lambda case, lengths: (case in ("dense", "masked and packed")) == (len(lengths) == 2))
def test_uneven_slices_equal_the_whole(pool, name, case, lengths):
    assert_slices_match_oracle(pool, name, lengths, *make_case(case, 30), work=run_slice_of_bare_group)


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.slow_if(lambda name: name == "gla")  # it stays with either kind of convolution
def test_random_slices_documents_and_masks(pool, name):
    """Slices that are empty or shorter than a convolution, and documents that start on a slice's edge."""
    draw = random.Random(0)
    for _ in range(8 if name in STEPPED else 25):
        lengths = [draw.choice([0, 1, 2, 5, 9]) for _ in range(draw.randint(1, 4))]
        lengths[draw.randrange(len(lengths))] += 6
        time, call = sum(lengths), {}
        if draw.random() < 0.6:
            starts = draw.choices(range(3, time + 1), k=draw.randint(0, 3))
            call["cu_seqlens"] = torch.tensor([0, *sorted(starts), time])
        batch = 1 if call else draw.randint(1, 3)
        if draw.random() < 0.5:
            call["attention_mask"] = (torch.rand(batch, time) < 0.6).index_fill(1, torch.tensor([0, 2]), 1).to(DEVICE)
        assert_slices_match_oracle(pool, name, lengths, batch, call)


@pytest.mark.parametrize(
    "name", ["convolution", "softmax", "window", *(pytest.param(name, marks=pytest.mark.gpu) for name in STEPPED)]
)
@pytest.mark.parametrize("case", ["dense", "masked and packed"])
@pytest.mark.parametrize("dtype", [torch.float32, pytest.param(torch.bfloat16, marks=pytest.mark.gpu)])
@pytest.mark.slow_if(lambda name, case: (name == "softmax") != (case == "dense"))
def test_the_kernels_give_the_same(pool, name, case, dtype):
    assert_slices_match_oracle(pool, name, [70, 3, 67], *make_case(case, 140), dtype, backend="triton")


def run_slice_on_a_small_card(*arguments):
    with mock.patch.object(gpu, "_query", lambda _: SMALL_CARD):
        return run_slice(*arguments)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dtype", "work"),
    [(torch.float32, run_slice), (torch.bfloat16, run_slice), (torch.bfloat16, run_slice_on_a_small_card)],
)
@pytest.mark.parametrize("head_size", [64, 128, 256])
@pytest.mark.parametrize("packed", [False, True])
def test_each_gla_tiling_hands_its_state_on_from_slices_that_are_split_again(pool, dtype, work, head_size, packed):
    layer = make_layer(dtype, num_heads=1, expand_k=head_size / 64, expand_v=head_size / 32, gate_logit_normalizer=2000)
    x, lengths = make_input(1, 5000, dtype), [2300, 2700]
    call, cotangent = {"cu_seqlens": torch.tensor([0, 100, 4900, 5000])} if packed else {}, torch.randn_like(x)
    outputs, dx, *parts = zip(*pool.run(2, work, layer, x, cotangent, lengths, call), strict=True)
    found = torch.cat(outputs, 1), torch.cat(dx, 1), *(sum(x.double() for x in part) for part in parts)
    layer.double().backend, x = "torch", x.detach().double().requires_grad_()
    expected = layer(x, **call)
    wanted = expected, *torch.autograd.grad(expected, [x, *layer.parameters()], cotangent.double())
    for actual, exact in zip(found, wanted, strict=True):
        assert_close(actual, exact, layer_tolerance(dtype))


def exchange_over_nccl(_):
    group = dist.new_group([dist.get_rank()], backend="nccl", use_local_synchronization=True)
    x = torch.randn(3, 2, 5, device=DEVICE, requires_grad=True)
    gathered = all_gather(x, group)
    assert torch.equal(gathered, x[None]) and torch.equal(torch.autograd.grad(gathered, x, gathered)[0], x)
    for rows in (3, 0):
        assert torch.equal(start_all_to_all(x.detach()[:rows], [rows], [rows], group)(), x[:rows])


@pytest.mark.gpu
def test_nccl_takes_both_exchanges_in_a_group_of_one(pool):
    pool.run(1, exchange_over_nccl)


def run_slice_compiled(group, layer, *arguments):
    layer.compile(backend="aot_eager")
    return run_slice(group, layer, *arguments)


@pytest.mark.parametrize("name", ["convolution", "shared convolution", "window"])
@pytest.mark.slow_if(lambda name: name == "convolution")  # it compiles three convolutions instead of one
def test_compiled_layers_give_the_same(pool, name):
    assert_slices_match_oracle(pool, name, [23, 7], *make_case("packed", 30), work=run_slice_compiled)


@contextmanager
def counting_exchanges():
    """Each call of torch.distributed, with the bytes that this rank puts in."""
    calls = []

    def counted(name, function):
        def call(*arguments, **options):
            calls.append((name, arguments[name in ("all_gather", "all_to_all_single")].nbytes))
            return function(*arguments, **options)

        return call

    with ExitStack() as stack:
        for name in EXCHANGES:
            stack.enter_context(mock.patch.object(dist, name, counted(name, getattr(dist, name))))
        yield calls


def exchanges_of(group, layer, batch, length, cu_seqlens=None):
    x, context = make_input(batch, length, torch.float32), ContextGroup.even(group, length * group.size())
    with counting_exchanges() as forward:
        output = layer(x, cu_seqlens=cu_seqlens, process_group=group if cu_seqlens is None else context)
    with counting_exchanges() as backward:
        output.sum().backward()
    return forward, backward


@pytest.mark.parametrize("ranks", [2, 4])
@pytest.mark.parametrize("length", [10, 1000])
@pytest.mark.parametrize("packed", [False, True])
def test_gla_exchanges_one_state_and_decay_at_any_length(pool, ranks, length, packed):
    batch, cu_seqlens = (1, torch.tensor([0, 3, 7, 13, ranks * length])) if packed else (2, None)
    decay = batch * 4 * 8 * 4  # heads, key size, bytes
    state = decay * 16
    layer = make_layer(torch.float32, backend="torch")
    expected = [("all_gather", state + decay)], [("all_gather", state)]
    assert pool.run(ranks, exchanges_of, layer, batch, length, cu_seqlens) == [expected] * ranks

    tail = batch * 3 * (32 + 32 + 64 + 1) * 4  # tokens, channels of q, k, v and the mark, bytes
    layer = make_layer(torch.float32, backend="torch", use_short_conv=True)
    expected = [("all_gather", tail), *expected[0]], [*expected[1], ("all_reduce", ranks * tail)]
    assert pool.run(ranks, exchanges_of, layer, batch, length, cu_seqlens) == [expected] * ranks


@pytest.mark.parametrize(
    ("window", "boundaries", "tokens_sent"),
    [
        (None, [0, 40], [30, 20, 10, 0]),
        (4, [0, 40], [3, 3, 3, 0]),
        (14, [0, 40], [13, 13, 10, 0]),
        (None, [0, 8, 20, 25, 40], [2, 0, 5, 0]),
    ],
)
def test_softmax_sends_only_the_keys_that_are_seen(pool, window, boundaries, tokens_sent):
    layer = make_cascade(torch.float32, num_kv_heads=2, window=window, backend="torch")
    results = pool.run(4, exchanges_of, layer, 1, 10, torch.tensor(boundaries))
    token = 2 * 2 * 16 * 4  # key and value, heads, head size, bytes
    assert [sum(size for _, size in forward) for forward, _ in results] == [tokens * token for tokens in tokens_sent]
    assert sum(size for _, backward in results for _, size in backward) == 2 * sum(tokens_sent) * token


def bytes_saved(group, layer):
    saved, x = Counter(), make_input(1, 50)
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.update({x.shape: x.nbytes}), lambda x: x):
        layer(x, process_group=group)
    return saved.total()


def test_no_rank_keeps_the_keys_of_others(pool):
    layer = make_cascade(backend="torch")
    assert pool.run(4, bytes_saved, layer) == pool.run(1, bytes_saved, layer) * 4


def raise_on_bad_calls(group, layer):
    x, boundaries = make_input(1, 5), torch.tensor([0, 2, 5])
    with pytest.raises(ValueError, match="process_group came with a cache"):
        layer(x, cache=layer.new_cache(), process_group=group)
    with pytest.raises(TypeError, match="group that this process belongs to"):
        layer(x, process_group=dist.GroupMember.NON_GROUP_MEMBER)
    with pytest.raises(ValueError, match="has 5 tokens, expected this rank's 4"):
        layer(x, process_group=ContextGroup(group, [4, 4]))
    with pytest.raises(ValueError, match="covers the slices of all ranks, runs from 0 to 5, expected 0 to the 10"):
        layer(x, cu_seqlens=boundaries, process_group=group)
    with pytest.raises(ValueError, match="one for each of the 2 ranks"):
        ContextGroup(group, [5])
    with pytest.raises(ValueError, match=r"lengths\[1\] is -1"):
        ContextGroup(group, [5, -1])
    with pytest.raises(ValueError, match=r"expected \[batch, 9, ...\]"):
        ContextGroup.even(group, 9).slice(x)


@pytest.mark.parametrize("make", [make_layer, make_cascade])
def test_bad_calls_are_named_on_every_rank(pool, make):
    pool.run(2, raise_on_bad_calls, make(backend="torch"))
