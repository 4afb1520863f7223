import pytest
import torch

from fla_layers.ops import attention, chunk_gla, chunk_kda, cumsum, normed_cumsum
from tests.helpers import DEVICE


def gla(x, _, backend):
    """Its kernels cast and broadcast, and call other kernels."""
    x = x[:, :, None].half()
    return chunk_gla(x, x, x, -x.float(), backend=backend)[0]


def kda(x, _, backend):
    x = x[:, :, None]
    return chunk_kda(x, x, x, -x, x[..., 0], use_qk_l2norm_in_kernel=True, backend=backend)[0]


def softmax(x, _, backend):
    x = x[:, :, None]
    return attention(x, x, x, causal=True, backend=backend)[0]


@pytest.mark.skipif(DEVICE == "cuda", reason="needs Triton's interpreter, which is off beside a GPU")
@pytest.mark.parametrize("op", [cumsum, normed_cumsum, gla, kda, softmax])
def test_the_sped_up_interpreter_gives_the_bits_of_the_plain_one(quick_interpreter, op):
    x = torch.rand(2, 40, 16)
    quick = op(x, 1, backend="triton")
    quick_interpreter.undo()
    assert torch.equal(quick, op(x, 1, backend="triton"))
