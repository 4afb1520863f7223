"""The cache of the sparse layers."""

from collections.abc import Sequence
from copy import copy

import torch
from torch import Tensor

from fla_layers.layers._common.cache import check_drop, checked_rows, storage_bytes
from fla_layers.layers._common.droppable import Droppable
from fla_layers.ops._common.checks import check_integers
from fla_layers.ops._common.sequences import to_device


class SparseCache:
    """Named [rows, room, ...] tensors that a `Timeline` reads and extends.

    A tensor holds either an item for every token or block so far, or the latest tokens in a ring. Where an item lies
    depends on its position alone, so to drop tokens is to lower `lengths`.
    """

    def __init__(self, layout: str, rollback: int = 0) -> None:
        check_integers(0, rollback=rollback)
        self.layout, self.rollback = layout, rollback
        self.reset()

    def reset(self) -> None:
        self.tensors: dict[str, Tensor] = {}
        self.lengths: Tensor | None = None  # the number of unmasked tokens in each row
        self.longest = 0  # what the host knows: no row is longer
        self.reserved = 0  # the length to make room for
        self.is_writable = False  # whether nothing else, such as a backward pass, holds the tensors
        self.droppable = Droppable()

    @property
    def batch_size(self) -> int | None:
        """None until the first call."""
        return None if self.lengths is None else len(self.lengths)

    @property
    def nbytes(self) -> int:
        """The bytes of storage that this cache keeps alive, spare room included."""
        return storage_bytes(self.tensors.values())

    def fork(self, rows: Tensor | Sequence[int]) -> "SparseCache":
        """A new cache whose row i is a copy of row `rows[i]` of this one."""
        rows, forked = checked_rows(rows, self.batch_size), copy(self)
        if self.lengths is not None:
            rows = to_device(rows, self.lengths.device)
            forked.tensors = {name: x.index_select(0, rows) for name, x in self.tensors.items()}
            forked.lengths, forked.droppable = self.lengths.index_select(0, rows), self.droppable.fork(rows)
            forked.is_writable = not any(x.requires_grad for x in forked.tensors.values())
        return forked

    def drop(self, n: int) -> None:
        """Forgets the last `n` tokens, masked ones included."""
        check_drop(n, self.droppable.tokens, self.rollback)
        if self.lengths is not None:
            self.droppable, masked = self.droppable.without(n)
            self.lengths, self.longest = self.lengths - (n if masked is None else n - masked), self.longest - n

    def detach(self) -> "SparseCache":
        """A cache with the same contents through which no gradient flows back."""
        self.is_writable = False
        detached = copy(self)
        detached.tensors = {name: x.detach() for name, x in self.tensors.items()}
        return detached

    def reserve(self, tokens: int) -> None:
        """The next call makes room for `tokens` more, so that the following ones need not copy what is stored."""
        check_integers(0, tokens=tokens)
        self.reserved = self.longest + tokens

    def store(self, name: str, items: Tensor, row: Tensor, index: Tensor, rows: int, rate: int, tokens: int) -> Tensor:
        """Returns tensor `name` with `items` at [row, index], or nowhere if the index is -1.

        There is an item for every `rate` tokens, of which up to `tokens` are new. What counts so far stays as it is.
        """
        stored = self.tensors.get(name, items.new_zeros(rows, 0, *items.shape[1:]))
        # The last place of a row takes the items that go nowhere.
        needed, wanted = (self.longest + tokens) // rate + 1, self.reserved // rate + 1
        if stored.shape[1] < max(needed, wanted):
            spare = 0 if torch.is_grad_enabled() else needed // 4 + 16
            room = wanted if wanted >= needed else needed + spare
            stored = torch.cat(
                [stored.to(items.dtype), items.new_zeros(rows, room - stored.shape[1], *items.shape[1:])], 1
            )
        elif not self._may_write(stored) or stored.dtype != items.dtype:
            stored = stored.to(items.dtype, copy=True)
        return stored.index_put_((row, index), items)

    def _may_write(self, stored: Tensor) -> bool:
        # A tensor made in inference mode cannot be written outside it.
        is_frozen = stored.is_inference() and not torch.is_inference_mode_enabled()
        return self.is_writable and not torch.is_grad_enabled() and not is_frozen
