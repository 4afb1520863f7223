"""Compression of blocks of tokens into entries."""

from typing import Any

import torch
from torch import Tensor

from fla_layers.ops.sparse.records import Entries
from fla_layers.runtime.backend import accumulator_dtype
from fla_layers.runtime.dispatch import chosen_path, register_op
from fla_layers.runtime.export import unguarded
from fla_layers.runtime.sequences import Sequences, owners


def compress(
    values: Tensor, logits: Tensor, bias: Tensor, cu_seqlens: Tensor | None, streams: int, backend: str
) -> Tensor:
    """From [B, T, streams * D] to [B, T // m, D]. Packed sequence n has its first entry at `cu_seqlens[n] // m`."""
    bias = bias.to(accumulator_dtype(values.dtype))
    count = unguarded(values.shape[1] // bias.shape[0])
    return _forward(values, logits, bias, cu_seqlens, count, streams, backend)[0].to(values.dtype)


def locate_entries(sequences: Sequences, size: int, device: torch.device) -> Entries:
    """Whatever the boundaries hold, the tokens exist."""
    count = unguarded(sequences.length // size)
    number = torch.arange(count, device=device)
    if sequences.boundaries is None:
        firsts = torch.arange(sequences.rows, device=device)[:, None] * sequences.length + number * size
        return Entries(firsts.flatten(), number.repeat(sequences.rows))
    boundaries = sequences.boundaries.long().clamp(0, sequences.length)
    sequence = owners(boundaries // size, count)
    begin, end = boundaries[sequence], boundaries[sequence + 1]
    number = (number - begin // size).clamp_min(-1)
    return Entries(begin + number * size, number.where(begin + (number + 1) * size <= end, -1))


def _inputs(values: Tensor, logits: Tensor, bias: Tensor, cu_seqlens: Tensor | None) -> tuple[Any, ...]:
    entries = locate_entries(Sequences.of(values, cu_seqlens), len(bias), values.device)
    return values.contiguous(), logits.contiguous(), bias.contiguous(), entries


def _result_shape(values: Tensor, count: int, streams: int) -> tuple[int, int, int]:
    return values.shape[0], count, values.shape[2] // streams


@register_op("compress")
def _forward(
    values: Tensor, logits: Tensor, bias: Tensor, cu_seqlens: Tensor | None, count: int, streams: int, backend: str
) -> tuple[Tensor, Tensor]:
    inputs, shape = _inputs(values, logits, bias, cu_seqlens), _result_shape(values, count, streams)
    with chosen_path("sparse", backend, values, inputs[3].number) as path:
        pooled, lse = path.compress(*inputs, streams)
    return pooled.view(shape).detach(), lse.view(shape)


@register_op("compress_backward")
def _backward(
    d_pooled: Tensor, pooled: Tensor, lse: Tensor,
    values: Tensor, logits: Tensor, bias: Tensor, cu_seqlens: Tensor | None, streams: int, backend: str,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    results = tuple(x.flatten(0, 1).contiguous() for x in (d_pooled, pooled, lse))
    with chosen_path("sparse", backend, values, pooled) as path:
        *gradients, d_bias = path.compress_backward(*_inputs(values, logits, bias, cu_seqlens), streams, results)
    return gradients[0], gradients[1], d_bias.contiguous()


@_forward.register_fake
def _(
    values: Tensor, logits: Tensor, bias: Tensor, cu_seqlens: Tensor | None, count: int, streams: int, *_: Any
) -> Any:
    return tuple(bias.new_empty(_result_shape(values, count, streams)) for _ in range(2))


@_backward.register_fake
def _(*arguments: Any) -> Any:
    return tuple(x.new_empty(x.shape) for x in arguments[3:6])


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*output, *inputs[:4])
    ctx.options = inputs[5:]


def _differentiate(ctx: Any, d_pooled: Tensor, _: Tensor) -> tuple[Any, ...]:
    return *_backward(d_pooled, *ctx.saved_tensors, *ctx.options), None, None, None, None


_forward.register_autograd(_differentiate, setup_context=_save)
