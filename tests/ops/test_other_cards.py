"""Cards that no test machine has."""

from types import SimpleNamespace

import pytest
import torch

from fla_layers.ops.attention import tiles as attention_tiles
from fla_layers.ops.gla import tiles as gla_tiles
from fla_layers.ops.sparse import tiles as sparse_tiles
from fla_layers.runtime.gpu import H100, GpuInfo

GFX942 = GpuInfo(256, 64 * 1024, nvidia=False)
GFX1250 = GpuInfo(256, 320 * 1024, nvidia=False)


@pytest.mark.parametrize("size", [64, 128, 256])
@pytest.mark.parametrize("tiles", [gla_tiles, attention_tiles, sparse_tiles])
def test_much_shared_memory_does_not_make_an_amd_card_hopper(tiles, size):
    assert tiles.choose_tiles(size, torch.bfloat16, GFX1250) == tiles.choose_tiles(size, torch.bfloat16, GFX942)


def test_only_hopper_takes_the_single_pass():
    x = torch.empty(256, 1, 1, 64, dtype=torch.bfloat16)
    inputs = SimpleNamespace(q=x, v=x, g=x)
    assert gla_tiles.choose_single_pass(inputs, H100) is not None
    assert gla_tiles.choose_single_pass(inputs, GFX1250) is None
