"""A CUDA graph may not check its tables. The interpreter checks each address that the kernels make of bad ones."""

import random

import pytest
import torch

from fla_layers.ops import KVLevel, cascade_attention
from fla_layers.ops.attention import tables

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


@pytest.mark.parametrize("seed", range(12))
def test_kernels_stay_inside_the_tensors(monkeypatch, accesses, seed):
    monkeypatch.setattr(tables, "_check_values", lambda *_: None)  # as for tables on a GPU
    monkeypatch.setattr(tables, "_count_slots", lambda level, _: level.groups * level.max_keys)
    generator = random.Random(seed)

    def garbage(shape, plausible):
        dtype = generator.choice([torch.int32, torch.int64])
        wild = torch.tensor([torch.iinfo(dtype).min, -1, 2**30, torch.iinfo(dtype).max], dtype=dtype)
        tame = torch.randint(plausible + 3, shape, dtype=dtype)
        return torch.where(torch.rand(shape) < 0.25, wild[torch.randint(4, shape)], tame)

    torch.manual_seed(seed)
    levels = []
    for storage in ((5, generator.choice([3, 16])), (generator.choice([1, 70]),)):
        groups, keys = generator.randint(1, 4), torch.randn(*storage, 1, 8, requires_grad=True)
        pages = garbage((groups, 4), 5) if len(storage) == 2 else None
        boundaries = garbage((groups + 1,), 20), garbage((groups + 1,), 70)
        levels.append(KVLevel(keys, keys, *boundaries, seed % 2 == 0, pages, garbage((groups,), 40)))
    output, _ = cascade_attention(torch.randn(20, 3, 8), levels, window=[None, 5, 10**12][seed % 3], backend="triton")
    output.sum().backward()
    assert len(accesses) > 20
