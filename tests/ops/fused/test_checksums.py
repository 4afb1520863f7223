import pytest
import torch

from fla_layers.ops.fused import checksums
from tests.helpers import DEVICE


def signed(number):
    return (number + 2**63) % 2**64 - 2**63


def weight(number):
    x = signed(number * 0x5851F42D4C957F2D)
    return x * (x >> 32) | 1


def by_definition(x):
    data = bytes(x.contiguous().flatten().view(torch.uint8).tolist()) if x.numel() else b""
    words = (int.from_bytes(data[at : at + 8].ljust(8, b"\0"), "little", signed=True) for at in range(0, len(data), 8))
    return signed(sum((w + (w >> 32)) * weight(1 + i // 64) * weight(-1 - i % 64) for i, w in enumerate(words)))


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


CHANGES = {
    "columns change places": lambda x: x.roll(8, 1),
    "rows change places": lambda x: x.roll(1, 0),
    "transposed words": lambda x: x.view(torch.int64).T.contiguous().view(x.dtype),
    "the top bit of words": lambda x: torch.cat([x[:, :-1], -x[:, -1:]], 1),
    "all signs": torch.neg,
}


@pytest.mark.parametrize("backend", ["torch", "triton"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
def test_changes_that_would_cancel_in_a_plain_sum_show(dtype, backend):
    x = torch.randn(64, 512 // dtype.itemsize, device=DEVICE).to(dtype)
    before, *after = checksums([x, *(change(x) for change in CHANGES.values())], backend).tolist()
    assert [name for name, checksum in zip(CHANGES, after, strict=True) if checksum == before] == []


def test_the_pytorch_path_goes_on_across_its_chunks():
    x = torch.randint(2**62, (2**17 + 67,), device=DEVICE)
    assert checksums([x], "torch").item() == by_definition(x)


@pytest.mark.gpu
def test_the_kernel_reaches_the_end_of_a_large_tensor():
    x = torch.randint(2**62, (2**28 + 3,), device=DEVICE)
    assert torch.equal(checksums([x, x[:5]], "triton"), checksums([x, x[:5]], "torch"))
