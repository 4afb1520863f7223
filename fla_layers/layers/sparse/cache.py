"""The cache of the sparse layers."""

from collections.abc import Sequence
from copy import copy
from operator import gt
from typing import cast

import torch
from torch import Tensor

from fla_layers.layers.caches.base import Droppable, LayerCache, checked_rows, storage_bytes
from fla_layers.layers.sparse.row_layout import RowStore, Sizes, as_sizes, joined_sizes, per_row, total
from fla_layers.runtime.checks import check_integers
from fla_layers.runtime.sequences import to_device

# The least spare capacity, which saves short rows a copy every few tokens.
_SPARE_IN_A_ROW = 16
_SPARE_IN_ALL = 256


def length_bounds(lengths: Tensor, counted: Sizes, had_mask: bool) -> Sizes:
    """`counted` includes masked tokens. They are left out where reading `lengths` waits for nothing."""
    is_readable = had_mask and lengths.is_cpu and not torch.compiler.is_compiling()
    return as_sizes(lengths.tolist()) if is_readable else counted


class SparseCache(LayerCache):
    """Named stores that a `SparseCall` reads and extends, in which each row has a capacity of its own.

    A store holds either an item for every token or block so far, or the latest tokens in a ring. Where in its row an
    item lies depends on its position alone, so to drop tokens is to lower `lengths`.
    """

    def __init__(self, layout: str, rollback: int = 0) -> None:
        super().__init__(rollback)
        self.layout = layout

    def reset(self) -> None:
        super().reset()
        self.stores: dict[str, RowStore] = {}
        self.rates: dict[str, int] = {}  # the tokens for each item, of all stores but the rings
        self.lengths: Tensor | None = None  # the number of unmasked tokens in each row
        self.bounds: Sizes = (0,)  # what the host knows: no row is longer than its bound
        self.reserved: Sizes = (0,)  # the lengths to allocate for
        self.is_writable = False  # whether nothing else, such as a backward pass, holds the tensors
        self.droppable = Droppable()

    @property
    def batch_size(self) -> int | None:
        return None if self.lengths is None else len(self.lengths)

    @property
    def nbytes(self) -> int:
        """The bytes of storage that this cache keeps alive, spare capacity included."""
        return storage_bytes(x for store in self.stores.values() for x in store.tensors)

    def __copy__(self) -> "SparseCache":
        self.is_writable = False
        return super().__copy__()

    def fork(self, rows: Tensor | Sequence[int]) -> "SparseCache":
        """A new cache whose row i is a copy of row `rows[i]` of this one."""
        rows, forked = checked_rows(rows, self.batch_size), super().__copy__()
        if self.lengths is None:
            return forked
        held = [self.bounds, self.reserved, *(store.layout.sizes for store in self.stores.values())]
        # Only rows that differ in size make the host need to know which are chosen.
        is_ragged = any(len(sizes) > 1 for sizes in held)
        chosen = checked_rows(rows.cpu(), self.batch_size).tolist() if is_ragged else []

        def select(sizes: Sizes) -> Sizes:
            return sizes if len(sizes) == 1 else as_sizes([sizes[row] for row in chosen])

        rows = to_device(rows, self.lengths.device)
        forked.lengths, forked.droppable = self.lengths.index_select(0, rows), self.droppable.fork(rows)
        forked.bounds, forked.reserved = select(self.bounds), select(self.reserved)
        forked.stores = {
            name: store.resized(forked._worth_keeping(name, select(store.layout.sizes), len(rows)), rows)
            for name, store in self.stores.items()
        }
        forked.is_writable = not any(x.requires_grad for store in forked.stores.values() for x in store.tensors)
        return forked

    @classmethod
    def joined(cls, caches: Sequence["SparseCache"]) -> "SparseCache":
        joined, lengths = copy(caches[0]), cast(list[Tensor], [cache.lengths for cache in caches])
        joined.lengths, joined.reserved = torch.cat(lengths), (0,)
        joined.bounds = joined_sizes([(cache.bounds, len(rows)) for cache, rows in zip(caches, lengths, strict=True)])
        joined.stores = {name: RowStore.joined([cache.stores[name] for cache in caches]) for name in joined.stores}
        return joined

    def drop(self, n: int) -> None:
        self._check_drop(n, self.droppable.tokens)
        if self.lengths is None:
            return
        self.droppable, masked = self.droppable.without(n)
        self.lengths = self.lengths - (n if masked is None else n - masked)
        self.bounds = length_bounds(self.lengths, per_row(lambda bound: bound - n, self.bounds), masked is not None)
        self.stores = {name: self._trimmed(name, store) for name, store in self.stores.items()}

    def detach(self) -> "SparseCache":
        detached = copy(self)
        detached.stores = {
            name: RowStore(tuple(x.detach() for x in tensors), layout)
            for name, (tensors, layout) in self.stores.items()
        }
        return detached

    def reserve(self, tokens: int) -> None:
        """The next call allocates memory for `tokens` more, so that the following ones need not copy what is stored."""
        check_integers(0, tokens=tokens)
        self.reserved = per_row(lambda bound: bound + tokens, self.bounds)

    def with_capacity(self, name: str, items: Sequence[Tensor], rows: int, rate: int, bounds: Sizes) -> RowStore:
        """Store `name` or a copy of it, to which `items` may be written, one for every `rate` tokens up to `bounds`.

        Each row has one more slot, its last, for items that go nowhere.
        """
        store = self.stores.get(name) or RowStore.empty(rows, items)
        if [x.dtype for x in store.tensors] != [x.dtype for x in items]:
            store = store._replace(tensors=tuple(x.to(new.dtype) for x, new in zip(store.tensors, items, strict=True)))
        elif self._may_write(store.tensors[0]):
            is_full = per_row(
                lambda bound, wanted, capacity: max(bound, wanted) // rate >= capacity,
                bounds,
                self.reserved,
                store.layout.sizes,
            )
            if not any(is_full):
                return store
        return store.resized(self._growth(bounds, rows, rate, spare=not torch.is_grad_enabled()))

    def _growth(self, bounds: Sizes, rows: int, rate: int, spare: bool) -> Sizes:
        needed = per_row(lambda bound: bound // rate + 1, bounds)
        wanted = per_row(lambda length: length // rate + 1, self.reserved)
        if spare and rows and any(per_row(gt, needed, wanted)):
            # One full row has all rows copied, so short ones get the spare capacity of an average one.
            mean, least = total(needed, rows) // rows, min(_SPARE_IN_A_ROW, _SPARE_IN_ALL // rows + 1)
            needed = per_row(lambda size: size + max(size, mean) // 4 + least, needed)
        return per_row(max, needed, wanted)

    def _worth_keeping(self, name: str, sizes: Sizes, rows: int) -> Sizes:
        """Of the `sizes` of a store. A ring that is longer than its row has all that counts at its start."""
        rate = self.rates.get(name)
        return per_row(min, sizes, self.bounds if rate is None else self._growth(self.bounds, rows, rate, spare=True))

    def _trimmed(self, name: str, store: RowStore) -> RowStore:
        rows, sizes, _ = store.layout
        kept = self._worth_keeping(name, sizes, rows)
        if total(sizes, rows) <= 2 * total(kept, rows):
            return store
        # Also turns gradients on, so that the copy keeps those of earlier calls.
        with torch.inference_mode(False):
            return store.resized(kept)

    def _may_write(self, stored: Tensor) -> bool:
        # A tensor made in inference mode cannot be written outside it.
        is_frozen = stored.is_inference() and not torch.is_inference_mode_enabled()
        return self.is_writable and not torch.is_grad_enabled() and not is_frozen
