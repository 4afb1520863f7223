import pytest
import torch
from torch.utils._pytree import tree_leaves


@pytest.fixture(autouse=True)
def fresh_buffers_hold_nan():
    """Deterministic mode fills torch.empty with NaN, so a tile that no kernel wrote shows."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.fixture(params=["torch", "triton"])
def backend(request):
    return request.param


@pytest.fixture
def unchecked_tables(monkeypatch):
    """As in a CUDA graph, whose tables may change after their check."""
    monkeypatch.setattr(torch, "_assert_async", lambda *_: None)


@pytest.fixture
def accesses(monkeypatch):
    """For each load, store and atomic, whether it lay within one argument of its kernel."""
    if torch.cuda.is_available():
        pytest.skip("needs Triton's interpreter, which is off beside a GPU")
    from triton.runtime.interpreter import GridExecutor, InterpreterBuilder

    launch, extents, inside = GridExecutor.__call__, [], []

    def noting_extents(executor, *args, **kwargs):
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        extents[:] = [(x.data_ptr(), x.data_ptr() + x.nbytes) for x in tensors]
        return launch(executor, *args, **kwargs)

    def guard(name, mask_position, pointer_position):
        access = getattr(InterpreterBuilder, name)

        def guarded(builder, *args, **kwargs):
            addresses = args[pointer_position].data[args[mask_position].data.astype(bool)]
            if addresses.size:
                inside.append(any(start <= addresses.min() and addresses.max() < end for start, end in extents))
                assert inside[-1], f"{name} outside every tensor"
            return access(builder, *args, **kwargs)

        monkeypatch.setattr(InterpreterBuilder, name, guarded)

    monkeypatch.setattr(GridExecutor, "__call__", noting_extents)
    guard("create_masked_load", 1, 0)
    guard("create_masked_store", 2, 0)
    guard("create_atomic_rmw", 3, 1)
    return inside
