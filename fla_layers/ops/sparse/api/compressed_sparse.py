"""The stages of DeepSeek-V4's compressed sparse attention. Norms and rotary positions are left to the caller.

`cu_seqlens` and `see_own_block` are as in heavily compressed attention. Columns of scores, and indices, count from the
first entry of the query's own sequence.
"""

import torch
from torch import Tensor

from fla_layers.ops.attention import MAX_HEAD_SIZE
from fla_layers.ops.sparse import plan
from fla_layers.ops.sparse.api.heavily_compressed import (
    attend_with_window,
    checked_compress,
    checked_entries,
    entry_band,
)
from fla_layers.ops.sparse.checks import (
    MAX_SHARED_HEAD_SIZE,
    MAX_TOP_K,
    check_beside,
    check_mask,
    checked_heads,
    checked_like,
    checked_positions,
)
from fla_layers.ops.sparse.loss import indexer_loss
from fla_layers.ops.sparse.pattern import EVERYTHING, Band, Part
from fla_layers.ops.sparse.records import Indexing, Rows, Scoring
from fla_layers.runtime.backend import Backend
from fla_layers.runtime.checks import check_dtype, check_index_table, check_shape, check_sizes, checked_scale
from fla_layers.runtime.sequences import to_device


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
    return checked_compress(values, logits, bias, cu_seqlens, 2, backend)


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
    band, (batch, time, count) = entry_band(block_size, see_own_block), scores.shape
    visible = (checked_positions("positions", positions, scores) + band.ahead) // block_size
    rows = Rows(scores.detach().flatten(0, 1), visible.flatten(), top_k, backend)
    indices = plan.top_k(rows).view(batch, time, top_k)
    if entries is None:
        return indices
    check_beside("entries", entries, scores, batch=batch, entries=count, dim=None)
    zero_last = torch.nn.functional.pad(entries, (0, 0, 0, 1))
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
    q, part = _checked_indexer("", q, keys, weights, entry_band(block_size, see_own_block), cu_seqlens)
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
    part = checked_entries("entries", entries, q, _band_or_everything(block_size, True, cu_seqlens), cu_seqlens)
    return attend_with_window(q, _listed(part, q, indices, valid), tokens, window, sink, scale, backend)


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
    band = entry_band(block_size, see_own_block)
    index_q, part = _checked_indexer("index_", index_q, index_keys, weights, band, cu_seqlens)
    batch, time = index_q.shape[:2]
    q = checked_heads("q", q, MAX_SHARED_HEAD_SIZE, batch, time)
    q = checked_like("q", q, index_q, batch=batch, time=time, heads=None, dim=None)
    entries = checked_like("entries", entries, q, batch=batch, entries=part.k.shape[1], dim=q.shape[3])
    check_beside("lse", lse, q, batch=batch, time=time, heads=q.shape[2])
    if mask is not None:
        check_mask("mask", mask, q, batch=batch, time=time)
    part = part if indices is None else _listed(part, q, indices, None)
    index_scale = checked_scale(index_scale, index_q.shape[2] * index_q.shape[3], "index_scale")
    indexer = Scoring("relu", index_q, weights, part, index_scale)
    attention = Scoring("softmax", q, lse, part._replace(k=entries[:, :, None]), checked_scale(scale, q.shape[3]))
    return indexer_loss(indexer, attention, mask, backend)


def _band_or_everything(block_size: int | None, see_own_block: bool, cu_seqlens: Tensor | None) -> Band:
    if block_size is not None:
        return entry_band(block_size, see_own_block)
    if cu_seqlens is not None:
        raise ValueError("cu_seqlens came without block_size, expected both: they say where a sequence's entries are")
    return EVERYTHING


def _checked_indexer(
    prefix: str, q: Tensor, keys: Tensor, weights: Tensor, band: Band, cu_seqlens: Tensor | None
) -> tuple[Tensor, Part]:
    q = checked_heads(prefix + "q", q, MAX_HEAD_SIZE)
    check_beside("weights", weights, q, batch=q.shape[0], time=q.shape[1], heads=q.shape[2])
    return q, checked_entries(prefix + "keys", keys, q, band, cu_seqlens)


def _listed(part: Part, q: Tensor, indices: Tensor, valid: Tensor | None) -> Part:
    check_index_table("indices", indices, q.device, batch=q.shape[0], time=q.shape[1], slots=None)
    if valid is not None:
        check_mask("valid", valid, q, batch=q.shape[0], time=q.shape[1], slots=indices.shape[2])
        indices = to_device(indices, q.device).where(valid, -1)
    return part.listing(indices[:, :, None])
