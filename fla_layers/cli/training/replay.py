"""Replays a batch's forward and backward pass as a CUDA graph: launching its kernels takes longer than running them."""

import argparse
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fla_layers.cli.console import report
from fla_layers.cli.data.records import IGNORED
from fla_layers.cli.training.starting_model import without_adapter
from fla_layers.layers import CascadeAttention, RecurrentMixer
from fla_layers.layers.registry import is_shipped
from fla_layers.models import FLAForCausalLM
from fla_layers.models.generation.graph_capture import DriverGraph, GraphCapture, obstacle_in_allocator
from fla_layers.models.generation.replay import has_global_hooks
from fla_layers.runtime.gpu import ceil_div

MOST_GRAPHS = 64
WIDTHS = 16  # rows are padded to a multiple of this part of the sequence length
TOKENS_PER_SPARE_DOCUMENT = 1024  # an empty document costs a recurrence about as much as 64 tokens

Batch = dict[str, Tensor]
Pass = Callable[[Batch, Tensor], Tensor]  # from a batch and the step's count of labels, to its loss and the gradients


def obstacle_to_replay(
    model: Any, settings: argparse.Namespace, device: torch.device, backend: str, is_launched: bool
) -> str | None:
    """A replay runs no Python, and draws no random numbers."""
    if is_launched:
        return "under torchrun, the processes exchange gradients during the backward pass"
    if settings.compile:
        return "so is --compile"
    if not isinstance(inner := without_adapter(model), FLAForCausalLM):
        return f"--model is a {type(inner).__name__}, not this package's"
    for block in inner.model.layers:
        if not is_shipped(kind := type(block.mixer)):
            return f"{kind.__name__} is not this package's, and may depend on Python in each step"
        if not issubclass(kind, RecurrentMixer | CascadeAttention):
            return f"{kind.__name__} reads the documents' lengths on the host"
    if any(isinstance(module, nn.Dropout) and module.p for module in model.modules()):
        return "the model has dropout"
    if has_global_hooks():
        return "a forward hook is set on all modules"
    return _obstacle_in_device(device, backend)


def _obstacle_in_device(device: torch.device, backend: str) -> str | None:
    if device.type != "cuda" or backend != "triton":
        return f"the run is on {device} with the {backend} backend, not on a GPU with Triton"
    return obstacle_in_allocator(device)


def padded(batch: Batch, length: int) -> Batch:
    """To one of a few shapes. Which one depends on the batch alone, so a resumed run computes the same."""
    rows, width = batch["input_ids"].shape
    added = min(-width % ceil_div(length, WIDTHS), length - width)
    result = {
        name: F.pad(x, (0, added), value=0 if name == "input_ids" else IGNORED) if added else x
        for name, x in batch.items()
        if name != "cu_seqlens"
    }
    if (boundaries := batch.get("cu_seqlens")) is not None:
        if added:  # the padding joins each row's last document
            boundaries = boundaries + boundaries // width * added
        empty = -(len(boundaries) - 1) % max(rows * length // TOKENS_PER_SPARE_DOCUMENT, 8)
        result["cu_seqlens"] = F.pad(boundaries, (0, empty), value=rows * (width + added))
    return result


class _Graph(NamedTuple):
    driver: DriverGraph  # its result is the loss, and each weight's gradient
    inputs: list[Tensor]


class PassReplay:
    """Has a graph for each shape of batch. They share one pool of memory, which stands in for the allocator's cache.

    No pass runs without a graph while that pool exists, or it would need as much memory again.
    """

    def __init__(self, model: nn.Module, device: torch.device, length: int, accumulates: bool) -> None:
        self._weights = [weight for weight in model.parameters() if weight.requires_grad]
        self._length, self._capture = length, GraphCapture.borrow(device)
        # A step's only batch leaves its gradients in the pool, where its activations were.
        self._sums = [torch.zeros_like(weight, device=device) for weight in self._weights] if accumulates else None
        self._graphs: dict[tuple[int, int], _Graph] = {}
        self._largest = (0, 0)
        self._is_warm = self._has_failed = False

    def run(self, compute: Pass, batch: Batch, count: Tensor) -> Tensor:
        """`compute(batch, count)`. The next call overwrites its loss, and the next step its gradients."""
        batch = padded(batch, self._length)
        if self._sums is not None and self._weights[0].grad is None:
            torch._foreach_zero_(self._sums)
            self._set_gradients(self._sums)
        if not self._is_warm:
            self._is_warm = True
            return self._capture.warm_up(partial(_in_this_thread, compute, batch, count))
        shape = batch["input_ids"].shape[1], len(batch.get("cu_seqlens", ()))
        if shape not in self._graphs and not self._has_failed:
            self._add_graph(shape, compute, batch, count)
        if (graph := self._graphs.get(shape)) is None:
            return compute(batch, count)
        for fixed, value in zip(graph.inputs, (*batch.values(), count), strict=True):
            fixed.copy_(value)
        graph.driver.replay()
        loss, gradients = graph.driver.result
        self._set_gradients(gradients)
        return loss

    def release(self) -> None:
        """Frees the graphs and their memory, between two passes. They are captured again when they are needed."""
        self._capture.free_memory()  # which waits for the last replay
        self._graphs.clear()

    def close(self) -> None:
        self.release()
        self._capture.give_back()

    def _add_graph(self, shape: tuple[int, int], compute: Pass, batch: Batch, count: Tensor) -> None:
        largest = max(shape[0], self._largest[0]), max(shape[1], self._largest[1])
        # Larger tensors would not fit the pool's blocks, and a pool cannot give those back.
        if largest != self._largest or not self._graphs:
            self.release()
        self._largest, obstacle = largest, f"the batches have more than {MOST_GRAPHS} shapes"
        if len(self._graphs) < MOST_GRAPHS:
            batch, count = {name: x.clone() for name, x in batch.items()}, count.clone()
            try:
                driver = self._capture.capture(partial(self._record, compute, batch, count))
                self._graphs[shape] = _Graph(driver, [*batch.values(), count])
                return
            except RuntimeError as error:
                obstacle = "a capture failed: " + str(error).partition("\n")[0][:200]
        report(f"Going on without CUDA graphs, since {obstacle}")
        self._has_failed = True
        self.release()

    def _record(self, compute: Pass, batch: Batch, count: Tensor) -> tuple[Tensor, list[Tensor | None]]:
        try:
            loss = _in_this_thread(compute, batch, count)
            return _alias(loss), [None if x.grad is None else _alias(x.grad) for x in self._weights if not self._sums]
        finally:
            self._set_gradients(self._sums or [None] * len(self._weights))

    def _set_gradients(self, gradients: list[Any]) -> None:
        for weight, gradient in zip(self._weights, gradients, strict=False):
            weight.grad = gradient


def _in_this_thread(compute: Pass, batch: Batch, count: Tensor) -> Tensor:
    """Autograd's own thread would allocate outside the pool."""
    with torch.autograd.set_multithreading_enabled(False):
        return compute(batch, count)


def _alias(x: Tensor) -> Tensor:
    """Does not own the memory, so the next capture uses that too. It is valid while the pool exists."""
    owner = x.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(owner.data_ptr(), x.device, owner.nbytes())
    return x.new_empty(0).set_(storage, x.storage_offset(), x.shape, x.stride())
