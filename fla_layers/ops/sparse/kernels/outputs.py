"""The forward pass of attention over a band or a list."""

from collections.abc import Callable

import torch
import triton
import triton.language as tl
from torch import Tensor

from fla_layers.ops.attention.kernels.layout import load_vectors, store_vectors
from fla_layers.ops.attention.kernels.softmax import LOG2_E, LOWEST, absorb, add_sink, finish, may_fuse
from fla_layers.ops.attention.kernels.visibility import steps_of
from fla_layers.ops.sparse.kernels.launches import LENGTHS, operands, over_queries, tiles_for
from fla_layers.ops.sparse.kernels.place import load_pair
from fla_layers.ops.sparse.kernels.walks import next_keys, own_rows, sees
from fla_layers.ops.sparse.pattern import Part


@triton.jit(do_not_specialize=LENGTHS)
def sparse_outputs_kernel(
    output: tl.tensor, lse: tl.tensor, sink: tl.tensor, v: tl.tensor, scale: tl.tensor,
    q: tl.tensor, k: tl.tensor, tables: tl.tuple, band: tl.tuple,
    sequences: tl.tensor, queries: tl.tensor, keys: tl.tensor, S: tl.tuple,
) -> None:  # fmt: skip
    own = own_rows(tables, band, sequences, queries, keys, S)
    index, present = own.rows.index, own.rows.present
    query_tile = load_vectors(q + index * S.K, present, S.K, S.BD)
    peak, total = tl.full([S.BM], LOWEST, tl.float32), tl.zeros([S.BM], tl.float32)
    result = tl.zeros([S.BM, S.BD], tl.float32)

    for EDGE in tl.static_range(1 if S.BLOCK else 0, 2):
        for step in range(steps_of(own.walk, EDGE)):
            column, key, wanted = next_keys(own, step, tables, band, EDGE, S)
            key_tile, value_tile = load_pair(k, v, key, wanted, S)
            scores = tl.dot(query_tile, tl.trans(key_tile), input_precision=S.PRECISION) * (scale * LOG2_E)
            if EDGE:
                scores = tl.where(sees(own, column, wanted, S), scores, -float("inf"))
            peak, total, result = absorb(peak, total, result, scores, value_tile, S.PRECISION)

    result, result_lse = finish(peak, total, result)
    if sink is not None:
        result, result_lse = add_sink(result, result_lse, tl.load(sink + index % (S.H * S.G), present, 0.0))
    store_vectors(output + index * S.V, result, present, S.V)
    tl.store(lse + index, result_lse, present)


def bind_attend(q: Tensor, part: Part, scale: float) -> Callable[..., tuple[Tensor, Tensor]]:
    grid, rows, size = over_queries(q, part, tiles_for(q, part).outputs), q.shape[:3], part.values.shape[3]
    launch = grid.bind(sparse_outputs_kernel, enable_fp_fusion=may_fuse(scale))

    def attend(q: Tensor, part: Part, sink: Tensor | None, scale: float) -> tuple[Tensor, Tensor]:
        output, lse = q.new_empty(*rows, size), q.new_empty(rows, dtype=torch.float32)
        launch(output, lse, sink, part.v, scale, *operands(q, part))
        return output, lse

    return attend
