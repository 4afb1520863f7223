import pytest
import torch

from fla_layers.ops.sparse import pattern
from fla_layers.ops.sparse.pytorch import tiling


@pytest.fixture(params=["torch", "triton", "triton-atomics"])
def list_backend(request, fresh_buffers_hold_nan):
    """The kernels add up the gradients of listed keys in one way in deterministic mode, and in another outside it."""
    if request.param == "triton-atomics":
        torch.use_deterministic_algorithms(False)
    return request.param.removesuffix("-atomics")


@pytest.fixture
def limit_pieces(monkeypatch):
    def limit(elements):
        for module in (pattern, tiling):
            monkeypatch.setattr(module, "piece_elements", lambda device: elements)

    return limit
