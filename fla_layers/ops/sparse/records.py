"""The inputs of the sparse ops, and what their backends take and return."""

from typing import Literal, NamedTuple

import torch
from torch import Tensor

from fla_layers.ops.attention import Results
from fla_layers.ops.sparse.pattern import Part, Piece
from fla_layers.runtime.backend import Backend
from fla_layers.runtime.export import unguarded
from fla_layers.runtime.sequences import Sequences, owners


class Scoring(NamedTuple):
    """One score for each query and key: the sum over a KV head's query heads of a function of `l = scale * q . k`.

    "linear" is l, "relu" is `factors * max(l, 0)`, and "softmax" is `exp(l - factors)`.
    """

    kind: Literal["linear", "relu", "softmax"]
    q: Tensor  # [B, T, heads, K]
    factors: Tensor | None  # [B, T, heads]
    part: Part
    scale: float

    def narrow(self, piece: Piece) -> "Scoring":
        factors = None if self.factors is None else piece.of(self.factors)
        return self._replace(q=piece.of(self.q), factors=factors, part=piece.narrow(self.part, self.q))


class QueryGradients(NamedTuple):
    """What a backward pass writes for each query."""

    dq: Tensor  # [B, T, heads, K]
    per_head: Tensor  # [B, T, heads]: of attention, the baseline; of scores, the gradient of the factors

    def narrow(self, piece: Piece) -> "QueryGradients":
        return QueryGradients(piece.of(self.dq), piece.of(self.per_head))


class Entries(NamedTuple):
    """Where each compressed entry comes from."""

    first_token: Tensor  # [entries], in the flattened batch
    number: Tensor  # within its sequence; -1 for room that stays empty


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


class Attention(NamedTuple):
    q: Tensor
    parts: list[Part]
    sink: Tensor | None
    scale: float
    backend: Backend


class AttentionBackward(NamedTuple):
    inputs: Attention
    results: Results


class Pooling(NamedTuple):
    values: Tensor
    logits: Tensor
    bias: Tensor
    cu_seqlens: Tensor | None
    length: int  # of a row of entries
    streams: int
    backend: str

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.values.shape[0], self.length, self.values.shape[2] // self.streams

    def entries(self) -> Entries:
        return locate_entries(Sequences.of(self.values, self.cu_seqlens), len(self.bias), self.values.device)


class PoolingBackward(NamedTuple):
    inputs: Pooling
    d_pooled: Tensor
    pooled: Tensor
    lse: Tensor


class Indexing(NamedTuple):
    """An indexer's scores: all of them, or the best keys or blocks."""

    scoring: Scoring
    backend: str
    top_k: int = 0
    block_size: int = 1


class IndexingBackward(NamedTuple):
    scoring: Scoring
    backend: str
    d_scores: Tensor


class Rows(NamedTuple):
    """Ready scores, or lists of blocks."""

    values: Tensor  # [rows, columns]
    ends: Tensor  # [rows]: only the keys before it count
    size: int  # of a block, or the k of a top-k
    backend: str
    length: int = 0  # in blocks for scores, and in keys for lists


class Rotating(NamedTuple):
    """One token's heads through an RMS norm, unless `eps` is None, and then through rotary positions."""

    x: Tensor  # [B, 1, heads, D]
    positions: Tensor  # [B]
    rates: Tensor  # [pairs], not empty: the angle for each token, in float64
    weight: Tensor | None  # [D]
    eps: float | None
    zero_centered: bool  # the gain is one plus the weight
    adjacent: bool  # neighbours among the last channels make the pairs, or else the halves of the first channels
    factor: float  # multiplies the channels that turn
    shift: int  # added to the positions
    undo: bool  # turns the other way


class Writing(NamedTuple):
    """An item for each row, into that row's slot `position % span // rate`. A slot that it lacks fails an assertion."""

    stores: list[Tensor]  # contiguous, and of one shape: [B, slots, ...], or packed into [1, slots, ...]
    items: list[Tensor]  # [B, 1, ...]
    positions: Tensor  # [B]
    boundaries: Tensor | None  # of packed rows
    span: int
    rate: int
    backend: str


class RingPooling(NamedTuple):
    """The [B, 1, D] entry of the block that each row's token ends, or zeros if it ends none."""

    values: Tensor  # rings of `streams` blocks, laid out as in `Writing`, which hold that token already
    logits: Tensor
    bias: Tensor  # [m, streams * D]
    positions: Tensor
    boundaries: Tensor | None
    streams: int
    backend: str
