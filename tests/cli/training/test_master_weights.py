import torch
from torch.nn import Parameter

from fla_layers.cli.training.master_weights import MasterAdamW
from fla_layers.cli.training.optimizers import BesideAdamW
from tests.helpers import DEVICE, assert_close

DTYPE = torch.bfloat16 if DEVICE == "cuda" else torch.float16  # the interpreter rounds to bfloat16 wrongly
SETTINGS = {"lr": 0.01, "betas": (0.9, 0.95), "weight_decay": 0.3}


def test_clipped_steps_equal_those_of_adamw_in_float64():
    start = [torch.randn(shape, device=DEVICE) / 10 for shape in [(3, 8), (64, 72), (32, 64), (5,)]]
    weights, exact = [Parameter(x.clone()) for x in start], [Parameter(x.double()) for x in start]
    adamw, oracle = torch.optim.AdamW(weights, **SETTINGS), torch.optim.AdamW(exact, **SETTINGS)
    optimizer = BesideAdamW(adamw, lambda groups: MasterAdamW(groups, DTYPE), set(weights[:3]), "betas", "eps")
    own = optimizer.parts[0]
    for size in (1, 1e-3, 0.1):  # the second is not clipped
        for weight, other in zip(weights, exact, strict=True):
            # At an odd address, like a slice of a joined gradient.
            weight.grad = (size * torch.randn(weight.numel() + 1, device=DEVICE)).to(weight.dtype)[1:].view_as(weight)
            other.grad = weight.grad.double()
        assert_close(own.clip_gradients(weights, 1), torch.nn.utils.clip_grad_norm_(exact, 1), 1e-6)
        for each in (optimizer, oracle):
            each.step()
            for group in each.param_groups:
                group["lr"] *= 2

    assert [x.dtype for x in weights] == [DTYPE] * 3 + [torch.float32]
    for first, weight, other in zip(start, weights, exact, strict=True):
        master = own.masters.get(weight, weight)
        assert_close(master - first, other - first, 2e-6)
        assert torch.equal(weight, master.to(weight.dtype))
        for name, expected in oracle.state[other].items():
            assert_close(optimizer.state[weight][name].cpu(), expected.cpu(), 1e-6, name)
