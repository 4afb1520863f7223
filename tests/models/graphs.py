"""Counts replays of CUDA graphs. Without a GPU, a graph is a list of operations on fixed tensors."""

from contextlib import nullcontext
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode
from torch.utils._pytree import tree_leaves

from fla_layers.layers.caches import levels
from fla_layers.layers.caches import recurrent as cache
from fla_layers.layers.sparse import cache as sparse_cache
from fla_layers.models import cache as model_cache
from fla_layers.models.generation import graph_capture, replay

# For tests that run everywhere, and on real graphs where they can.
real_on_a_gpu = [pytest.mark.gpu] if torch.cuda.is_available() else []


class SimulatedGraph(TorchDispatchMode):
    """Its capture has to run the operations, so afterwards it takes back what they wrote."""

    def __init__(self, work):
        super().__init__()
        self.operations, self.overwritten = [], []
        try:
            with self:
                self.result = work()
        finally:
            for x, old in reversed(self.overwritten):
                x.copy_(old)

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if operation is torch.ops.aten._local_scalar_dense.default:
            raise RuntimeError("a graph cannot read a tensor on the host")
        for argument, x in zip(operation._schema.arguments, args, strict=False):
            if argument.alias_info is not None and argument.alias_info.is_write:
                self.overwritten.append((x, x.clone()))
        result = operation(*args, **kwargs or {})
        self.operations.append((operation, args, kwargs or {}, result))
        return result

    def replay(self):
        with torch.autocast("cpu", enabled=False):
            for operation, args, kwargs, result in self.operations:
                for old, new in zip(tree_leaves(result), tree_leaves(operation(*args, **kwargs)), strict=True):
                    if torch.is_tensor(old) and old.data_ptr() != new.data_ptr():
                        old.copy_(new)


def is_capturing(*_):
    if torch.cuda.is_available():
        return torch.cuda.is_current_stream_capturing()
    return _get_current_dispatch_mode() is not None


def count_replays(monkeypatch):
    """A list that gets, for each replay, the number of its graph."""
    if not torch.cuda.is_available():
        cuda = mock.Mock(device=nullcontext, stream=nullcontext, use_mem_pool=nullcontext)
        cuda.mem_get_info.return_value = 1, 1
        monkeypatch.setattr(graph_capture, "torch", mock.Mock(wraps=torch, cuda=cuda))
        monkeypatch.setattr(graph_capture, "private_stream", mock.Mock)
        monkeypatch.setattr(graph_capture, "DriverGraph", SimulatedGraph)
        monkeypatch.setattr(replay, "obstacle_in_allocator", lambda _: None)
        monkeypatch.setattr(replay, "DEVICE_TYPE", "cpu")
        for module in (cache, levels, sparse_cache, model_cache):
            monkeypatch.setattr(module, "is_being_captured", is_capturing)
    replays, run = [], graph_capture.DriverGraph.replay

    def counting(graph):
        # Not the graph itself, which must be freed when it would be otherwise.
        replays.append(vars(graph).setdefault("number", len(replays)))
        run(graph)

    monkeypatch.setattr(graph_capture.DriverGraph, "replay", counting)
    return replays
