"""What the backends of the sparse ops take and return."""

from typing import Literal, NamedTuple

from torch import Tensor

from fla_layers.ops.sparse.pattern import Part, Piece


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
