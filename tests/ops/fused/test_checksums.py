import pytest
import torch

from fla_layers.ops.fused import checksums
from tests.helpers import DEVICE


def by_definition(x):
    data = bytes(x.contiguous().flatten().view(torch.uint8).tolist()) if x.numel() else b""
    words = (int.from_bytes(data[at : at + 8], "little") for at in range(0, len(data), 8))
    return (sum(word * (index // 64 * 2 + 1) for index, word in enumerate(words)) + 2**63) % 2**64 - 2**63


@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_any_dtype_size_and_layout(backend):
    base = torch.randn(41_003, device=DEVICE)
    tensors = [
        base,
        base[:40_000],
        base[1:9],
        base[:0],
        base[0],
        base[:60].view(6, 10).T,
        base[:7].half(),
        base[:5] > 0,
    ]
    tensors += [base[:520].double(), base[:64].bfloat16(), torch.nn.Parameter(base[:128])]
    assert checksums(tensors, backend).tolist() == [by_definition(x.detach()) for x in tensors]


@pytest.mark.gpu
def test_the_kernel_reaches_the_end_of_a_large_tensor():
    x = torch.randint(2**62, (2**28 + 3,), device=DEVICE)
    assert torch.equal(checksums([x, x[:5]], "triton"), checksums([x, x[:5]], "torch"))
