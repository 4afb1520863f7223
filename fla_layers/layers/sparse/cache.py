"""The cache of the sparse layers."""

from collections.abc import Sequence
from copy import copy
from operator import gt, sub
from typing import cast

import torch
from torch import Tensor

from fla_layers.layers.caches.base import Droppable, LayerCache, checked_rows, storage_bytes
from fla_layers.layers.checks import is_being_captured
from fla_layers.layers.sparse.row_layout import RowStore, Sizes, as_sizes, joined_sizes, per_row, total
from fla_layers.runtime.backend import autocast_dtype
from fla_layers.runtime.checks import check_integers
from fla_layers.runtime.sequences import to_device

# The least spare capacity, which saves short rows a copy every few tokens.
_SPARE_IN_A_ROW = 16
_SPARE_IN_ALL = 256


def length_bounds(lengths: Tensor, counted: Sizes, had_mask: bool) -> Sizes:
    """`counted` includes masked tokens. They are left out where reading `lengths` waits for nothing."""
    is_readable = had_mask and lengths.is_cpu and not torch.compiler.is_compiling()
    return as_sizes(lengths.tolist()) if is_readable else counted


class _Steps:
    """Counts the steps in place of one reservation, which leave the cache's own attributes as they are."""

    def __init__(self, lengths: Tensor, room: int) -> None:
        self.start, self.lengths, self.room = lengths, lengths.clone(), room
        self.counted, self.captured = 0, False

    def taken(self) -> int:
        """After a capture only the device knows, so this waits for it."""
        return int((self.lengths - self.start).max()) if self.captured else self.counted


class SparseCache(LayerCache):
    """Named stores that a `SparseCall` reads and extends, in which each row has a capacity of its own.

    A store holds either an item for every token or block so far, or the latest tokens in a ring. Where in its row an
    item lies depends on its position alone, so to drop tokens is to lower `lengths`.

    Within a reservation, one-token calls without gradients write in place, and on the device alone: see `reserve`.
    """

    def __init__(self, layout: str, rollback: int = 0) -> None:
        super().__init__(rollback)
        self.layout = layout

    def reset(self) -> None:
        super().reset()
        self.stores: dict[str, RowStore] = {}
        self.rates: dict[str, int] = {}  # the tokens for each item, of all stores but the rings
        self.spans: dict[str, int] = {}  # the slots in which each ring holds all that a step reads, its token included
        self.lengths: Tensor | None = None  # the number of unmasked tokens in each row
        self.bounds: Sizes = (0,)  # what the host knows: no row is longer than its bound, but for `_steps`
        self.reserved: Sizes = (0,)  # the lengths to allocate for
        self.is_writable = False  # whether nothing else, such as a backward pass, holds the tensors
        self.droppable = Droppable()
        self._steps: _Steps | None = None

    @property
    def batch_size(self) -> int | None:
        return None if self.lengths is None else len(self.lengths)

    @property
    def nbytes(self) -> int:
        """The bytes of storage that this cache keeps alive, spare capacity included."""
        return storage_bytes(self._tensors())

    @property
    def grows(self) -> bool:  # type: ignore[override]
        """Whether `reserve` costs memory for each token: not if all stores are rings, each full or of its full size."""
        if not self.stores or self.rates:
            return True
        shortest = min(self.bounds)
        return any(span > max(shortest, min(self.stores[name].layout.sizes)) for name, span in self.spans.items())

    @property
    def steps_in_place(self) -> bool:
        """Whether the next one-token call, if it fits, writes into the same tensors as the last one."""
        return self._steps is not None and not self.rollback

    def __copy__(self) -> "SparseCache":
        self.stop_stepping()
        self.is_writable = False
        return super().__copy__()

    def fork(self, rows: Tensor | Sequence[int]) -> "SparseCache":
        """A new cache whose row i is a copy of row `rows[i]` of this one."""
        self.stop_stepping()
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
        forked.is_writable = not any(x.requires_grad for x in forked._tensors())
        return forked

    @classmethod
    def joined(cls, caches: Sequence["SparseCache"]) -> "SparseCache":
        for cache in caches:
            cache.stop_stepping()
        joined, lengths = copy(caches[0]), cast(list[Tensor], [cache.lengths for cache in caches])
        joined.lengths, joined.reserved = torch.cat(lengths), (0,)
        joined.bounds = joined_sizes([(cache.bounds, len(rows)) for cache, rows in zip(caches, lengths, strict=True)])
        joined.stores = {name: RowStore.joined([cache.stores[name] for cache in caches]) for name in joined.stores}
        return joined

    def drop(self, n: int) -> None:
        self._check_drop(n, self.droppable.tokens)
        if self.lengths is None:
            return
        self.stop_stepping()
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
        """Allocates memory for `tokens` more, now or in the next call, so that later calls need not copy the stores.

        Without a rollback, one-token calls under `torch.no_grad()` then have the same shapes, change only tensors on
        the device and never wait for it, so a CUDA graph can replay them. Any other use of the cache voids that graph.
        """
        check_integers(0, tokens=tokens)
        self.stop_stepping()
        self.reserved = per_row(lambda bound: bound + tokens, self.bounds)
        # The next call may yet need the gradients, or come after a drop.
        if not self.droppable.tokens and not any(x.requires_grad for x in self._tensors()):
            self._start_stepping()

    def ready_to_step(self, x: Tensor) -> bool:
        """Whether a call on `x` [B, 1, D] can be a step in place. If so, the stores have room for it."""
        if self.lengths is None or torch.compiler.is_compiling():
            return False
        is_alike = len(x) == len(self.lengths) and x.device == self.lengths.device
        may_step = is_alike and not self.rollback and not torch.is_grad_enabled()
        may_step = may_step and self._tensors()[0].dtype == autocast_dtype(x)
        if is_being_captured(x):
            if not may_step or self._steps is None or self._steps.counted >= self._steps.room:
                raise ValueError(
                    "cache cannot be captured in a CUDA graph, expected rollback=0, reserve(tokens) and torch.no_grad()"
                )
            return True
        if may_step and self._steps is None:
            self._start_stepping()
        return may_step and self._steps is not None and self._steps.taken() < self._steps.room

    def count_step(self, is_real: Tensor | None) -> None:
        """Ends a step in place. `is_real` [B] is False for a masked token."""
        steps, self._can_undo = cast(_Steps, self._steps), False
        steps.lengths.add_(1 if is_real is None else is_real)
        if is_being_captured(steps.lengths):  # which runs nothing
            steps.captured = True
        else:
            steps.counted += 1

    def stop_stepping(self) -> None:
        """Brings `bounds` up to date. Anything but a step in place begins with this."""
        if self._steps is not None:
            taken = self._steps.taken()
            self.bounds, self._steps = per_row(lambda bound: bound + taken, self.bounds), None

    def _start_stepping(self) -> None:
        """Gives each store its size for the whole reservation, if any of that is left."""
        room = min(per_row(sub, self.reserved, self.bounds))
        if room < 1 or self.rollback or self.lengths is None or not len(self.lengths) or torch.compiler.is_compiling():
            return
        # Tensors made in inference mode could not be written outside it.
        with torch.inference_mode(False), torch.no_grad():
            stores = {name: self._for_steps(name, store, self.lengths) for name, store in self.stores.items()}
            steps = _Steps(self.lengths, room)
        self.stores, self.lengths, self._steps = stores, steps.lengths, steps
        self.is_writable, self.droppable = True, Droppable()

    def _for_steps(self, name: str, store: RowStore, lengths: Tensor) -> RowStore:
        held, is_own = store.layout.sizes, self._may_write(store.tensors[0])
        if name in self.spans:
            sizes = per_row(min, self.reserved, (self.spans[name],))
            return store if is_own and sizes == held else store.rewound(sizes, lengths)
        sizes = self._growth(self.bounds, len(lengths), self.rates[name], spare=False)
        return store if is_own and not any(per_row(gt, sizes, held)) else store.resized(sizes)

    def ring_sizes(self, bounds: Sizes, reach: int, span: int) -> Sizes:
        """For rows up to `bounds`, whose next token looks `reach` back. A reservation gets the rings of its steps."""
        if self.rollback or any(per_row(gt, bounds, self.reserved)):
            return per_row(min, bounds, (reach + self.rollback,))
        return per_row(min, self.reserved, (span,))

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

    def _tensors(self) -> list[Tensor]:
        return [x for store in self.stores.values() for x in store.tensors]

    def _may_write(self, stored: Tensor) -> bool:
        # A tensor made in inference mode cannot be written outside it.
        is_frozen = stored.is_inference() and not torch.is_inference_mode_enabled()
        return self.is_writable and not torch.is_grad_enabled() and not is_frozen
