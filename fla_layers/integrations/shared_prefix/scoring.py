"""Figures of each token, such as its log-probability, from the logits of a few tokens of a prefix tree at a time."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from fla_layers.integrations.shared_prefix.head import Project
from fla_layers.models.shared_prefix.tree import PrefixTree
from fla_layers.ops.fused import IGNORED, cross_entropy
from fla_layers.runtime.backend import Backend, accumulator_dtype
from fla_layers.runtime.gpu import ceil_div
from fla_layers.runtime.sequences import to_device

# (logits [tokens, vocabulary], the ids that they predict [tokens]) -> [tokens]
Statistic = Callable[[Tensor, Tensor], Tensor]

_MAX_LOGITS = 2**27


def entropy(logits: Tensor, targets: Tensor) -> Tensor:
    dtype = accumulator_dtype(logits.dtype)
    if not (logits.requires_grad and torch.is_grad_enabled()):
        probabilities = logits.softmax(1, dtype)
        return torch.special.entr(probabilities, out=probabilities).sum(1)
    # The gradient of entr is infinite where a probability underflows.
    logprobs = logits.log_softmax(1, dtype)
    return -(logprobs.exp() * logprobs.nan_to_num(torch.nan, neginf=0.0)).sum(1)


def without_gradient(statistic: Statistic) -> Statistic:
    """For what is only logged. The backward pass then stops repeating a chunk before it comes to this."""
    return lambda logits, targets: statistic(logits.detach(), targets)


def default_chunk_size(tree: PrefixTree, vocab_size: int, device: torch.device) -> int:
    """Large chunks cost memory. Small ones cost time on the host, and each writes a whole gradient of the weight."""
    return max(min(ceil_div(len(tree.tokens), 8), _MAX_LOGITS // vocab_size), 1024 if device.type == "cuda" else 256)


@dataclass(frozen=True)
class TreeScorer:
    """Scores tokens of the batch, each distinct one once, by the logits of the token before it."""

    tree: PrefixTree
    scored: Tensor | None  # [B, columns], a mask over the batch's last columns. None is all columns but the first
    statistics: Sequence[Statistic]
    temperature: float
    chunk_size: int
    backend: Backend
    autocast_head: bool

    def __call__(self, project: Project, hidden: Tensor) -> Tensor:
        """[B, columns, 1 + statistics], the log-probability first. Zeros for padding and for a row's first token."""
        parents, targets, slots = (to_device(x, hidden.device) for x in self._tables())
        score = partial(self._score_chunk, project)
        if torch.is_grad_enabled():
            score = partial(checkpoint, score, use_reentrant=False)
        # Unlike indexing, embedding adds up the gradients of a shared token in a fixed order.
        chunks = F.embedding(parents[None], hidden.squeeze(0)).split(self.chunk_size, 1)
        scores = [score(*chunk) for chunk in zip(chunks, targets.split(self.chunk_size), strict=True)]
        table = F.pad(torch.cat(scores), (0, 0, 1, 0))
        return F.embedding(slots.to(table.device), table)

    def _tables(self) -> tuple[Tensor, Tensor, Tensor]:
        """The scored tokens' parents and ids, and each kept place's number among them: from 1, and 0 for none."""
        tokens, places, is_first = self.tree.tokens, self.tree.places.cpu(), self.tree.positions == 0
        real = places[places >= 0]
        parents = torch.empty_like(tokens).index_put_((real,), real.roll(1))
        if self.scored is None:
            kept, is_scored = places[:, 1:], torch.ones_like(is_first)
        else:
            kept = places[:, places.shape[1] - self.scored.shape[1] :].masked_fill(~self.scored.cpu(), -1)
            is_scored = torch.zeros_like(is_first).index_fill_(0, kept[kept >= 0], True)
        slots = torch.where((kept >= 0) & ~is_first[kept], is_scored.cumsum(0)[kept], 0)
        return parents[is_scored], tokens.masked_fill(is_first, IGNORED)[is_scored], slots

    def _score_chunk(self, project: Project, hidden: Tensor, targets: Tensor) -> Tensor:
        with nullcontext() if self.autocast_head else torch.autocast(hidden.device.type, enabled=False):
            logits = project(hidden).squeeze(0)
        if self.temperature != 1:
            logits = logits.to(accumulator_dtype(logits.dtype)) / self.temperature
        targets = targets.to(logits.device)
        logprobs = -cross_entropy(logits, targets, backend=self.backend)
        return torch.stack([logprobs, *(statistic(logits, targets).to(logprobs) for statistic in self.statistics)], 1)
