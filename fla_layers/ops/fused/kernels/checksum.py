"""Checksums of any number of tensors in one launch, which reads their addresses from a table."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from fla_layers.ops.fused.pytorch import CHECKSUM_FACTOR, CHECKSUM_GROUP
from fla_layers.runtime.launch import Launch
from fla_layers.runtime.sequences import index_table

_PARTS = 512  # of each tensor, so that a single large one fills the card
_FACTOR = tl.constexpr(CHECKSUM_FACTOR)


def checksums(tensors: Sequence[Tensor]) -> Tensor:
    device = tensors[0].device
    table = index_table([number for x in tensors for number in (x.data_ptr(), x.nbytes // 8)], device)
    sums = torch.zeros(len(tensors), dtype=torch.int64, device=device)
    parts = min(_PARTS, triton.cdiv(max(x.nbytes for x in tensors) + 1, 2**16))
    Launch(checksum_kernel, (len(tensors), parts), device, GROUPS=32, GROUP=CHECKSUM_GROUP)(sums, table)
    return sums


@triton.jit
def _weights(numbers: tl.tensor) -> tl.tensor:
    x = numbers.to(tl.int64) * _FACTOR
    return x * (x >> 32) | 1


@triton.jit
def checksum_kernel(sums: tl.tensor, table: tl.tensor, GROUPS: tl.constexpr, GROUP: tl.constexpr) -> None:
    index, part = tl.program_id(0), tl.program_id(1).to(tl.int64)
    words, size = tl.load(table + 2 * index).to(tl.pointer_type(tl.int64)), tl.load(table + 2 * index + 1)
    if part * GROUPS * GROUP >= size:
        return
    total = tl.zeros([GROUPS, GROUP], tl.int64)
    for first in range(part * GROUPS, tl.cdiv(size, GROUP), tl.num_programs(1) * GROUPS):
        group = first + tl.arange(0, GROUPS)[:, None].to(tl.int64)
        word = group * GROUP + tl.arange(0, GROUP)
        bits = tl.load(words + word, word < size, 0)
        total += (bits + (bits >> 32)) * _weights(1 + group)
    tl.atomic_add(sums + index, tl.sum(total * _weights(-1 - tl.arange(0, GROUP))))
