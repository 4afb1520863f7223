"""First stage, parallel over chunks: fold the gates into q and k, and score each chunk against itself."""

import triton
import triton.language as tl

from fla_layers.ops._common.locate import locate_chunk
from fla_layers.ops.cumsum.inline import tile_cumsum
from fla_layers.ops.gla.kernels.plan import launch_options, operand_dtype, tiles_for
from fla_layers.ops.gla.kernels.tile_ops import LEVELS, MILD_DECAY, C, exp, load_gates, load_tokens, steep_level
from fla_layers.ops.gla.records import CHUNK_SIZE, Inputs, Prepared


def prepare(inputs: Inputs) -> Prepared:
    prepared = Prepared.empty(inputs.q, inputs.sequences, operand_dtype(inputs.q.dtype))
    prepare_kernel[(prepared.decay.shape[:2].numel(),)](
        inputs.q, inputs.k, inputs.g, *prepared, inputs.scale, inputs.sequences.chunk_table(CHUNK_SIZE),
        GATE_WIDTH=inputs.g.shape[3], **launch_options(inputs, tiles_for(inputs).prepare),
    )  # fmt: skip
    return prepared


@triton.jit(do_not_specialize=["sequences", "length"])
def prepare_kernel(
    q_in: tl.tensor, k_in: tl.tensor, g_in: tl.tensor, queries_out: tl.tensor, keys_out: tl.tensor,
    scores_out: tl.tensor, decay_out: tl.tensor, scale: tl.tensor, table: tl.tensor, boundaries: tl.tensor,
    sequences: tl.tensor, length: tl.tensor,
    H: tl.constexpr, K: tl.constexpr, GATE_WIDTH: tl.constexpr, BK: tl.constexpr, PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    OPERAND: tl.constexpr = scores_out.dtype.element_ty
    COARSE: tl.constexpr = OPERAND.is_bf16()
    cell = tl.program_id(0).to(tl.int64)
    _, _, start, remaining = locate_chunk(tl.program_id(0) // H, C, boundaries, table, sequences, length)
    first, count = start * H + tl.program_id(0) % H, tl.minimum(remaining, C).to(tl.int32)
    i, j = tl.arange(0, C)[:, None], tl.arange(0, C)[None, :]

    scores = tl.zeros([C, C], tl.float32)
    for offset in range(0, K, BK):
        channels = offset + tl.arange(0, BK)
        q = load_tokens(q_in, first, count, channels, H, K)
        k = load_tokens(k_in, first, count, channels, H, K)
        gates = load_gates(g_in, first, count, channels, H, GATE_WIDTH)
        sums = tile_cumsum(gates, COARSE)
        total = tl.sum(gates.to(tl.float32), 0)
        decay = exp(total)
        tl.store(decay_out + cell * K + channels, decay, channels < K)

        place, inside = cell * C * K + (i * K + channels[None, :]), channels[None, :] < K
        if tl.min(decay) > MILD_DECAY:
            # Measured from half the chunk's decay, both operands stay in range and one matmul serves all pairs.
            centred = sums - 0.5 * total[None, :]
            half_decay = exp(0.5 * total)[None, :]
            q_centred, k_centred = q * (exp(centred) * scale), k * exp(-centred)
            tl.store(queries_out + place, q_centred * half_decay, inside)
            tl.store(keys_out + place, k_centred * half_decay, inside)
            scores = tl.dot(q_centred.to(OPERAND), tl.trans(k_centred.to(OPERAND)), scores, PRECISION)
        else:
            tl.store(queries_out + place, q * (exp(sums) * scale), inside)
            tl.store(keys_out + place, k * exp(tile_cumsum(gates, COARSE, REVERSE=True, EXCLUSIVE=True)), inside)
            own = tl.dot(q.to(OPERAND), tl.trans(k.to(OPERAND)), input_precision=PRECISION)
            scores += tl.where(i == j, own * scale, 0.0)
            for level in range(LEVELS):
                factors, pairs = steep_level(gates, level, COARSE)
                q_level, k_level = (q * factors).to(OPERAND), (k * factors).to(OPERAND)
                scores += tl.where(pairs, tl.dot(q_level, tl.trans(k_level), input_precision=PRECISION) * scale, 0.0)
    tl.store(scores_out + cell * C * C + (i * C + j), tl.where(j <= i, scores, 0.0))
