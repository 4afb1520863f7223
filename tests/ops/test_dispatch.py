"""Which calls skip torch's dispatcher."""

from contextlib import nullcontext

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.utils.flop_counter import FlopCounterMode

from fla_layers.ops import cumsum
from fla_layers.runtime.dispatch import needs_dispatcher
from tests.helpers import DEVICE


class Marked(torch.Tensor):
    pass


@pytest.mark.parametrize("context", [nullcontext, torch.no_grad, torch.inference_mode, lambda: torch.autocast(DEVICE)])
def test_ordinary_calls_skip_it(context):
    with context():
        assert not needs_dispatcher((torch.ones(2, device=DEVICE), torch.arange(2), None, 1))


def test_a_gradient_needs_it_only_while_gradients_are_on():
    x = torch.nn.Parameter(torch.ones(2, device=DEVICE))
    assert needs_dispatcher((x,))
    with torch.no_grad():
        assert not needs_dispatcher((x,))


@pytest.mark.parametrize("mode", [FakeTensorMode, lambda: FlopCounterMode(display=False), lambda: torch.device(DEVICE)])
def test_modes_need_it(mode):
    x = torch.ones(2, device=DEVICE)
    with mode():
        assert needs_dispatcher((x,))


@pytest.mark.parametrize(
    "make", [lambda x: x.as_subclass(Marked), lambda x: x.to("meta"), FakeTensorMode().from_tensor, torch._neg_view]
)
def test_a_special_tensor_needs_it_in_any_place(make):
    x = torch.ones(2, device=DEVICE)
    assert needs_dispatcher((x, None, make(x)))


def test_a_scan_enters_it_only_when_needed():
    def enters(x):
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            cumsum(x, 0)
        return "fla_layers::scan" in {event.name for event in profile.events()}

    x = torch.ones(2, device=DEVICE)
    assert not enters(x)
    assert enters(x.requires_grad_())
