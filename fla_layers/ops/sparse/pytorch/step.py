"""The stages of a decoding step in plain PyTorch. They have fixed shapes, and read nothing on the host."""

import torch
from torch import Tensor

from fla_layers.ops.sparse.records import RingPooling, Writing
from fla_layers.runtime.backend import accumulator_dtype


def write_items(inputs: Writing) -> None:
    stores, items, positions, boundaries, span, rate, _ = inputs
    edges = _edges(stores[0], boundaries)
    slots = edges[:-1] + positions % span // rate
    message = "a CUDA graph was replayed more often than its cache had reserved tokens"
    torch._assert_async((slots < edges[1:]).all(), message)
    for store, item in zip(stores, items, strict=True):
        store.flatten(0, 1).index_put_((slots,), item[:, 0].to(store.dtype))


def pool_ring(inputs: RingPooling) -> Tensor:
    values, logits, bias, positions, boundaries, streams, _ = inputs
    dtype, span, lengths = accumulator_dtype(values.dtype), streams * len(bias), positions[:, None] + 1
    tokens = lengths + torch.arange(-span, 0, device=values.device)
    is_whole = lengths % len(bias) == 0
    absent = ~(is_whole & (tokens >= 0))
    slots = (_edges(values, boundaries)[:-1, None] + tokens % span).masked_fill(absent, 0)

    def own_streams(x: Tensor) -> Tensor:
        """From [B, streams * m, streams * D] to [B, streams * m, D]."""
        blocks = x.unflatten(1, (streams, -1)).unflatten(3, (streams, -1))
        return blocks.diagonal(0, 1, 3).movedim(3, 1).flatten(1, 2)

    value, logit = (x.flatten(0, 1)[slots].to(dtype) for x in (values, logits))
    value = own_streams(value).masked_fill(absent[..., None], 0)
    logit = own_streams(logit + bias.to(dtype).repeat(streams, 1)).masked_fill(absent[..., None], -torch.inf)
    lse = logit.logsumexp(1, keepdim=True)
    weights = (logit - lse.masked_fill(lse == -torch.inf, 0)).exp()
    return (weights * value).sum(1, keepdim=True).to(values.dtype)


def _edges(store: Tensor, boundaries: Tensor | None) -> Tensor:
    """Of the rows, in the flattened store."""
    return torch.arange(len(store) + 1, device=store.device) * store.shape[1] if boundaries is None else boundaries
