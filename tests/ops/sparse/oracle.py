"""The sparse ops by their definitions, with whole score matrices and plain loops.

Each takes the arguments of the op that it stands for, but no backend, and computes in float64.
"""

import math
from itertools import pairwise, product

import torch


def sequences(time, cu_seqlens):
    return [(0, time)] if cu_seqlens is None else list(pairwise(cu_seqlens.tolist()))


def each_token(time, cu_seqlens):
    """Its place in the row, and the start and length of its sequence."""
    for start, stop in sequences(time, cu_seqlens):
        for t in range(start, stop):
            yield t, start, stop - start


def logits_of(q, k, scale):
    """[B, T, H, S] from [B, T, H, D] and [B, S, Hkv, D]."""
    k = k.double().repeat_interleave(q.shape[2] // k.shape[2], 2)
    return torch.einsum("bthd,bshd->bths", q.double(), k) * (q.shape[3] ** -0.5 if scale is None else scale)


def for_each_head(counts, q, kv_heads):
    """[B, T, H, S] from [T, S] or [B, T, Hkv, S]."""
    counts = counts[None, :, None] if counts.ndim == 2 else counts
    counts = counts.to(q.device).double().expand(*q.shape[:2], kv_heads, -1)
    return counts.repeat_interleave(q.shape[2] // kv_heads, 2)


def weights_of(logits, counts):
    """The softmax in which key s occurs `counts[..., s]` times, and its lse. Zeros and -inf if none occurs."""
    blind = counts.sum(-1, keepdim=True) == 0
    logits = (logits + counts.log()).masked_fill(blind, 0)
    return logits.softmax(-1) * ~blind, logits.logsumexp(-1).masked_fill(blind[..., 0], -math.inf)


def attend(q, k, v, counts, scale=None, sink=None):
    logits, counts = logits_of(q, k, scale), for_each_head(counts, q, k.shape[2])
    if sink is not None:
        logits = torch.cat([logits, sink.double()[:, None].expand(*q.shape[:3], 1)], 3)
        counts = torch.cat([counts, counts.new_ones(*q.shape[:3], 1)], 3)
    weights, lse = weights_of(logits, counts)
    v = v.double().repeat_interleave(q.shape[2] // v.shape[2], 2)
    return torch.einsum("bths,bshd->bthd", weights[..., : k.shape[1]], v), lse


def ranked(scores, columns, top_k):
    """The best of `columns`, then -1. NaN is the highest score, as in torch.sort."""
    order = sorted(columns, key=lambda s: (0, 0, s) if math.isnan(scores[s]) else (1, -scores[s], s))
    return (order + [-1] * top_k)[:top_k]


def integers(values, shape, device):
    return torch.tensor(values, dtype=torch.int32, device=device).view(shape)


def positions_of(positions, x, first=0):
    return [range(first, first + x.shape[1])] * len(x) if positions is None else positions.tolist()


def mean_divergence(target, scores, counts, mask):
    """Over the rows of [B, T, G, S]. A duplicate scales both distributions alike, so that it counts as two slots."""
    predicted = weights_of(scores, counts)[0]
    ratio = target.where(target > 0, 1) / predicted.where(target > 0, 1)
    losses = (target * ratio.log()).sum(3)
    losses = losses if mask is None else losses[mask]
    return losses.sum() / max(losses.numel(), 1)


def neighbours(time, kernel_size, dilation=1, mode="clip", cu_seqlens=None):
    """[T, T]: whether token t sees token j."""
    visible = torch.zeros(time, time, dtype=torch.bool)
    for t, start, length in each_token(time, cu_seqlens):
        p, residue = divmod(t - start, dilation)
        members = range(start + residue, start + length, dilation)
        low = {
            "clip": p - kernel_size // 2,
            "shift": max(min(p - kernel_size // 2, len(members) - kernel_size), 0),
            "causal": p - kernel_size + 1,
        }[mode]
        high = {"clip": p + kernel_size // 2, "shift": low + kernel_size - 1, "causal": p}[mode]
        visible[t, list(members[max(low, 0) : high + 1])] = True
    return visible


def neighborhood(q, k, v, kernel_size, dilation=1, mode="clip", scale=None, cu_seqlens=None):
    return attend(q, k, v, neighbours(q.shape[1], kernel_size, dilation, mode, cu_seqlens), scale)[0]


def compress(values, logits, bias, cu_seqlens, streams):
    values, logits, bias = values.double(), logits.double(), bias.double()
    size, width = len(bias), values.shape[2] // streams
    entries = values.new_zeros(len(values), values.shape[1] // size, width)
    for start, stop in sequences(values.shape[1], cu_seqlens):
        for s in range((stop - start) // size):
            first = start + s * size
            slots = [(slice(first, first + size), slice(-width, None))]
            if streams == 2 and s > 0:
                slots.append((slice(first - size, first), slice(width)))
            weights = torch.cat([logits[:, t, c] + bias[:, c] for t, c in slots], 1).softmax(1)
            entries[:, start // size + s] = (weights * torch.cat([values[:, t, c] for t, c in slots], 1)).sum(1)
    return entries


def hca_compress(values, logits, bias, cu_seqlens=None):
    return compress(values, logits, bias, cu_seqlens, 1)


def csa_compress(values, logits, bias, cu_seqlens=None):
    return compress(values, logits, bias, cu_seqlens, 2)


def visible_entries(time, count, block_size, see_own_block=True, cu_seqlens=None):
    """For each token, the range of stored entries that it sees."""
    if block_size is None:
        return [range(count)] * time
    return [
        range(start // block_size, min(start // block_size + (t - start + see_own_block) // block_size, count))
        for t, start, _ in each_token(time, cu_seqlens)
    ]


def entry_counts(batch, count, visible, indices=None, valid=None):
    """[B, T, 1, N]: how often each token sees each stored entry."""
    counts = torch.zeros(batch, len(visible), 1, count).numpy()
    lists = None if indices is None else (indices if valid is None else indices.masked_fill(~valid, -1)).tolist()
    for b, (t, seen) in product(range(batch), enumerate(visible)):
        for s in range(len(seen)) if lists is None else lists[b][t]:
            if 0 <= s < len(seen):
                counts[b, t, 0, seen[s]] += 1
    return torch.from_numpy(counts)


def attend_to_entries(q, entries, counts, tokens, window, sink, scale, cu_seqlens):
    if tokens is not None:
        recent = neighbours(q.shape[1], window, 1, "causal", cu_seqlens)[None, :, None].expand(len(q), -1, -1, -1)
        entries, counts = torch.cat([entries, tokens], 1), torch.cat([counts, recent], 3)
    return attend(q, entries[:, :, None], entries[:, :, None], counts, scale, sink)


def hca(q, entries, block_size, tokens=None, window=None, sink=None, see_own_block=True, scale=None, cu_seqlens=None):
    visible = visible_entries(q.shape[1], entries.shape[1], block_size, see_own_block, cu_seqlens)
    counts = entry_counts(*entries.shape[:2], visible)
    return attend_to_entries(q, entries, counts, tokens, window, sink, scale, cu_seqlens)


def grouped_projection(heads, weight_group, weight_final=None):
    groups = heads.double().chunk(len(weight_group), 2)
    joined = torch.cat([x.flatten(2) @ weight for x, weight in zip(groups, weight_group.double(), strict=True)], 2)
    return joined if weight_final is None else joined @ weight_final.double()


def lightning_scores(q, keys, weights, scale):
    return scale * (weights.double()[..., None] * logits_of(q, keys[:, :, None], 1).relu()).sum(2)


def lightning_indexer(q, keys, weights, block_size=None, see_own_block=True, scale=1.0, cu_seqlens=None):
    stored = lightning_scores(q, keys, weights, scale)
    scores = torch.full_like(stored, -math.inf)
    for t, seen in enumerate(visible_entries(q.shape[1], keys.shape[1], block_size, see_own_block, cu_seqlens)):
        scores[:, t, : len(seen)] = stored[:, t, seen.start : seen.stop]
    return scores


def topk_selector(scores, top_k, block_size, see_own_block=True, positions=None, entries=None):
    (batch, time, count), rows, places = scores.shape, scores.tolist(), positions_of(positions, scores)
    lists = [
        ranked(rows[b][t], range(min((places[b][t] + see_own_block) // block_size, count)), top_k)
        for b, t in product(range(batch), range(time))
    ]
    indices = integers(lists, (batch, time, top_k), scores.device)
    if entries is None:
        return indices
    chosen = indices[..., None] == torch.arange(count, device=scores.device)
    return indices, torch.einsum("btks,bsd->btkd", chosen.double(), entries.double())


def csa_select(q, keys, weights, top_k, block_size, see_own_block=True, cu_seqlens=None):
    scores = lightning_indexer(q, keys, weights, block_size, see_own_block, 1, cu_seqlens)
    positions = torch.tensor([[t - start for t, start, _ in each_token(q.shape[1], cu_seqlens)]] * len(q))
    return topk_selector(scores, top_k, block_size, see_own_block, positions)


def shared_mqa(
    q, entries, indices=None, valid=None, tokens=None, window=None, sink=None, scale=None, block_size=None,
    cu_seqlens=None,
):  # fmt: skip
    if indices is None:
        slots = entries.shape[2]
        visible = [range(t * slots, (t + 1) * slots) for t in range(q.shape[1])]
        entries, indices = entries.flatten(1, 2), torch.arange(slots, device=q.device).expand(entries.shape[:3])
    else:
        visible = visible_entries(q.shape[1], entries.shape[1], block_size, True, cu_seqlens)
    counts = entry_counts(*entries.shape[:2], visible, indices, valid)
    return attend_to_entries(q, entries, counts, tokens, window, sink, scale, cu_seqlens)


def csa_loss(
    index_q, index_keys, weights, q, entries, lse, block_size, indices=None, see_own_block=True, index_scale=1.0,
    scale=None, mask=None, cu_seqlens=None,
):  # fmt: skip
    visible = visible_entries(q.shape[1], entries.shape[1], block_size, see_own_block, cu_seqlens)
    counts = entry_counts(*entries.shape[:2], visible, indices).to(q.device).double()
    each_head = (logits_of(q, entries[:, :, None], scale) - lse.double()[..., None]).exp().detach()
    shares = each_head.where(counts > 0, 0).sum(2, keepdim=True) * counts
    target = (shares / shares.sum(3, keepdim=True)).where(counts > 0, 0)
    scores = lightning_scores(index_q, index_keys, weights, index_scale)
    return mean_divergence(target, scores[:, :, None], counts, mask)


def block_max(scores, block_size, causal=True, positions=None):
    (batch, time, groups, keys), rows = scores.shape, scores.tolist()
    places, starts = positions_of(positions, scores, keys - time), range(0, keys, block_size)
    best = [
        ranked(rows[b][t][g], range(start, min(start + block_size, keys, places[b][t] + 1 if causal else keys)), 1)
        for b, t, g, start in product(range(batch), range(time), range(groups), starts)
    ]
    best = integers(best, (batch, time, groups, len(starts)), scores.device).long()
    return torch.cat([scores.new_full((batch, time, groups, 1), -math.inf), scores], 3).double().gather(3, best + 1)


def select_topk_blocks(block_scores, top_k, local_block, causal=True):
    (batch, time, groups, count), rows, lists = block_scores.shape, block_scores.tolist(), []
    for b, t, g in product(range(batch), range(time), range(groups)):
        local = min(max(int(local_block[b, t]), 0), count - 1)
        others = [s for s in range(local if causal else count) if s != local]
        lists.append([local, *ranked(rows[b][t][g], others, top_k - 1)])
    return integers(lists, (batch, time, groups, top_k), block_scores.device)


def msa_select(index_q, index_keys, top_k, block_size, cu_seqlens=None):
    scores, parts = logits_of(index_q, index_keys[:, :, None], None), []
    lead = index_keys.shape[1] - index_q.shape[1]
    for start, stop in sequences(index_q.shape[1], cu_seqlens):
        peaks = block_max(scores[:, start:stop, :, start : stop + lead], block_size)
        local = (lead + torch.arange(stop - start)) // block_size
        parts.append(select_topk_blocks(peaks, top_k, local.expand(len(scores), -1)))
    return torch.cat(parts, 1)


def token_positions(blocks, block_size, length, positions=None):
    (batch, time, groups, top_k), lists = blocks.shape, blocks.tolist()
    places, tokens, valid = positions_of(positions, blocks, length - time), [], []
    for b, t, g, slot, i in product(*map(range, (*blocks.shape, block_size))):
        token = lists[b][t][g][slot] * block_size + i
        tokens.append(max(min(token, length - 1), 0))
        valid.append(0 <= token < length and token <= places[b][t])
    shape = batch, time, groups, top_k * block_size
    return integers(tokens, shape, blocks.device), integers(valid, shape, blocks.device).bool()


def key_counts(q, k, selected, valid, block_size, cu_seqlens):
    """[B, T, Hkv, S]: how often each group sees each key. Without a block size, later keys count too."""
    counts, lead = torch.zeros(*q.shape[:2], k.shape[2], k.shape[1]), k.shape[1] - q.shape[1]
    lists = (selected if valid is None else selected.masked_fill(~valid, -1)).tolist()
    cells, size = counts.numpy(), block_size or 1
    for b, (t, start, length), g in product(range(len(q)), each_token(q.shape[1], cu_seqlens), range(k.shape[2])):
        stop = lead + (start + length if block_size is None else t + 1)
        for block in lists[b][t][g]:
            if block >= 0 and start + block * size < stop:
                cells[b, t, g, start + block * size : min(start + (block + 1) * size, stop)] += 1
    return counts


def gathered_gqa(q, k, v, selected, valid=None, block_size=None, scale=None, cu_seqlens=None):
    return attend(q, k, v, key_counts(q, k, selected, valid, block_size, cu_seqlens), scale)


def msa_loss(
    index_q, index_keys, q, k, lse, blocks=None, block_size=1, index_scale=None, scale=None, mask=None, cu_seqlens=None
):
    """Works out the attention's weights by itself, and so ignores `lse`."""
    if blocks is None:
        blocks, block_size = torch.zeros(*index_q.shape[:3], 1, dtype=torch.int64), k.shape[1]
    counts = key_counts(q, k, blocks, None, block_size, cu_seqlens).to(q.device).double()
    each_head = weights_of(logits_of(q, k, scale), for_each_head(counts, q, k.shape[2]))[0].detach()
    target = each_head.unflatten(2, (k.shape[2], -1)).mean(3)
    return mean_divergence(target, logits_of(index_q, index_keys[:, :, None], index_scale), counts, mask)
