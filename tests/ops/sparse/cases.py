"""A call of every sparse op at any shape, for the properties that all of them share."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from fla_layers import ops
from tests.ops.sparse import oracle
from tests.ops.sparse.harness import cast, check, draw, flags, lists, sixteenths, small_integers, solve, table


class Shape(NamedTuple):
    batch: int = 2
    time: int = 7
    kv_heads: int = 1
    group: int = 3
    size: int = 8
    value_size: int = 5
    block: int = 2
    top_k: int = 3
    window: int = 3
    dilation: int = 2
    boundaries: list[int] | None = None


def packed(*boundaries, **sizes):
    return Shape(batch=1, time=boundaries[-1], boundaries=list(boundaries), **sizes)


class Case(NamedTuple):
    op: Callable
    oracle: Callable
    inputs: dict
    options: dict

    def check(self, backend, dtype=torch.float32):
        return check(self.op, self.oracle, self.inputs, dtype, backend, **self.options)

    def solve(self, backend, dtype=torch.float32, **changes):
        return solve(self.op, cast(self.inputs | changes, dtype), **self.options, backend=backend)

    def truth(self):
        return solve(self.oracle, cast(self.inputs, torch.float64), **self.options)


def cases(shape):
    batch, time, kv_heads, group, size, value_size, block, top_k, window, dilation, boundaries = shape
    rows, heads, count, blocks = (batch, time), kv_heads * group, time // block, -(-time // block)
    packing = {} if boundaries is None else {"cu_seqlens": table(boundaries)}
    sized = {"block_size": block}

    def pooling(channels):
        return {"values": draw(*rows, channels), "logits": draw(*rows, channels), "bias": draw(block, channels)}

    def indexing(draw, prefix=""):
        keys = {prefix + "q": draw(*rows, heads, value_size), prefix + "keys": draw(batch, count, value_size)}
        return keys | {"weights": draw(*rows, heads)}

    def group_indexing(draw):
        return {"index_q": draw(*rows, kv_heads, value_size), "index_keys": draw(*rows, value_size)}

    # No dtype rounds these, so that one lse is right for all.
    qk = {"q": sixteenths(*rows, heads, size), "k": sixteenths(*rows, kv_heads, size)}
    qkv = qk | {"v": draw(*rows, kv_heads, value_size)}
    shared = {"q": qk["q"], "entries": draw(batch, count, size)}
    windowed = shared | {"tokens": draw(*rows, size), "sink": draw(heads)}
    indices, chosen = lists(*rows, top_k, below=count), lists(*rows, kv_heads, top_k, below=blocks)
    positions = lists(*rows, below=time)
    # A list with one visible key leaves an indexer nothing to learn.
    indices[..., :2], chosen[..., 0] = table([1, 0])[:top_k], 0
    csa_loss = indexing(draw, "index_") | shared | {"lse": 2 + draw(*rows, heads), "mask": flags(*rows)}
    msa_loss = group_indexing(draw) | qk | {"mask": flags(*rows)}
    sparse_lse, dense_lse = (group_lse(**qk, blocks=x, **sized, **packing) for x in (chosen, None))

    def case(op, definition, inputs, **options):
        return Case(op, definition, inputs, options)

    def packable(op, definition, inputs, **options):
        return Case(op, definition, inputs | packing, options)

    return {
        **{
            mode: packable(
                ops.neighborhood_attention, oracle.neighborhood, qkv, kernel_size=window, dilation=dilation, mode=mode
            )
            for mode in ("clip", "shift", "causal")
        },
        "hca_compress": packable(ops.heavily_compressed_attention_compress, oracle.hca_compress, pooling(size)),
        "csa_compress": packable(ops.compressed_sparse_attention_compress, oracle.csa_compress, pooling(2 * size)),
        "hca": packable(ops.heavily_compressed_attention, oracle.hca, windowed, window=window, **sized),
        "indexer": packable(
            ops.compressed_sparse_attention_lightning_indexer, oracle.lightning_indexer, indexing(draw), **sized
        ),
        "selector": case(
            ops.compressed_sparse_attention_topk_selector, oracle.topk_selector,
            {"scores": small_integers(*rows, count), "entries": shared["entries"], "positions": positions},
            top_k=top_k, **sized,
        ),
        "csa_select": packable(
            ops.compressed_sparse_attention_select, oracle.csa_select, indexing(small_integers), top_k=top_k, **sized
        ),
        "shared_mqa": packable(
            ops.compressed_sparse_attention_shared_mqa, oracle.shared_mqa,
            windowed | {"indices": indices, "valid": flags(*indices.shape)}, window=window, **sized,
        ),
        "csa_loss": packable(
            ops.compressed_sparse_attention_indexer_loss, oracle.csa_loss, csa_loss | {"indices": indices}, **sized
        ),
        "csa_warm_up": packable(ops.compressed_sparse_attention_indexer_loss, oracle.csa_loss, csa_loss, **sized),
        "block_max": case(
            ops.minimax_sparse_attention_block_max, oracle.block_max,
            {"scores": small_integers(*rows, kv_heads, time), "positions": positions}, **sized,
        ),
        "topk_blocks": case(
            ops.minimax_sparse_attention_select_topk_blocks, oracle.select_topk_blocks,
            {"block_scores": small_integers(*rows, kv_heads, blocks), "local_block": lists(*rows, below=blocks)},
            top_k=top_k,
        ),
        "msa_select": packable(
            ops.minimax_sparse_attention_select, oracle.msa_select, group_indexing(small_integers), top_k=top_k, **sized
        ),
        "positions": case(
            ops.minimax_sparse_attention_selected_token_positions, oracle.token_positions,
            {"blocks": chosen, "positions": positions}, length=time, **sized,
        ),
        "gqa_positions": packable(
            ops.minimax_sparse_attention_gathered_gqa, oracle.gathered_gqa,
            qkv | {"selected": lists(*chosen.shape, below=time), "valid": flags(*chosen.shape)},
        ),
        "gqa_blocks": packable(
            ops.minimax_sparse_attention_gathered_gqa, oracle.gathered_gqa, qkv | {"selected": chosen}, **sized
        ),
        "msa_loss": packable(
            ops.minimax_sparse_attention_indexer_loss, oracle.msa_loss,
            msa_loss | {"lse": sparse_lse, "blocks": chosen}, **sized,
        ),
        "msa_warm_up": packable(
            ops.minimax_sparse_attention_indexer_loss, oracle.msa_loss, msa_loss | {"lse": dense_lse}
        ),
    }  # fmt: skip


def group_lse(q, k, blocks=None, block_size=1, scale=None, cu_seqlens=None):
    """What the attention before a MiniMax indexer loss returns. Without blocks it is causal attention."""
    if not q.numel():
        return q.new_zeros(q.shape[:3])
    if blocks is None:
        blocks, block_size = torch.zeros(*q.shape[:2], k.shape[2], 1, dtype=torch.int64), k.shape[1]
    return oracle.gathered_gqa(q, k, k, blocks, None, block_size, scale, cu_seqlens)[1]


NAMES = list(cases(Shape()))
PACKABLE = [name for name, case in cases(packed(0, 4)).items() if "cu_seqlens" in case.inputs]
