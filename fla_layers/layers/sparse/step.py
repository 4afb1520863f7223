"""A decoding step that a CUDA graph can replay: fixed shapes, writes in place, and positions only on the device."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from fla_layers.layers.parts.fusion import plain_matrix
from fla_layers.layers.sparse.cache import SparseCache
from fla_layers.layers.sparse.call import Compression, SparseCall
from fla_layers.layers.sparse.rope import FusedRotary, Rope, Rotary, TableRotary
from fla_layers.layers.sparse.row_layout import RowStore
from fla_layers.ops.fused import linears
from fla_layers.ops.sparse import FAR, Band, Part, RingPooling, SparsePattern, Writing, pool_ring, write_items
from fla_layers.runtime.backend import Backend, uses_triton


class StepCall(SparseCall):
    """One token for each row of a cache that is `ready_to_step`.

    It writes only slots that nothing reads until `finish` counts the token. So a masked token is written like any
    other, as is the entry of an unfinished block, and a step that fails has changed nothing.
    """

    is_step = True

    def __init__(self, x: Tensor, mask: Tensor | None, cache: SparseCache, backend: Backend) -> None:
        self._past: Any = cache.lengths
        super().__init__(x, None, None, backend, self._past)
        self._cache, self._is_real = cache, None if mask is None else mask[:, 0]
        self._rotaries: dict[Rope, FusedRotary] = {}

    def finish(self, output: Tensor) -> Tensor:
        self._cache.count_step(self._is_real)
        return output

    def project(self, x: Tensor, maps: Sequence[Any]) -> Sequence[Tensor]:
        # The class comes first: `plain_matrix` leaves a note on a module, which a replay would take for a change.
        found = [plain_matrix(linear) for linear in maps if type(linear) is nn.Linear]
        matrices = [matrix for matrix in found if matrix is not None]
        return linears(x, matrices, backend=self.backend) if len(matrices) == len(maps) else super().project(x, maps)

    def rotary(self, rope: Rope, shift: int = 0) -> Rotary:
        if not (rope.size and uses_triton(self.backend, self.x)):
            return TableRotary(rope, self.positions + shift, self.x.dtype)
        if rope not in self._rotaries:
            self._rotaries[rope] = FusedRotary.at(rope, self._past)
        return self._rotaries[rope]._replace(shift=shift)

    def recent(self, name: str, k: Tensor, v: Tensor | None, band: Band) -> Part:
        # A full ring holds just the band, and attention does not mind the order of its keys.
        return self._part(self._write(f"{name} ring", k, v), Band(dilation=band.dilation))

    def whole_past(self, name: str, k: Tensor, v: Tensor | None) -> Part:
        return self._part(self._write(name, k, v), Band())

    def entries(self, name: str, values: Tensor, logits: Tensor, compression: Compression) -> Part:
        (bias, streams, norm, rope), size = compression, compression.block_size
        (values, logits), layout = self._write(f"{name} ring", values, logits)
        pooled = pool_ring(RingPooling(values, logits, bias, self._past, layout.boundaries, streams, self.backend))
        entry = self.rotary(rope, 1 - size).apply(pooled[:, :, None], norm)
        return self._part(self._write(name, entry, None), Band(rate=size))

    def _write(self, name: str, first: Tensor, second: Tensor | None) -> RowStore:
        cache, items = self._cache, [first] if second is None else [first, second]
        store, span, rate = cache.stores[name], cache.spans.get(name, FAR), cache.rates.get(name, 1)
        write_items(Writing(list(store.tensors), items, self._past, store.layout.boundaries, span, rate, self.backend))
        return store

    def _part(self, store: RowStore, band: Band) -> Part:
        (k, *values), layout = store
        pattern = SparsePattern(band, None, layout.boundaries, None, self._past, most_keys=max(layout.sizes))
        return Part(k, next(iter(values), None), pattern)
