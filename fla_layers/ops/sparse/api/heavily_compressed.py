"""The stages of DeepSeek-V4's heavily compressed attention. Norms and rotary positions are left to the caller."""

import torch
from torch import Tensor
from torch.nn import functional as F

from fla_layers.ops.attention import checked_window
from fla_layers.ops.sparse.checks import (
    MAX_BLOCK_SIZE,
    MAX_SHARED_HEAD_SIZE,
    check_beside,
    check_packing,
    checked_heads,
    checked_like,
)
from fla_layers.ops.sparse.pattern import Band, Part, SparsePattern
from fla_layers.ops.sparse.plan import attend, compress
from fla_layers.runtime.backend import Backend, follow_autocast
from fla_layers.runtime.checks import (
    check_boundaries,
    check_dtype,
    check_flags,
    check_shape,
    check_sizes,
    checked_scale,
)


def heavily_compressed_attention_compress(
    values: Tensor, logits: Tensor, bias: Tensor, *, cu_seqlens: Tensor | None = None, backend: Backend = "auto"
) -> Tensor:
    """Pools each whole block of m tokens into one entry, with a softmax over the block for each channel.

    Args:
        values, logits: [B, T, D].
        bias: [m, D], added to the logits of each block.
        cu_seqlens: [N + 1] boundaries from 0 to T, for sequences packed into batch size 1. Blocks then restart in each
            sequence, whose entries begin at `cu_seqlens[n] // m`; room that stays empty holds zeros.

    Returns:
        [B, T // m, D] in the dtype of `values`. A ragged tail makes no entry.
    """
    return checked_compress(values, logits, bias, cu_seqlens, 1, backend)


def heavily_compressed_attention(
    q: Tensor,
    entries: Tensor,
    block_size: int,
    *,
    tokens: Tensor | None = None,
    window: int | None = None,
    sink: Tensor | None = None,
    see_own_block: bool = True,
    scale: float | None = None,
    cu_seqlens: Tensor | None = None,
    backend: Backend = "auto",
) -> tuple[Tensor, Tensor]:
    """Attention over the entries of all finished blocks. Each entry is both key and value, for all heads.

    Args:
        q: [B, T, H, D], with D up to 512.
        entries: [B, N, D], one for each `block_size` tokens.
        tokens, window: [B, T, D] more entries, of which each query sees the `window` that end with its own.
        sink: [H] unscaled logits of a key whose value is zero.
        see_own_block: whether a block's last token sees its entry, as in the released models. False is singe-kernel's.
        scale: multiplies the scores; D ** -0.5 by default.
        cu_seqlens: as for the compressor.

    Returns:
        The output [B, T, H, D], and the natural log-sum-exp [B, T, H]. A query that sees nothing gets 0 and -inf.
    """
    q = checked_heads("q", q, MAX_SHARED_HEAD_SIZE)
    part = checked_entries("entries", entries, q, entry_band(block_size, see_own_block), cu_seqlens)
    return attend_with_window(q, part, tokens, window, sink, scale, backend)


def grouped_output_projection(heads: Tensor, weight_group: Tensor, weight_final: Tensor | None = None) -> Tensor:
    """Projects each of G groups of consecutive heads with a matrix of its own, then all results together.

    These are plain matrix products, which PyTorch's own kernels do on every device.

    Args:
        heads: [B, T, H, D].
        weight_group: [G, H * D / G, R].
        weight_final: [G * R, hidden]. None returns the groups' results side by side, as [B, T, G * R].
    """
    check_dtype("heads", heads)
    check_shape("heads", heads, batch=None, time=None, head=None, dim=None)
    x = follow_autocast(heads).flatten(2)
    weight_group = checked_like("weight_group", weight_group, x, groups=None, inputs=None, rank=None)
    groups, inputs, rank = weight_group.shape
    if groups * inputs != x.shape[2]:
        raise ValueError(f"weight_group has {groups} groups of {inputs} inputs, expected {x.shape[2]} inputs in all")
    grouped = torch.einsum("btgi,gir->btgr", x.unflatten(2, (groups, inputs)), weight_group).flatten(2)
    if weight_final is None:
        return grouped
    return F.linear(grouped, checked_like("weight_final", weight_final, x, inputs=groups * rank, hidden=None).T)


def checked_compress(
    values: Tensor, logits: Tensor, bias: Tensor, cu_seqlens: Tensor | None, streams: int, backend: str
) -> Tensor:
    check_dtype("values", values)
    check_shape("values", values, batch=None, time=None, channels=None)
    values, (batch, time, channels) = follow_autocast(values), values.shape
    if channels % streams:
        raise ValueError(f"values has {channels} channels, expected {streams} streams of one size")
    logits = checked_like("logits", logits, values, batch=batch, time=time, channels=channels)
    check_beside("bias", bias, values, block_size=None, channels=channels)
    if not 1 <= bias.shape[0] <= MAX_BLOCK_SIZE:
        raise ValueError(f"bias has shape {list(bias.shape)}, expected a block size from 1 to {MAX_BLOCK_SIZE}")
    if cu_seqlens is not None:
        check_boundaries("cu_seqlens", cu_seqlens, values)
    return compress(values, logits, bias, cu_seqlens, streams, backend)


def entry_band(block_size: int, see_own_block: bool = True) -> Band:
    check_sizes(MAX_BLOCK_SIZE, block_size=block_size)
    check_flags(see_own_block=see_own_block)
    return Band(ahead=int(see_own_block), rate=block_size)


def checked_entries(name: str, entries: Tensor, q: Tensor, band: Band, cu_seqlens: Tensor | None) -> Part:
    """From [B, N, D], as a compressor returns them."""
    entries = checked_like(name, entries, q, batch=q.shape[0], entries=None, dim=q.shape[3])
    check_packing(cu_seqlens, q, name, entries, band.rate)
    boundaries = None if cu_seqlens is None else cu_seqlens // band.rate
    return Part(entries[:, :, None], None, SparsePattern(band, cu_seqlens, boundaries))


def attend_with_window(
    q: Tensor, entries: Part, tokens: Tensor | None, window: int | None, sink: Tensor | None, scale: float | None,
    backend: Backend,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    parts, window, cu_seqlens = [entries], checked_window(window), entries.pattern.query_boundaries
    if tokens is not None and window is not None:
        tokens = checked_like("tokens", tokens, q, batch=q.shape[0], time=q.shape[1], dim=q.shape[3])
        parts.insert(
            0, Part(tokens[:, :, None], None, SparsePattern(Band.neighborhood(window), cu_seqlens, cu_seqlens))
        )
    elif tokens is not None or window is not None:
        raise ValueError("got one of tokens and window, expected both or neither")
    if sink is not None:
        check_beside("sink", sink, q, heads=q.shape[2])
    return attend(q, parts, sink, checked_scale(scale, q.shape[3]), backend)
