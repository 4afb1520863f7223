"""The stages of MiniMax sparse attention (arXiv:2606.13392). Norms and rotary positions are left to the caller.

Each group of query heads that share a KV head selects its own blocks. With `cu_seqlens`, blocks and positions count
from the start of the query's own sequence.
"""

import torch
from torch import Tensor

from fla_layers.ops.attention.checks import check_keys, checked_qkv
from fla_layers.ops.sparse import checks, plan
from fla_layers.ops.sparse.checks import (
    MAX_BLOCK_SIZE,
    MAX_HEAD_SIZE,
    MAX_TOP_K,
    checked_heads,
    checked_like,
    checked_positions,
)
from fla_layers.ops.sparse.loss import indexer_loss
from fla_layers.ops.sparse.pattern import EVERYTHING, Band, Part, SparsePattern
from fla_layers.ops.sparse.records import Rows, Scoring
from fla_layers.runtime.backend import Backend
from fla_layers.runtime.checks import (
    INDEX_DTYPES,
    check_dtype,
    check_flags,
    check_index_table,
    check_integers,
    check_shape,
    check_sizes,
    checked_scale,
)
from fla_layers.runtime.export import unguarded


def minimax_sparse_attention_block_max(
    scores: Tensor, block_size: int, *, causal: bool = True, positions: Tensor | None = None, backend: Backend = "auto"
) -> Tensor:
    """The highest score in each block of keys; a ragged tail is a block too. Its gradient goes to the first such key.

    Args:
        scores: [B, T, G, keys].
        causal: leaves out the keys after the query; a block of only those gets -inf. singe-kernel's has no mask.
        positions: [B, T], each query's position. None aligns the last query with the last key.

    Returns:
        [B, T, G, ceil(keys / block_size)] in the dtype of `scores`.
    """
    _check_scores("scores", scores, causal)
    check_sizes(MAX_BLOCK_SIZE, block_size=block_size)
    ends = checked_positions("positions", positions, scores, scores.shape[3] - scores.shape[1]) + 1
    counts = _for_each_group(ends if causal else torch.full_like(ends, scores.shape[3]), scores)
    blocks = unguarded((scores.shape[3] + block_size - 1) // block_size)
    best = plan.block_argmax(Rows(scores.detach().flatten(0, 2), counts, block_size, backend, blocks))
    best = best.unflatten(0, scores.shape[:3])
    return scores.gather(3, best.clamp_min(0)).masked_fill(best < 0, -torch.inf)


def minimax_sparse_attention_select_topk_blocks(
    block_scores: Tensor, top_k: int, local_block: Tensor, *, causal: bool = True, backend: Backend = "auto"
) -> Tensor:
    """Each query's local block, then the best `top_k - 1` others by descending score, ties to the lower index.

    Args:
        block_scores: [B, T, G, blocks].
        local_block: [B, T], usually `position // block_size`. It is clamped into range.
        causal: only earlier blocks compete. In singe-kernel later ones do too.

    Returns:
        [B, T, G, top_k] in int32, with -1 where blocks run out.
    """
    _check_scores("block_scores", block_scores, causal)
    check_sizes(MAX_TOP_K, top_k=top_k)
    check_dtype("local_block", local_block, INDEX_DTYPES)
    scores, blocks = block_scores.detach().flatten(0, 2), block_scores.shape[3]
    local = checked_positions("local_block", local_block, block_scores).clamp_min(0).clamp_max(blocks - 1)
    local = _for_each_group(local, block_scores)
    if causal:
        others = plan.top_k(Rows(scores, local, top_k, backend))
    else:
        before = torch.arange(scores[:, 1:].shape[1], device=scores.device) < local[:, None]
        without_local = scores[:, :-1].where(before, scores[:, 1:])
        others = plan.top_k(Rows(without_local, torch.full_like(local, blocks - 1), top_k, backend))
        others = others + (others >= local.clamp_min(0)[:, None])
    return torch.cat([local[:, None].int(), others[:, :-1]], 1).unflatten(0, block_scores.shape[:3])


def minimax_sparse_attention_select(
    index_q: Tensor,
    index_keys: Tensor,
    top_k: int,
    block_size: int,
    *,
    cu_seqlens: Tensor | None = None,
    backend: Backend = "auto",
) -> Tensor:
    """Index scores, block maximum and causal selection in one, in bounded pieces.

    Args:
        index_q, index_keys: [B, T, G, D] with D up to 256, and [B, S, D]. The last query is aligned with the last key.

    Returns:
        [B, T, G, top_k] blocks.
    """
    check_sizes(MAX_TOP_K, top_k=top_k)
    check_sizes(MAX_BLOCK_SIZE, block_size=block_size)
    index_q, part = _checked_indexer(index_q, index_keys, cu_seqlens)
    return plan.select_blocks(index_q, part, block_size, top_k, backend)


def minimax_sparse_attention_selected_token_positions(
    blocks: Tensor, block_size: int, length: int, *, positions: Tensor | None = None, backend: Backend = "auto"
) -> tuple[Tensor, Tensor]:
    """Expands blocks into the positions of their tokens.

    Args:
        blocks: [B, T, G, top_k], with -1 for none.
        length: the number of keys.
        positions: [B, T], each query's position. None aligns the last query with the last key.

    Returns:
        [B, T, G, top_k * block_size] int32 positions, clamped into `length`, and whether each is valid: in a block, and
        not after the query.
    """
    check_dtype("blocks", blocks, INDEX_DTYPES)
    check_shape("blocks", blocks, batch=None, time=None, groups=None, top_k=None)
    check_sizes(MAX_BLOCK_SIZE, block_size=block_size)
    if not isinstance(length, torch.SymInt):
        check_integers(0, length=length)
    ends = (checked_positions("positions", positions, blocks, length - blocks.shape[1]) + 1).clamp_max(length)
    rows = Rows(blocks.flatten(0, 2), _for_each_group(ends, blocks), block_size, backend, length)
    tokens, valid = plan.block_positions(rows)
    return tokens.unflatten(0, blocks.shape[:3]), valid.unflatten(0, blocks.shape[:3])


def minimax_sparse_attention_gathered_gqa(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    selected: Tensor,
    valid: Tensor | None = None,
    *,
    block_size: int | None = None,
    scale: float | None = None,
    cu_seqlens: Tensor | None = None,
    backend: Backend = "auto",
) -> tuple[Tensor, Tensor]:
    """Grouped-query attention over the keys selected for each token and KV head.

    For positions, and blocks of fewer than 16 keys, the Triton backward pass uses atomics, unless
    `torch.use_deterministic_algorithms(True)` is set.

    Args:
        q: [B, T, H, K], with K up to 256.
        k, v: [B, S, Hkv, K] and [B, S, Hkv, V], with Hkv a divisor of H and V up to 256.
        selected: [B, T, Hkv, n] positions. Those that name no key, such as -1, are skipped; duplicates count twice.
        valid: [B, T, Hkv, n], False at more slots to skip.
        block_size: `selected` holds blocks of this size, which is faster. Keys after the query are then skipped, with
            the last query aligned with the last key.
        scale: multiplies the scores; K ** -0.5 by default.

    Returns:
        The output [B, T, H, V], and the natural log-sum-exp [B, T, H]. A query that sees nothing gets 0 and -inf.
    """
    q, k, v = checked_qkv(q, k, v, same_length=False, most=MAX_HEAD_SIZE)
    if block_size is None:
        checks.check_packing(cu_seqlens, q, "k", k)
        pattern = SparsePattern(EVERYTHING, cu_seqlens, cu_seqlens)
    else:
        pattern = _causal(q, "k", k, cu_seqlens)
    _check_lists("selected", selected, q, k.shape[2], 1 if block_size is None else block_size)
    selected = checks.without_invalid(selected, valid, q, kv_heads=k.shape[2], slots=selected.shape[3])
    part = Part(k, v, pattern).listing(selected, block_size or 1)
    return plan.attend(q, [part], None, checked_scale(scale, q.shape[3]), backend)


def minimax_sparse_attention_indexer_loss(
    index_q: Tensor,
    index_keys: Tensor,
    q: Tensor,
    k: Tensor,
    lse: Tensor,
    blocks: Tensor | None = None,
    block_size: int | None = None,
    *,
    index_scale: float | None = None,
    scale: float | None = None,
    mask: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    backend: Backend = "auto",
) -> Tensor:
    """The mean over tokens and groups of KL(the group's mean attention weights | softmax of the index scores).

    Only the first two arguments get gradients. The Triton path uses atomics where `gathered_gqa` does.

    Args:
        index_q, index_keys: [B, T, Hkv, D] and [B, S, D]. `index_scale` is D ** -0.5 by default.
        q, k, scale: those of the attention, and `lse` what it returned.
        blocks: [B, T, Hkv, top_k], whose tokens up to the query both distributions cover. None, for the dense warm-up,
            means all tokens up to the query.
        mask: [B, T], False at tokens to leave out of the mean.
    """
    index_q, part = _checked_indexer(index_q, index_keys, cu_seqlens)
    batch, _, groups, size = index_q.shape
    q = checks.checked_target(q, lse, mask, index_q, MAX_HEAD_SIZE)
    k = checked_like("k", k, q, batch=batch, keys=part.k.shape[1], kv_heads=groups, dim=q.shape[3])
    check_keys("", k, k, q, batch=batch, keys=None)
    if blocks is not None:
        if block_size is None:
            raise ValueError("blocks came without block_size, expected both")
        _check_lists("blocks", blocks, q, groups, block_size)
        part = part.listing(blocks, block_size)
    indexer = group_scoring(index_q, part, checked_scale(index_scale, size, "index_scale"))
    attention = Scoring("softmax", q, lse, part._replace(k=k), checked_scale(scale, q.shape[3]))
    return indexer_loss(indexer, attention, mask, backend)


def group_scoring(index_q: Tensor, part: Part, scale: float) -> Scoring:
    """All groups share the index keys, but each has its own list: to the loss they are KV heads with one query head."""
    return Scoring("linear", index_q, None, part._replace(k=part.k.expand(-1, -1, index_q.shape[2], -1)), scale)


def _check_scores(name: str, scores: Tensor, causal: bool) -> None:
    check_flags(causal=causal)
    check_dtype(name, scores)
    check_shape(name, scores, batch=None, time=None, groups=None, columns=None)


def _check_lists(name: str, lists: Tensor, q: Tensor, kv_heads: int, block_size: int) -> None:
    check_sizes(MAX_BLOCK_SIZE, block_size=block_size)
    check_index_table(name, lists, q.device, batch=q.shape[0], time=q.shape[1], kv_heads=kv_heads, slots=None)


def _for_each_group(values: Tensor, like: Tensor) -> Tensor:
    return values[..., None].expand(like.shape[:3]).flatten()


def _checked_indexer(index_q: Tensor, index_keys: Tensor, cu_seqlens: Tensor | None) -> tuple[Tensor, Part]:
    index_q = checked_heads("index_q", index_q, MAX_HEAD_SIZE)
    keys = checked_like("index_keys", index_keys, index_q, batch=index_q.shape[0], keys=None, dim=index_q.shape[3])
    return index_q, Part(keys[:, :, None], None, _causal(index_q, "index_keys", keys, cu_seqlens))


def _causal(q: Tensor, name: str, keys: Tensor, cu_seqlens: Tensor | None) -> SparsePattern:
    checks.check_packing(cu_seqlens, q, name, keys)
    lead = keys.shape[1] - q.shape[1]
    if lead < 0:
        raise ValueError(f"{name} has length {keys.shape[1]}, expected at least that of the {q.shape[1]} queries")
    leads = None if lead == 0 else torch.full((q.shape[0],), lead, device=q.device)
    return SparsePattern(Band(), cu_seqlens, cu_seqlens, leads=leads)
