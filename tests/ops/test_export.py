"""`torch.export` with a dynamic length gives one graph that is right at every length."""

import pytest
import torch
from torch.export import Dim, export

from fla_layers import ops
from fla_layers.runtime.export import is_exporting
from tests.ops.calls import NAMES, as_tuple, calls
from tests.ops.sparse.harness import draw, solve, table

LENGTHS = [1, 3, 30, 64, 65, 200]


class Call(torch.nn.Module):
    def __init__(self, op, options):
        super().__init__()
        self.op, self.options = op, options

    def forward(self, tensors):
        options = self.options
        if "length" in options:
            options = options | {"length": tensors["blocks"].shape[1]}
        return as_tuple(self.op(**tensors, **options, backend="auto"))


@pytest.fixture(scope="module")
def calls_by_length():
    return {length: calls(length) for length in [*LENGTHS, 140]}


@pytest.mark.parametrize("name", NAMES)
def test_an_exported_op_equals_eager_at_any_length(name, calls_by_length):
    op, example, options = calls_by_length[140][name]
    # A table may hold one tensor under two names, which export would take for a promise.
    example = {key: x.clone() for key, x in example.items()}
    others = calls_by_length[200][name][1]
    shapes = {
        key: [Dim.DYNAMIC if a != b else Dim.STATIC for a, b in zip(x.shape, others[key].shape, strict=True)]
        for key, x in example.items()
    }
    module = Call(op, options)
    exported = export(module, (example,), dynamic_shapes=(shapes,)).module()
    for length in LENGTHS:
        tensors = calls_by_length[length][name][1]
        torch.testing.assert_close(exported(tensors), module(tensors), rtol=1e-4, atol=1e-4)


class PackedEntries(torch.nn.Module):
    def forward(self, x, cu_seqlens):
        entries = ops.heavily_compressed_attention_compress(x, x, x.new_zeros(64, 4), cu_seqlens=cu_seqlens)
        return ops.heavily_compressed_attention(x[:, :, None], entries, 64, cu_seqlens=cu_seqlens)[0]


class Gated(torch.nn.Module):
    def forward(self, x, cu_seqlens):
        x = x[:, :, None]
        return ops.swiglu(ops.chunk_gla(x, x, x, ops.log_decay(x), cu_seqlens=cu_seqlens)[0], x, x[0, :1, 0])


class Delta(torch.nn.Module):
    def forward(self, x, cu_seqlens):
        x = x[:, :, None]
        g, beta = ops.log_decay(x[..., 0]), x[..., 1].sigmoid()
        return ops.chunk_gated_delta_rule(x, x, x, g, beta, use_qk_l2norm_in_kernel=True, cu_seqlens=cu_seqlens)[0]


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("module", [PackedEntries(), Gated(), Delta()], ids=["entries", "gla", "delta"])
def test_an_exported_graph_has_the_gradients_of_eager(module, strict):
    def arguments(length):
        return {"x": draw(1, length, 4).requires_grad_(), "cu_seqlens": table([0, length // 9, length])}

    shapes = {"x": {1: Dim("time")}, "cu_seqlens": None}
    exported = export(module, (), arguments(140), dynamic_shapes=shapes, strict=strict).module()
    for tensors in map(arguments, LENGTHS):
        torch.testing.assert_close(solve(exported, tensors), solve(module, tensors), rtol=1e-3, atol=1e-3)


def test_compiling_is_not_exporting():
    assert torch.compile(lambda x: x + is_exporting(), backend="eager", fullgraph=True)(torch.zeros(())) == 0
