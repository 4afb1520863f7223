"""What only a GPU shows of the sparse ops: huge inputs, load, CUDA graphs, host syncs and compile keys."""

from functools import partial

import pytest
import torch
import triton

from fla_layers import ops
from tests.helpers import assert_close, no_waiting_for_the_gpu
from tests.ops.sparse.cases import NAMES, PACKABLE, cases, packed
from tests.ops.sparse.harness import assert_matches, assert_same_bits, cast, draw, sixteenths, solve, table

pytestmark = pytest.mark.gpu


def step(case):
    """Forward and backward, with nothing read on the host."""
    leaves = {name: x.detach().requires_grad_() for name, x in case.inputs.items() if x.is_floating_point()}
    results = case.op(**case.inputs | leaves, **case.options)
    results = [results] if isinstance(results, torch.Tensor) else list(results)
    if roots := [x for x in results if x.requires_grad]:
        results += torch.autograd.grad(
            roots, list(leaves.values()), [x.detach().tanh() for x in roots], materialize_grads=True
        )
    return [x.detach() for x in results]


@pytest.mark.parametrize("name", NAMES)
def test_no_waiting_and_a_graph_follows_changed_boundaries(name):
    torch.use_deterministic_algorithms(False)
    case = cases(packed(0, 3, 70, block=16 if name in ("gqa_blocks", "msa_loss") else 2))[name]
    step(case)
    with no_waiting_for_the_gpu():
        step(case)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = step(case)
    if name in PACKABLE:
        case.inputs["cu_seqlens"].copy_(table([0, 65, 70]))
    graph.replay()
    for actual, expected in zip(replayed, step(case), strict=True):
        torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("name", ["clip", "hca", "shared_mqa", "csa_select", "msa_select", "gqa_blocks", "csa_warm_up"])
def test_new_lengths_compile_nothing(name, monkeypatch):
    def run(lengths):
        for length in lengths:
            cases(packed(0, 5, length))[name].solve("triton")

    run([33, 600])
    compiled = []
    monkeypatch.setattr(triton.knobs.runtime, "jit_post_compile_hook", lambda **event: compiled.append(event["repr"]))
    run([16, 47, 64, 129, 256, 511])
    assert compiled == []


def deepseek(q, entries, tokens, sink, index_q, index_keys, weights, indices, backend):
    options = {"tokens": tokens, "window": 128, "sink": sink, "backend": backend}
    output, lse = ops.compressed_sparse_attention_shared_mqa(q, entries, indices, **options)
    indexer = index_q, index_keys, weights
    loss = ops.compressed_sparse_attention_indexer_loss(
        *indexer, q, entries, lse, 4, indices, index_scale=0.01, backend=backend
    )
    return output, lse, loss, ops.heavily_compressed_attention(q, entries, 8, **options)[0]


def minimax(q, k, v, index_q, index_keys, blocks, backend):
    output, lse = ops.minimax_sparse_attention_gathered_gqa(q, k, v, blocks, block_size=128, backend=backend)
    loss = ops.minimax_sparse_attention_indexer_loss(index_q, index_keys, q, k, lse, blocks, 128, backend=backend)
    return output, lse, loss, ops.neighborhood_attention(q, k, v, 255, 2, mode="shift", backend=backend)


def production_inputs(family, time):
    if family is deepseek:
        index = {"index_q": (1, time, 64, 128), "index_keys": (1, time // 4, 128), "weights": (1, time, 64)}
        shapes = {"q": (1, time, 64, 512), "entries": (1, time // 4, 512), "tokens": (1, time, 512), "sink": (64,)}
        select, name = partial(ops.compressed_sparse_attention_select, top_k=512, block_size=4), "indices"
    else:
        index = {"index_q": (1, time, 4, 128), "index_keys": (1, time, 128)}
        shapes = {"q": (1, time, 64, 128), "k": (1, time, 4, 128), "v": (1, time, 4, 128)}
        select, name = partial(ops.minimax_sparse_attention_select, top_k=16, block_size=128), "blocks"
    # Sums of products of sixteenths are exact, so that float64 takes the same side of each ReLU and each tie.
    inputs = {key: sixteenths(*shape) for key, shape in (shapes | index).items()}
    if family is deepseek:
        inputs["weights"] = inputs["weights"].sign()
    inputs = cast(inputs, torch.bfloat16)
    chosen = select(*(inputs[key] for key in index))
    assert torch.equal(chosen, select(*(inputs[key].double() for key in index)))
    return inputs | {name: chosen}


@pytest.mark.parametrize(("family", "time"), [(deepseek, 2600), (minimax, 5000)])
def test_production_shapes_with_the_card_full(family, time):
    """Races need load. The float64 PyTorch path, checked against the oracle elsewhere, is lean enough here."""
    inputs = production_inputs(family, time)
    truth = solve(family, cast(inputs, torch.float64), backend="torch")
    results = solve(family, inputs, backend="triton")
    assert_matches(results, truth, torch.bfloat16)
    assert_same_bits(results, solve(family, inputs, backend="triton"))
    torch.use_deterministic_algorithms(False)
    assert_matches(solve(family, inputs, backend="triton"), truth, torch.bfloat16)


def test_past_32_bit_offsets():
    """With batch x heads above 65,535. One test, as each op needs much of a card."""
    torch.use_deterministic_algorithms(False)
    x = torch.randn(17000, 64, 16, 128, device="cuda", dtype=torch.bfloat16).mul_(0.3)
    blocks = (torch.arange(64, device="cuda") // 32)[None, :, None, None].expand(len(x), -1, 16, 1)
    bias, indices = draw(4, 2048), table([[[0, 3, 1]]]).expand(len(x), 64, -1)

    def shared(q, entries):
        return ops.compressed_sparse_attention_shared_mqa(q, entries[:, :, 0], indices[: len(q)])[0]

    def results(op, x):
        leaves = [x.detach().requires_grad_() for _ in range(2)]
        output = op(*leaves)
        return [y[[0, -1]] for y in (output, *torch.autograd.grad(output, leaves, output.detach()))]

    for op in (
        lambda q, k: ops.neighborhood_attention(q, k, k, 9),
        lambda q, k: ops.minimax_sparse_attention_gathered_gqa(q, k, k, blocks[: len(q)], block_size=32)[0],
        lambda values, logits: ops.compressed_sparse_attention_compress(values.flatten(2), logits.flatten(2), bias),
        shared,
    ):
        for actual, expected in zip(results(op, x), results(op, x[[0, -1]]), strict=True):
            assert_close(actual, expected, 1e-3)
    del x
    torch.cuda.empty_cache()
