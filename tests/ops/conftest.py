import pytest
import torch


@pytest.fixture(autouse=True)
def fresh_buffers_hold_nan():
    """Deterministic mode fills torch.empty with NaN, so a tile that no kernel wrote shows."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.fixture(params=["torch", "triton"])
def backend(request):
    return request.param
