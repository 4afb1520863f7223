"""Choices among ready scores. Only a row's first `counts` columns compete, and ties go to the first."""

import torch
from torch import Tensor
from torch.nn import functional as F

from fla_layers.ops.sparse.pattern import listed_keys
from fla_layers.ops.sparse.records import Rows


def top_k(scores: Tensor, counts: Tensor, k: int) -> Tensor:
    scores = scores.masked_fill(scores.isnan(), torch.nan)  # a GPU would sort a NaN with its sign bit set last
    best = _hide_rest(scores, counts).argsort(dim=1, descending=True, stable=True)[:, :k]
    return F.pad(best.where(best < counts[:, None], -1).int(), (0, k - best.shape[1]), value=-1)


def block_argmax(rows: Rows) -> Tensor:
    scores, counts, size, _, blocks = rows
    padded = F.pad(_hide_rest(scores, counts), (0, blocks * size - scores.shape[1]), value=-torch.inf)
    best = padded.unflatten(1, (blocks, size)).argmax(2) + size * torch.arange(blocks, device=scores.device)
    return best.where(best < counts[:, None], -1)


def block_positions(rows: Rows) -> tuple[Tensor, Tensor]:
    positions, valid = listed_keys(rows.values, rows.size, rows.ends[:, None])
    return positions.clamp(0, max(rows.length - 1, 0)).int(), valid


def _hide_rest(scores: Tensor, counts: Tensor) -> Tensor:
    return scores.masked_fill(torch.arange(scores.shape[1], device=scores.device) >= counts[:, None], -torch.inf)
