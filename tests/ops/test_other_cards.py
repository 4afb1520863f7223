"""Cards that no test machine has."""

import pytest
import torch

from fla_layers.ops.attention import tiles as attention_tiles
from fla_layers.ops.gla import tiles as gla_tiles
from fla_layers.ops.recurrence import tiles as recurrence_tiles
from fla_layers.ops.recurrence.records import Inputs
from fla_layers.ops.sparse import tiles as sparse_tiles
from fla_layers.runtime import gpu
from fla_layers.runtime.gpu import H100, GpuInfo

GFX942 = GpuInfo(256, 64 * 1024, nvidia=False)
GFX1250 = GpuInfo(256, 320 * 1024, nvidia=False)


@pytest.mark.parametrize("size", [64, 128, 256])
@pytest.mark.parametrize("tiles", [gla_tiles, attention_tiles, sparse_tiles])
def test_much_shared_memory_does_not_make_an_amd_card_hopper(tiles, size):
    assert tiles.choose_tiles(size, torch.bfloat16, GFX1250) == tiles.choose_tiles(size, torch.bfloat16, GFX942)


@pytest.mark.parametrize("card", [H100, GFX1250, GpuInfo(148, 227 * 1024, tensor_memory=True)], ids=str)
def test_only_hopper_takes_the_kernels_in_gluon(monkeypatch, card):
    monkeypatch.setattr(gpu, "_query", lambda _: card)
    monkeypatch.setattr(recurrence_tiles, "has_known_gluon", lambda: True)
    x = torch.empty(256, 1, 1, 64, dtype=torch.bfloat16)
    inputs = Inputs(x, x, x, x, None, None, None, None, False, "triton")
    assert recurrence_tiles.suits_gluon(inputs) == (card is H100)
    assert (gla_tiles.choose_single_pass(inputs, card) is not None) == (card is H100)
