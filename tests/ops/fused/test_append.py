import subprocess
import sys

import pytest
import torch

from fla_layers.ops.fused import append_token
from tests.helpers import DEVICE
from tests.ops.fused.harness import every_path
from tests.ops.shared_memory import CHECKOUT


@every_path
@pytest.mark.parametrize("mask", [None, [True, False, True]])
@pytest.mark.parametrize(("heads", "sizes"), [(1, (3, 5)), (8, (64, 64)), (6, (192, 128))], ids=str)
def test_only_each_rows_next_slot_changes(heads, sizes, mask, backend, dtype):
    stored = [torch.randn(3 * 4, heads, size, device=DEVICE, dtype=dtype) for size in sizes]
    new = [torch.randn(3, heads, size, 2, device=DEVICE, dtype=dtype)[..., 0] for size in sizes]
    used, slots = torch.tensor([0, 3, 2], device=DEVICE), torch.tensor([0, 7, 10], device=DEVICE)
    expected = [x.index_copy(0, slots, token) for x, token in zip(stored, new, strict=True)]
    append_token(*stored, used, *new, mask and torch.tensor(mask, device=DEVICE), backend)
    assert all(map(torch.equal, stored, expected))
    assert used.tolist() == ([1, 3, 3] if mask else [1, 4, 3])


@pytest.mark.gpu
def test_a_full_room_is_an_error():
    """In a process of its own, which the assertion leaves without a GPU."""
    program = """
import torch
from fla_layers.ops.fused import append_token
x = torch.zeros(2, 1, 8, device="cuda")
append_token(x, x, torch.tensor([1, 0], device="cuda"), x, x, None, "triton")
torch.cuda.synchronize()
"""
    done = subprocess.run([sys.executable, "-c", program], cwd=CHECKOUT, capture_output=True, text=True)
    assert done.returncode
    assert "replayed more often" in done.stdout + done.stderr
