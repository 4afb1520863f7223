"""Every transform of every layer gives the right value, or an error that names the cause."""

import copy

import pytest
import torch

from tests.helpers import DEVICE
from tests.layers.sparse.support import KINDS, make
from tests.layers.support import CONVOLUTION, STEPPED, make_cascade, make_input, make_layer, make_stepped
from tests.ops.transforms import REFUSALS, check_transforms

pytestmark = pytest.mark.filterwarnings("ignore:There is a performance drop")

LAYERS = {
    "gla": lambda: make_layer(**CONVOLUTION),
    **{name: lambda name=name: make_stepped(name) for name in STEPPED},
    "cascade": make_cascade,
    "cascade with a window": lambda: make_cascade(window=3),
    **{kind: lambda kind=kind: make(kind) for kind in KINDS},
}
# What torch says of its own fused attention.
SDPA_REFUSALS = (
    "forward AD with _scaled_dot_product",
    "forward AD with aten::_scaled_dot_product",
    "derivative for aten::_scaled_dot_product",
)


@pytest.mark.parametrize("name", LAYERS)
def test_transforms_are_right_or_refused(name):
    device = "cpu" if name == "cascade" else DEVICE  # that is torch's attention, whose refusals differ by device
    exact = LAYERS[name]().to(device).requires_grad_(False)
    layer, x = copy.deepcopy(exact).float(), make_input(1, 9, torch.float32).detach().to(device)
    check_transforms(lambda x: [layer(x)], lambda x: [exact(x)], [x], set(), 1e-3, REFUSALS + SDPA_REFUSALS)


@pytest.mark.parametrize("name", LAYERS)
def test_a_decoding_step_gives_no_wrong_tangent(name):
    layer, x = LAYERS[name]().float(), make_input(1, 9, torch.float32).detach()
    with torch.no_grad():
        layer(x[:, :8], cache=(cache := layer.new_cache()))
        with (
            pytest.raises(NotImplementedError, match="no rule for forward-mode"),
            torch.autograd.forward_ad.dual_level(),
        ):
            layer(torch.autograd.forward_ad.make_dual(x[:, 8:], x[:, :1]), cache=cache)
