"""What the interpreter cannot show: a model's sizes, offsets past 2^31, repeated launches and CUDA graphs."""

from functools import partial

import pytest
import torch

from fla_layers.ops import cross_entropy, gated_rms_norm, linear_cross_entropy, log_decay, short_convolution, swiglu
from tests.helpers import TOLERANCE, assert_close
from tests.ops.fused.harness import assert_matches, convolution, norm, randn, token_losses

pytestmark = pytest.mark.gpu
half = partial(randn, dtype=torch.bfloat16)


@pytest.mark.parametrize(("size", "gated"), [(256, True), (1024, False)])
def test_a_norm_with_many_tiles_for_each_program(size, gated):
    inputs = half(4099, 1024), half(4099, 1024) if gated else None, half(size)
    assert_matches(partial(gated_rms_norm, head_size=size), partial(norm, size=size, eps=1e-5), *inputs)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_loss_over_a_whole_vocabulary(dtype):
    labels = torch.randint(32000, (4500,), device="cuda")
    inputs = randn(4500, 64, dtype=dtype), randn(32000, 64, dtype=dtype, scale=0.05)
    op = partial(linear_cross_entropy, labels=labels)
    assert_matches(op, lambda hidden, weight: token_losses(hidden @ weight.T, labels).sum(), *inputs)


def test_the_end_of_more_than_2_to_the_31_elements():
    """The last row has the bits that it has alone. One test, so that parallel workers do not fill the card."""
    x = torch.randn(2049, 1024, 1024, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    weight, labels = half(1024, 1, 4), torch.randint(1024, (1024,), device="cuda")
    ops = {
        "log_decay": log_decay,
        "swiglu": lambda x: swiglu(x, x.detach()),
        "norm": lambda x: gated_rms_norm(x, None, weight[:, 0, 0]),
        "convolution": lambda x: short_convolution(x, weight)[0],
        "loss": lambda x: cross_entropy(x, labels.expand(len(x), -1)),
    }

    def last_row(op, x):
        y = op(x)
        return torch.cat([y[-1].flatten(), torch.autograd.grad(y, x, y.detach())[0][-1].flatten()])

    for name, op in ops.items():
        assert torch.equal(last_row(op, x), last_row(op, x[-1:].detach().requires_grad_())), name
    del x
    torch.cuda.empty_cache()


def test_a_repeated_launch_notices_a_misaligned_tensor():
    x = half(4097)
    for part in (x[:-1], x[1:], x[:-1], x[1:]):
        assert_close(log_decay(part), log_decay(part.double()), TOLERANCE[x.dtype])


@torch.no_grad()
def test_a_graph_follows_new_boundaries():
    inputs, boundaries = (half(1, 70, 16), half(16, 1, 4), half(16), half(2, 3, 16)), torch.tensor([0, 3, 70]).cuda()
    call = partial(short_convolution, *inputs, True, cu_seqlens=boundaries)
    call()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = call()
    boundaries[1] = 68
    graph.replay()
    for pair in zip(results, convolution(*(x.double() for x in inputs), [0, 68, 70]), strict=True):
        assert_close(*pair, TOLERANCE[torch.bfloat16])
