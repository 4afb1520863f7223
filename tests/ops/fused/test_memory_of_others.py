"""The kernels read raw memory, which may have changed, or not be there."""

import pytest
import torch
from torch.testing._internal.two_tensor import TwoTensor

from fla_layers.ops import cross_entropy, gated_rms_norm, swiglu
from tests.helpers import DEVICE, assert_close


def test_logits_that_were_changed_before_the_backward_pass_are_refused():
    logits = torch.randn(2, 3, 8, device=DEVICE, requires_grad=True) * 1
    loss = cross_entropy(logits, torch.zeros(2, 3, dtype=torch.int64, device=DEVICE), backend="triton").sum()
    logits /= 2
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("op", [swiglu, gated_rms_norm])
def test_a_subclass_in_any_place_gets_the_expression(op):
    x, other = torch.randn(2, 3, 8, device=DEVICE)
    wrapped = op(x, TwoTensor(other, other), backend="triton")  # as sharded weights, it has no memory of its own
    assert_close(wrapped.a, op(x.double(), other.double()), 1e-4)
