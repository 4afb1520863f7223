"""Cuts GRPO's rows into micro-batches that share more than TRL's do."""

from collections.abc import Iterator, Sequence
from itertools import accumulate, chain
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

Batch = dict[str, Any]


class Regrouping:
    """The rows of some micro-batches of one optimizer step, sorted by prompt and cut into as many again."""

    def __init__(self, originals: Sequence[Batch]) -> None:
        self.originals = originals
        joined = {name: _joined([batch[name] for batch in originals]) for name in originals[0]}
        rows = zip(joined["prompt_ids"].cpu(), joined["prompt_mask"].cpu().bool(), strict=True)
        prompts = [ids[mask].tolist() for ids, mask in rows]
        self._order = torch.tensor(sorted(range(len(prompts)), key=prompts.__getitem__), device="cpu")
        self.batches = [
            {name: _rows(value, rows) for name, value in joined.items()} for rows in self._order.chunk(len(originals))
        ]

    @property
    def moves_rows(self) -> bool:
        return bool((self._order.diff() != 1).any())

    def as_originally(self, parts: Sequence[Tensor]) -> Iterator[Tensor]:
        """Takes a figure for each completion token of each of the `batches`, and cuts it as the `originals` are."""
        whole = torch.cat(list(parts))[self._order.argsort()]
        for batch, part in zip(self.originals, whole.chunk(len(self.originals)), strict=True):
            yield part[:, : batch["completion_ids"].shape[1]]


def _joined(parts: list[Any]) -> Any:
    if isinstance(parts[0], list):
        return list(chain.from_iterable(parts))
    if parts[0] is None or parts[0].ndim == 0:  # it is about the whole generation batch
        return parts[0]
    if parts[0].ndim > 1:  # TRL has cut off the columns that are padding in all rows of a micro-batch
        width = max(part.shape[1] for part in parts)
        parts = [F.pad(part, (0, 0) * (part.ndim - 2) + (0, width - part.shape[1])) for part in parts]
    return torch.cat(parts)


def _rows(value: Any, rows: Tensor) -> Any:
    if isinstance(value, list):
        return [value[row] for row in rows.tolist()]
    return value if value is None or value.ndim == 0 else value[rows]


def rows_per_pass(input_ids: Tensor, attention_mask: Tensor, batch_size: int) -> int:
    """The size that leaves the least work, of those whose trees have no more tokens than `batch_size` padded rows."""
    rows, width = input_ids.shape
    agrees = (input_ids[1:] == input_ids[:-1]) & (attention_mask[1:] == attention_mask[:-1])
    inherited = F.pad((agrees.cumprod(1) * attention_mask[1:]).sum(1), (1, 0))  # from the row before
    shared, added = torch.stack([inherited, attention_mask.sum(1) - inherited]).tolist()
    before = [0, *accumulate(added)]

    def trees(size: int) -> list[int]:
        return [shared[first] + before[min(first + size, rows)] - before[first] for first in range(0, rows, size)]

    fitting = [size for size in range(rows, batch_size, -1) if max(trees(size)) <= batch_size * width]
    return min([*fitting, batch_size], key=lambda size: sum(trees(size)))
