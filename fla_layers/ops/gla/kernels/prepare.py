"""First stage, parallel over chunks: fold the gates into q and k, and score each chunk against itself."""

from collections.abc import Callable

import triton
import triton.language as tl
from torch import Tensor

from fla_layers.ops.cumsum.inline import centred_cumsum, sums_after, tile_cumsum
from fla_layers.ops.gla.kernels import hopper
from fla_layers.ops.gla.kernels.gates import LEVELS, exp, finite, is_mild, steep_level
from fla_layers.ops.gla.kernels.launches import mark, mild_then_steep, owns_marked, tiles_for
from fla_layers.ops.gla.kernels.units import KEYS, PREPARED, QUERIES, SCORES, narrow
from fla_layers.ops.gla.records import Prepared
from fla_layers.ops.recurrence.access import C, in_prepared, load_tile, locate_cell, store_tokens
from fla_layers.ops.recurrence.masks import causal, diagonal
from fla_layers.ops.recurrence.records import Inputs
from fla_layers.runtime.launch import allocator


def bind_prepare(inputs: Inputs) -> Callable[[Inputs], tuple[Tensor, ...]]:
    """The result returns the fields of `Prepared` that the dtype has."""
    tile, layouts = tiles_for(inputs).prepare, Prepared.layouts(inputs)
    buffers, (chunks, heads, _) = [allocator(*layout, inputs.q.device) for layout in layouts], layouts[3][0]
    if tile.gluon:
        run = hopper.bind_prepare(inputs, tile)
    else:
        tiles = [(tile.keys, x.shape[2]) for x in (inputs.q, inputs.k, inputs.g) if tile.use_tma]
        run = mild_then_steep(prepare_kernel, chunks * heads, inputs, tile, dict(enumerate(tiles)))
    absent = () if tile.gluon else (None,) * (len(Prepared._fields) - len(layouts))

    def prepare(inputs: Inputs) -> tuple[Tensor, ...]:
        prepared = tuple([new() for new in buffers])
        run(inputs.q, inputs.k, inputs.g, *prepared, *absent, inputs.cu_seqlens)
        return prepared

    return prepare


@triton.jit(do_not_specialize=["tiles", "sequences", "length"])
def prepare_kernel(
    q_in: tl.tensor, k_in: tl.tensor, g_in: tl.tensor, queries_out: tl.tensor, keys_out: tl.tensor,
    scores_out: tl.tensor, decay_out: tl.tensor, units_out: tl.tensor, boundaries: tl.tensor, marks: tl.tensor,
    tiles: tl.tensor, scale: tl.tensor, sequences: tl.tensor, length: tl.tensor, H: tl.constexpr, K: tl.constexpr,
    QKV: tl.constexpr, BK: tl.constexpr, OPERAND: tl.constexpr, PRECISION: tl.constexpr, STEEP: tl.constexpr,
) -> None:  # fmt: skip
    sources, targets = (q_in, k_in, g_in), (queries_out, keys_out, scores_out, decay_out)
    if not STEEP:
        cell = tl.program_id(0)
        place = locate_cell(cell, boundaries, sequences, length, H)
        mild = _prepare_cell(sources, targets, units_out, cell, place, scale, H, K, QKV, BK, OPERAND, PRECISION, STEEP)
        mark(marks, mild)
    elif owns_marked(marks, tiles):
        for cell in tl.range(tl.program_id(0), tiles, tl.num_programs(0), disable_licm=True):
            if tl.load(marks + cell) > 0:
                place = locate_cell(cell, boundaries, sequences, length, H)
                _prepare_cell(sources, targets, units_out, cell, place, scale, H, K, QKV, BK, OPERAND, PRECISION, STEEP)


@triton.jit
def _prepare_cell(
    sources: tl.tuple, targets: tl.tuple, units_out: tl.tensor, cell: tl.tensor, place: tl.tuple, scale: tl.tensor,
    H: tl.constexpr, K: tl.constexpr, QKV: tl.constexpr, BK: tl.constexpr, OPERAND: tl.constexpr,
    PRECISION: tl.constexpr, STEEP: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Stores one cell of `Prepared`. Returns whether it is right."""
    queries_out, keys_out, scores_out, decay_out = targets
    rows = tl.cast(cell, tl.int64) * PREPARED
    scores, lowest = tl.zeros([C, C], tl.float32), tl.zeros([BK], tl.float32)
    for column in range(0, K, BK):
        q, k, gates = load_tile(sources, place, column, BK, H, K, QKV)
        if STEEP:
            queries, keys, scores, decay = _steep_tile(q, k, gates, scores, scale, OPERAND, PRECISION)
        else:
            centred, half_total = centred_cumsum(gates, OPERAND.is_bf16())
            queries, keys, scores, decay = _mild_tile(q, k, centred, half_total, scores, scale, OPERAND, PRECISION)
            lowest = tl.minimum(lowest, half_total, tl.PropagateNan.ALL)
        channels = column + tl.arange(0, BK)
        queries = narrow(queries, units_out, rows + QUERIES, channels[:, None], K, 1)
        keys = narrow(keys, units_out, rows + KEYS, channels[:, None], K, 1)
        store_tokens(queries_out, tl.trans(queries), in_prepared(cell), column, 1, K)
        store_tokens(keys_out, tl.trans(keys), in_prepared(cell), column, 1, K)
        tl.store(decay_out + tl.cast(cell, tl.int64) * K + channels, decay, channels < K)
    scores = narrow(causal(scores * scale), units_out, rows + SCORES, tl.arange(0, triton.next_power_of_2(K)), K)
    store_tokens(scores_out, scores, in_prepared(cell), 0, 1, C)
    return is_mild(lowest, C)


@triton.jit
def _mild_tile(
    q: tl.tensor, k: tl.tensor, centred: tl.tensor, half_total: tl.tensor, scores: tl.tensor, scale: tl.tensor,
    OPERAND: tl.constexpr, PRECISION: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Returns the fields of `Prepared` for [BK, C] tiles. Their scores are added to `scores`, without scale or mask."""
    # Measured from half the chunk's decay, both operands stay in range and one matmul serves all pairs.
    q, k, half_decay = q * exp(centred), k * exp(-centred), exp(half_total)
    queries, keys = q * (half_decay * scale)[:, None], k * half_decay[:, None]
    scores = tl.dot(tl.trans(q.to(OPERAND)), k.to(OPERAND), scores, PRECISION)
    return queries.to(OPERAND), keys.to(OPERAND), scores, half_decay * half_decay


@triton.jit
def _steep_tile(
    q: tl.tensor, k: tl.tensor, gates: tl.tensor, scores: tl.tensor, scale: tl.tensor,
    OPERAND: tl.constexpr, PRECISION: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """The same for gates of any steepness."""
    COARSE: tl.constexpr = OPERAND.is_bf16()
    gates = finite(gates)
    scores += diagonal(tl.dot(tl.trans(q.to(OPERAND)), k.to(OPERAND), input_precision=PRECISION))
    for level in tl.range(LEVELS, disable_licm=True):
        factors, is_query, pairs = steep_level(gates, level, COARSE)
        tokens = (tl.where(is_query, q * factors, k * factors)).to(OPERAND)
        scores += tl.where(pairs, tl.dot(tl.trans(tokens), tokens, input_precision=PRECISION), 0.0)
    queries, keys = q * (exp(tile_cumsum(gates, COARSE)) * scale), k * exp(sums_after(gates, COARSE))
    return queries.to(OPERAND), keys.to(OPERAND), scores, exp(tl.sum(gates.to(tl.float32), 1))
