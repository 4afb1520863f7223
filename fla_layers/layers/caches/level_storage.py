"""The two kinds of storage in a `LevelCache`. Their rows are numbered in the cache's tree order."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from fla_layers.ops import KVLevel
from fla_layers.ops.fused import append_token
from fla_layers.runtime.backend import Backend
from fla_layers.runtime.sequences import index_table


class Group(NamedTuple):
    """`rows` share the `size` keys that begin at `start`."""

    rows: range
    start: int
    size: int


@dataclass
class CacheLevel:
    """Keys and values that are never written again, so that any number of caches can hold them."""

    k: Tensor  # [keys, Hkv, K]
    v: Tensor  # [keys, Hkv, V]
    rows: list[int]  # group i serves rows[i] to rows[i + 1], which a fork may have left empty
    starts: list[int]  # and has the slots from starts[i] to starts[i + 1]
    row_table: Tensor  # those two on the device
    start_table: Tensor
    used: Tensor | None  # how many of those slots hold keys; None for all
    sizes: list[int] | None  # `used` on the host, once it is known

    @classmethod
    def of(
        cls, k: Tensor, v: Tensor, rows: list[int], capacities: list[int], used: Tensor | None = None
    ) -> "CacheLevel":
        starts = [0, *accumulate(capacities)]
        tables = index_table(rows, k.device), index_table(starts, k.device)
        return cls(k, v, rows, starts, *tables, used, capacities if used is None else None)

    @property
    def requires_grad(self) -> bool:
        return self.k.requires_grad or self.v.requires_grad

    def read_sizes(self) -> list[int]:
        """May wait for the device, once."""
        if self.sizes is None:
            self.sizes = [] if self.used is None else self.used.tolist()
        return self.sizes

    def groups(self) -> Iterator[Group]:
        """Those that serve a row."""
        for first, last, start, size in zip(self.rows, self.rows[1:], self.starts, self.read_sizes(), strict=False):
            if first < last:
                yield Group(range(first, last), start, size)

    def forked(self, first_child: Sequence[int]) -> "CacheLevel":
        """For new rows, of which those from `first_child[r]` to `first_child[r + 1]` continue row r."""
        rows = [first_child[row] for row in self.rows]
        return self if rows == self.rows else replace(self, rows=rows, row_table=index_table(rows, self.k.device))

    def shortened(self, sizes: list[int]) -> "CacheLevel":
        return self if sizes == self.sizes else replace(self, used=index_table(sizes, self.k.device), sizes=sizes)

    def detached(self) -> "CacheLevel":
        return replace(self, k=self.k.detach(), v=self.v.detach())

    @torch.enable_grad()
    def cast(self, dtype: torch.dtype) -> "CacheLevel":
        return self if self.k.dtype == dtype else replace(self, k=self.k.to(dtype), v=self.v.to(dtype))

    def for_autograd(self) -> "CacheLevel":
        """Tensors made in inference mode cannot be saved for a backward pass."""
        made_there = {name: x for name, x in vars(self).items() if isinstance(x, Tensor) and x.is_inference()}
        return replace(self, **{name: x.clone() for name, x in made_there.items()})  # type: ignore[arg-type]

    def seen_by(self, cu_seqlens_q: Tensor, causal: bool = False) -> KVLevel:
        return KVLevel(self.k, self.v, cu_seqlens_q, self.start_table, causal=causal, used_keys=self.used)


class Tail:
    """Slots for `capacity` keys in each row, which one cache fills in place, a token at a time."""

    # Tensors made in inference mode could not be written outside it.
    @torch.inference_mode(False)
    def __init__(self, like: tuple[Tensor, Tensor], rows: int, capacity: int, past: Sequence[CacheLevel]) -> None:
        """`like` has the dtype, device and last two sizes of keys and values. `past` comes before the tail."""
        self.capacity = self.free = capacity
        self.captured = False
        k, v = (x.new_empty(rows * capacity, *x.shape[-2:]) for x in like)
        self.used = torch.zeros(rows, dtype=torch.int64, device=k.device)
        self.level = CacheLevel.of(k, v, [*range(rows + 1)], [capacity] * rows, self.used)
        # Ready for the op, since building them is a good part of a step's time on the host.
        self.step_levels = [level.seen_by(level.row_table) for level in (*past, self.level)]

    def fits(self, tokens: int) -> bool:
        if self.captured:
            # Replays of a graph move `used` without the host's knowledge.
            self.free = self.capacity - int(self.used.max())
        return tokens <= self.free and (not self.used.is_inference() or torch.is_inference_mode_enabled())

    def append(self, k: Tensor, v: Tensor, mask: Tensor | None, backend: Backend) -> None:
        """Puts [rows, Hkv, K or V] after each row's keys. Those that `mask` leaves out are not counted in `used`."""
        append_token(self.level.k, self.level.v, self.used, k, v, mask, backend)

    def begin_with(self, level: CacheLevel, rows: list[int]) -> None:
        """Copies in a level that has no unused slots. Its group i goes to row `rows[i]`."""
        sizes = dict(zip(rows, level.read_sizes(), strict=True))
        slots = [row * self.capacity + slot for row, size in sizes.items() for slot in range(size)]
        table = index_table(slots, self.used.device)
        self.level.k.index_copy_(0, table, level.k)
        self.level.v.index_copy_(0, table, level.v)
        self.used.copy_(index_table(map(sizes.__getitem__, range(len(rows))), self.used.device))
        self.free -= max(sizes.values())

    def sealed(self) -> CacheLevel:
        # A graph captured earlier may go on counting in `used`.
        return replace(self.level, used=self.used.clone())
