"""What a cache has read, so that `generate` can tell whether a text continues it."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

OTHER_MASK = "attention_mask differs from the one it was made with, and a state cannot forget what it has read"
MASKED = -1
KEPT_TOKENS = 32768  # of each row; checksums stand for older ones, which bounds the memory of an endless stream

Embed = Callable[[Tensor], Tensor]


def token_keys(tokens: Tensor, mask: Tensor | None) -> Tensor:
    """[B, T]: the ids, or for embeddings [B, T, D] checksums below `MASKED`."""
    if tokens.ndim == 3:
        tokens = _checksum(tokens.detach().float().view(torch.int32)) | -(2**63)
    return tokens.long() if mask is None else torch.where(mask.to(tokens.device).bool(), tokens.long(), MASKED)


class Transcript(NamedTuple):
    latest: Tensor  # [B, T] keys
    checksums: Tensor  # [B, 2]: of the `earlier` keys, and of which of them are masked
    earlier: int = 0
    has_embeddings: bool = False

    @classmethod
    def empty(cls, rows: int, device: torch.device) -> "Transcript":
        checksums = torch.zeros(rows, 2, dtype=torch.int64, device=device)
        return cls(checksums[:, :0], checksums)

    def after(self, tokens: Tensor, mask: Tensor | None, rollback: int) -> "Transcript":
        latest = torch.cat([self.latest, token_keys(tokens, mask).to(self.latest.device)], 1)
        checksums, earlier, kept = self.checksums, self.earlier, max(KEPT_TOKENS, rollback)
        if latest.shape[1] > 2 * kept:
            checksums = checksums + _checksums(latest[:, :-kept], earlier)
            earlier, latest = earlier + latest.shape[1] - kept, latest[:, -kept:].clone()
        return Transcript(latest, checksums, earlier, self.has_embeddings or tokens.ndim == 3)

    def without(self, n: int) -> "Transcript":
        return self._replace(latest=self.latest[:, : self.latest.shape[1] - n])

    def fork(self, rows: Tensor) -> "Transcript":
        return self._replace(latest=self.latest[rows], checksums=self.checksums[rows])

    def has_mask(self, mask: Tensor) -> bool:
        """`mask` covers at least the tokens read. It may repeat each row, as may the `tokens` below."""
        own = self._repeated(len(mask))
        masked = mask[:, : own.earlier + own.latest.shape[1]].to(own.latest.device) == 0
        if own.earlier and not torch.equal(_checksum(masked[:, : own.earlier]), own.checksums[:, 1]):
            return False
        return torch.equal(masked[:, own.earlier :], own.latest == MASKED)

    def common_length(self, tokens: Tensor, mask: Tensor | None, embed: Embed) -> int:
        """How many of the first `tokens` were read, in all rows. An id matches its embedding."""
        own = self._repeated(len(tokens))
        end = min(own.earlier + own.latest.shape[1], tokens.shape[1])
        keys = token_keys(tokens[:, :end], None if mask is None else mask[:, :end]).to(own.latest.device)
        if not torch.equal(_checksums(keys[:, : own.earlier], 0), own.checksums):
            return 0
        keys = keys[:, own.earlier :]
        read = own.latest[:, : keys.shape[1]]
        if own.has_embeddings or tokens.ndim == 3:
            ids, others = torch.maximum(keys, read), torch.minimum(keys, read)
            is_mixed = (ids > MASKED) & (others < MASKED)
            keys, read = ids, others
            keys[is_mixed] = token_keys(embed(ids[is_mixed][None]), None)[0].to(keys.device)
        return own.earlier + int((keys == read).all(0).cumprod(0).sum())

    def _repeated(self, rows: int) -> "Transcript":
        held = len(self.latest)
        return self if rows == held else self.fork(torch.arange(rows, device=self.latest.device) // (rows // held))


def _checksums(keys: Tensor, start: int) -> Tensor:
    return torch.stack([_checksum(keys, start), _checksum(keys == MASKED, start)], 1)


def _checksum(values: Tensor, start: int = 0) -> Tensor:
    """Along the last axis, which begins at index `start`. Each index has an odd weight that looks random."""
    weights = torch.arange(start + 1, start + 1 + values.shape[-1], device=values.device)
    for _ in range(3):
        weights = weights * 0x2545F4914F6CDD1D  # wraps around
        weights = weights ^ (weights >> 29 & (2**35 - 1))
    return (values * (weights | 1)).sum(-1)
