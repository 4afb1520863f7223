"""An indexer learns in any backward pass through its layer."""

from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from tests.helpers import TOLERANCE, assert_close
from tests.layers.sparse.support import EXACT, assert_matches_oracle, gradients, indexed_kinds, make
from tests.layers.support import make_case, make_input


@pytest.mark.parametrize(
    ("backend", "dtype", "case"),
    [("torch", torch.float64, "masked"), ("triton", torch.float32, "masked and packed")],
)
@indexed_kinds
def test_each_token_counts_by_how_much_the_loss_depends_on_it(kind, backend, dtype, case):
    batch, call = make_case(case, 29)
    layer, x = make(kind, dtype, backend=backend), make_input(batch, 29, dtype)
    call["indexer_loss_mask"] = torch.arange(29, device=x.device).expand(batch, 29) != 19
    assert_matches_oracle(layer, x, layer(x, **call), tolerance=TOLERANCE[dtype], **call)


def in_place(layer, x):
    return layer(x).mul_(1)


@pytest.mark.parametrize(
    "run",
    [
        in_place,
        partial(checkpoint, use_reentrant=True),
        partial(checkpoint, use_reentrant=False),
        lambda layer, x: torch.compile(layer, backend="aot_eager", fullgraph=True)(x),
        lambda layer, x: torch.cat([layer(row[None]) for row in x]),
    ],
    ids=["in place", "reentrant", "checkpoint", "compiled", "row by row"],
)
def test_the_way_of_calling_changes_no_gradient(run):
    torch.compiler.reset()
    layer, x = make("msa"), make_input(2, 21)
    expected = gradients(layer(x).square().sum(), [*layer.parameters()])
    run(layer, x).square().sum().backward()
    for (name, weight), gradient in zip(layer.named_parameters(), expected, strict=True):
        assert_close(weight.grad, gradient, EXACT, name)


@indexed_kinds
def test_an_indexer_learns_while_all_else_is_frozen(kind):
    layer = make(kind)
    for name, weight in layer.named_parameters():
        weight.requires_grad_("indexer" in name)
    layer(make_input(1, 21).detach()).sum().backward()
    assert all(weight.grad.any() for weight in layer.parameters() if weight.requires_grad)
