"""Which calls skip torch's dispatcher, where a profile would show them as registered ops."""

from contextlib import nullcontext

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.utils.flop_counter import FlopCounterMode

from fla_layers.ops import chunk_global_cumsum
from tests.helpers import DEVICE


class Marked(torch.Tensor):
    pass


def enters_dispatcher(x, offsets=None, context=nullcontext):
    chunk_global_cumsum(torch.ones(x.shape, device=DEVICE), head_first=False)  # a plan must not decide it
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile, context():
        sums = chunk_global_cumsum(x, offsets=offsets, head_first=False)
        if sums.requires_grad:
            sums.backward(x.detach())
    return "fla_layers::scan" in {event.name for event in profile.events()}


def ones():
    return torch.ones(1, 2, 1, device=DEVICE)


@pytest.mark.parametrize("context", [nullcontext, torch.no_grad, torch.inference_mode, lambda: torch.autocast(DEVICE)])
def test_ordinary_calls_skip_it_in_both_passes(context):
    for x in (ones(), ones().requires_grad_(), torch.nn.Parameter(ones())):
        assert not enters_dispatcher(x, torch.tensor([0, 2]), context)


@pytest.mark.parametrize(
    "mode",
    [
        lambda: FakeTensorMode(allow_non_fake_inputs=True),
        lambda: FlopCounterMode(display=False),
        lambda: torch.device(DEVICE),
    ],
)
def test_modes_need_it(mode):
    assert enters_dispatcher(ones(), context=mode)


@pytest.mark.parametrize(
    "make", [lambda x: x.as_subclass(Marked), lambda x: x.to("meta"), FakeTensorMode().from_tensor, torch._neg_view]
)
def test_a_special_tensor_needs_it(make):
    assert enters_dispatcher(make(ones()))


def test_a_special_tensor_needs_it_in_any_place():
    assert enters_dispatcher(ones(), torch._neg_view(torch.tensor([0, -2])))
