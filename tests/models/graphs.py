"""Counts replays of CUDA graphs. Without a GPU, a graph is a list of operations on fixed tensors."""

from contextlib import nullcontext
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode
from torch.utils._pytree import tree_leaves

from fla_layers.layers._common import cache, levels
from fla_layers.models import recorder, replay

# For tests that run everywhere, and on real graphs where they can.
real_on_a_gpu = [pytest.mark.gpu] if torch.cuda.is_available() else []


class SimulatedGraph(TorchDispatchMode):
    """Its capture runs the operations, which stands for the first replay."""

    def __init__(self):
        super().__init__()
        self.operations, self.is_fresh = [], True

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        assert operation is not torch.ops.aten._local_scalar_dense.default, "a graph cannot read a tensor on the host"
        result = operation(*args, **kwargs or {})
        self.operations.append((operation, args, kwargs or {}, result))
        return result

    def capture_begin(self, pool, capture_error_mode):
        self.__enter__()

    def capture_end(self):
        self.__exit__(None, None, None)

    def pool(self):
        return id(self)

    def replay(self):
        with torch.autocast("cpu", enabled=False):
            for operation, args, kwargs, result in () if self.is_fresh else self.operations:
                for old, new in zip(tree_leaves(result), tree_leaves(operation(*args, **kwargs)), strict=True):
                    if torch.is_tensor(old) and old.data_ptr() != new.data_ptr():
                        old.copy_(new)
        self.is_fresh = False


def count_replays(monkeypatch):
    """A list that gets, for each replay, the number of its graph."""
    if not torch.cuda.is_available():
        cuda = mock.Mock(CUDAGraph=SimulatedGraph, device=nullcontext, stream=nullcontext)
        cuda.mem_get_info.return_value = 1, 1
        monkeypatch.setattr(recorder, "torch", mock.Mock(wraps=torch, cuda=cuda))
        monkeypatch.setattr(replay, "DEVICE_TYPE", "cpu")
        for module in (cache, levels):
            monkeypatch.setattr(module, "is_being_captured", lambda _: _get_current_dispatch_mode() is not None)
    kind = recorder.torch.cuda.CUDAGraph
    replays, run = [], kind.replay

    def counting(graph):
        # Not the graph itself, which must be freed when it would be otherwise.
        replays.append(vars(graph).setdefault("number", len(replays)))
        run(graph)

    monkeypatch.setattr(kind, "replay", counting)
    return replays
