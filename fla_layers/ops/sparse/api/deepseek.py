"""The stages of DeepSeek-V4's heavily compressed attention, and of its compressed sparse attention.

Norms and rotary positions are left to the caller. `cu_seqlens` and `see_own_block` mean the same in all. Columns of
scores, and indices, count from the first entry of the query's own sequence.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

from fla_layers.ops.attention.checks import check_beside, checked_window
from fla_layers.ops.sparse import checks, plan
from fla_layers.ops.sparse.checks import (
    MAX_BLOCK_SIZE,
    MAX_HEAD_SIZE,
    MAX_SHARED_HEAD_SIZE,
    MAX_TOP_K,
    checked_heads,
    checked_like,
)
from fla_layers.ops.sparse.loss import indexer_loss
from fla_layers.ops.sparse.pattern import EVERYTHING, Band, Part, SparsePattern
from fla_layers.ops.sparse.records import Indexing, Rows, Scoring
from fla_layers.runtime.backend import Backend, follow_autocast
from fla_layers.runtime.checks import (
    check_boundaries,
    check_dtype,
    check_flags,
    check_index_table,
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
    return _checked_compress(values, logits, bias, cu_seqlens, 1, backend)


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
    part = _checked_entries("entries", entries, q, _entry_band(block_size, see_own_block), cu_seqlens)
    return _attend_with_window(q, part, tokens, window, sink, scale, backend)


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


def compressed_sparse_attention_compress(
    values: Tensor, logits: Tensor, bias: Tensor, *, cu_seqlens: Tensor | None = None, backend: Backend = "auto"
) -> Tensor:
    """Pools two streams into one entry for each whole block of m tokens, with one softmax over 2m slots.

    Args:
        values, logits: [B, T, 2 * D]. An entry reads the last D channels of its own block, and the first D channels of
            the block before, as checkpoints lay them out. A sequence's first entry has only its own block.
        bias: [m, 2 * D], added to the logits of each block.

    Returns:
        [B, T // m, D] in the dtype of `values`. A ragged tail makes no entry.
    """
    return _checked_compress(values, logits, bias, cu_seqlens, 2, backend)


def compressed_sparse_attention_lightning_indexer(
    q: Tensor,
    keys: Tensor,
    weights: Tensor,
    block_size: int | None = None,
    *,
    see_own_block: bool = True,
    scale: float = 1.0,
    cu_seqlens: Tensor | None = None,
    backend: Backend = "auto",
) -> Tensor:
    """The score of entry s for token t: `scale * sum over h of weights[t, h] * max(0, q[t, h] . keys[s])`.

    This holds all scores at once. `compressed_sparse_attention_select` does not.

    Args:
        q, keys, weights: [B, T, H, D] with D up to 256, [B, N, D] and [B, T, H].
        block_size: entries of unfinished blocks score -inf. None scores them all, and takes no `cu_seqlens`.
        scale: the released models use (H * D) ** -0.5.

    Returns:
        [B, T, N] in float32 (float64 if q is).
    """
    band = _band_or_everything(block_size, see_own_block, cu_seqlens)
    q, part = _checked_indexer("", q, keys, weights, band, cu_seqlens)
    scoring = Scoring("relu", q, weights, part, checked_scale(scale, q.shape[2] * q.shape[3]))
    return plan.index_scores(Indexing(scoring, backend))[:, :, 0]


def compressed_sparse_attention_topk_selector(
    scores: Tensor,
    top_k: int,
    block_size: int,
    *,
    see_own_block: bool = True,
    positions: Tensor | None = None,
    entries: Tensor | None = None,
    backend: Backend = "auto",
) -> Tensor | tuple[Tensor, Tensor]:
    """Each token's best `top_k` entries among those of finished blocks.

    Args:
        scores: [B, T, N].
        positions: [B, T], each token's position in its sequence. None means 0 to T - 1.
        entries: [B, N, D], to copy out for each token as singe-kernel does.

    Returns:
        [B, T, top_k] int32 indices by descending score, ties to the lower index, then -1. With `entries`, also the
        [B, T, top_k, D] copies, which are zero at -1.
    """
    check_dtype("scores", scores)
    check_shape("scores", scores, batch=None, time=None, entries=None)
    check_sizes(MAX_TOP_K, top_k=top_k)
    band, (batch, time, count) = _entry_band(block_size, see_own_block), scores.shape
    visible = (checks.checked_positions("positions", positions, scores) + band.ahead) // block_size
    rows = Rows(scores.detach().flatten(0, 1), visible.flatten(), top_k, backend)
    indices = plan.top_k(rows).view(batch, time, top_k)
    if entries is None:
        return indices
    check_beside("entries", entries, scores, batch=batch, entries=count, dim=None)
    zero_last = F.pad(entries, (0, 0, 0, 1))
    return indices, zero_last[torch.arange(batch, device=scores.device)[:, None, None], indices]


def compressed_sparse_attention_select(
    q: Tensor,
    keys: Tensor,
    weights: Tensor,
    top_k: int,
    block_size: int,
    *,
    see_own_block: bool = True,
    cu_seqlens: Tensor | None = None,
    backend: Backend = "auto",
) -> Tensor:
    """The lightning indexer and the selector in one, in bounded pieces. Returns [B, T, top_k] indices."""
    check_sizes(MAX_TOP_K, top_k=top_k)
    q, part = _checked_indexer("", q, keys, weights, _entry_band(block_size, see_own_block), cu_seqlens)
    return plan.select_entries(q, weights, part, top_k, backend)[:, :, 0]


def compressed_sparse_attention_shared_mqa(
    q: Tensor,
    entries: Tensor,
    indices: Tensor | None = None,
    *,
    valid: Tensor | None = None,
    tokens: Tensor | None = None,
    window: int | None = None,
    sink: Tensor | None = None,
    scale: float | None = None,
    block_size: int | None = None,
    cu_seqlens: Tensor | None = None,
    backend: Backend = "auto",
) -> tuple[Tensor, Tensor]:
    """Attention over each token's selected entries. Each is both key and value, for all heads.

    The Triton backward pass uses atomics, unless `torch.use_deterministic_algorithms(True)` is set.

    Args:
        q: [B, T, H, D], with D up to 512.
        entries, indices: [B, N, D] and [B, T, n]. Indices that name no entry, such as -1, are skipped, and duplicates
            count twice. Or, as in singe-kernel, each token's own copies [B, T, n, D] and no indices.
        valid: [B, T, n], False at more slots to skip.
        tokens, window, sink, scale: as in `heavily_compressed_attention`.
        block_size: skips entries of unfinished blocks too. Packed entries need it.

    Returns:
        The output [B, T, H, D], and the natural log-sum-exp [B, T, H]. A query that sees nothing gets 0 and -inf.
    """
    q = checked_heads("q", q, MAX_SHARED_HEAD_SIZE)
    batch, time = q.shape[:2]
    if indices is None:
        copies = checked_like(
            "entries, without indices,", entries, q, batch=batch, time=time, slots=None, dim=q.shape[3]
        )
        if block_size is not None or cu_seqlens is not None:
            raise ValueError("block_size or cu_seqlens came without indices, expected entries [B, N, D] and indices")
        slots = torch.arange(time * copies.shape[2], device=q.device)
        entries, indices = copies.flatten(1, 2), slots.view(copies.shape[1:3]).expand(copies.shape[:3])
    part = _checked_entries("entries", entries, q, _band_or_everything(block_size, True, cu_seqlens), cu_seqlens)
    return _attend_with_window(q, _listed(part, q, indices, valid), tokens, window, sink, scale, backend)


def compressed_sparse_attention_indexer_loss(
    index_q: Tensor,
    index_keys: Tensor,
    weights: Tensor,
    q: Tensor,
    entries: Tensor,
    lse: Tensor,
    block_size: int,
    indices: Tensor | None = None,
    *,
    see_own_block: bool = True,
    index_scale: float = 1.0,
    scale: float | None = None,
    mask: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    backend: Backend = "auto",
) -> Tensor:
    """The mean over tokens of KL(attention's weights, summed over heads | softmax of the index scores).

    Only the first three arguments get gradients. With indices, the Triton path uses atomics as `shared_mqa` does.

    Args:
        index_q, index_keys, weights, index_scale: the lightning indexer's arguments.
        q, entries, scale: those of the attention, and `lse` what it returned, window and sink included.
        indices: [B, T, n], the entries that both distributions cover. None, for the dense warm-up, means all visible.
        mask: [B, T], False at tokens to leave out of the mean. A token without entries adds zero.
    """
    band = _entry_band(block_size, see_own_block)
    index_q, part = _checked_indexer("index_", index_q, index_keys, weights, band, cu_seqlens)
    q = checks.checked_target(q, lse, mask, index_q, MAX_SHARED_HEAD_SIZE)
    entries = checked_like("entries", entries, q, batch=q.shape[0], entries=part.k.shape[1], dim=q.shape[3])
    part = part if indices is None else _listed(part, q, indices, None)
    index_scale = checked_scale(index_scale, index_q.shape[2] * index_q.shape[3], "index_scale")
    indexer = Scoring("relu", index_q, weights, part, index_scale)
    attention = Scoring("softmax", q, lse, part._replace(k=entries[:, :, None]), checked_scale(scale, q.shape[3]))
    return indexer_loss(indexer, attention, mask, backend)


def _band_or_everything(block_size: int | None, see_own_block: bool, cu_seqlens: Tensor | None) -> Band:
    if block_size is not None:
        return _entry_band(block_size, see_own_block)
    if cu_seqlens is not None:
        raise ValueError("cu_seqlens came without block_size, expected both: they say where a sequence's entries are")
    return EVERYTHING


def _checked_indexer(
    prefix: str, q: Tensor, keys: Tensor, weights: Tensor, band: Band, cu_seqlens: Tensor | None
) -> tuple[Tensor, Part]:
    q = checked_heads(prefix + "q", q, MAX_HEAD_SIZE)
    check_beside("weights", weights, q, batch=q.shape[0], time=q.shape[1], heads=q.shape[2])
    return q, _checked_entries(prefix + "keys", keys, q, band, cu_seqlens)


def _listed(part: Part, q: Tensor, indices: Tensor, valid: Tensor | None) -> Part:
    check_index_table("indices", indices, q.device, batch=q.shape[0], time=q.shape[1], slots=None)
    return part.listing(checks.without_invalid(indices, valid, q, slots=indices.shape[2])[:, :, None])


def _checked_compress(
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
    return plan.compress(values, logits, bias, cu_seqlens, streams, backend)


def _entry_band(block_size: int, see_own_block: bool = True) -> Band:
    check_sizes(MAX_BLOCK_SIZE, block_size=block_size)
    check_flags(see_own_block=see_own_block)
    return Band(ahead=int(see_own_block), rate=block_size)


def _checked_entries(name: str, entries: Tensor, q: Tensor, band: Band, cu_seqlens: Tensor | None) -> Part:
    """From [B, N, D], as a compressor returns them."""
    entries = checked_like(name, entries, q, batch=q.shape[0], entries=None, dim=q.shape[3])
    checks.check_packing(cu_seqlens, q, name, entries, band.rate)
    boundaries = None if cu_seqlens is None else cu_seqlens // band.rate
    return Part(entries[:, :, None], None, SparsePattern(band, cu_seqlens, boundaries))


def _attend_with_window(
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
    return plan.attend(q, parts, sink, checked_scale(scale, q.shape[3]), backend)
