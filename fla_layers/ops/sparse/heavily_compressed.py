"""The stages of DeepSeek-V4's heavily compressed attention. Norms and rotary positions are left to the caller."""

import torch
from torch import Tensor
from torch.nn import functional as F

from fla_layers.ops.sparse.checks import MAX_SHARED_HEAD_SIZE, checked_heads, checked_like
from fla_layers.ops.sparse.entries import attend_with_window, checked_compress, checked_entries, entry_band
from fla_layers.runtime.backend import Backend, check_backend, follow_autocast
from fla_layers.runtime.checks import check_dtype, check_shape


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
    check_backend(backend)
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
