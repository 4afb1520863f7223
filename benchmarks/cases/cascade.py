"""One bfloat16 decode step on a shared prefix in shuffled pages, against FlashInfer, whose planning is not timed.

Shapes are rows, prefix, suffix, H, Hkv.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

import torch
from torch import Tensor

from benchmarks.case import Contest, OpCase, shape_name
from benchmarks.ops import op_suite
from fla_layers.ops import KVLevel, cascade_attention

PAGE_SIZE = 16
HEAD_SIZE = 128


class Step(NamedTuple):
    q: Tensor
    pool: Tensor  # [pages, 2, PAGE_SIZE, Hkv, D]
    tables: tuple[Tensor, Tensor]  # [1, prefix pages] and [rows, suffix pages]


def _multiples(groups: int, size: int) -> Tensor:
    return torch.arange(groups + 1, device="cuda", dtype=torch.int32) * size


def _workspace() -> Tensor:
    return torch.zeros(2**29, device="cuda", dtype=torch.uint8)


def _page_lists(table: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    return _multiples(*table.shape), table.flatten(), table.new_full(table.shape[:1], PAGE_SIZE)


def _sizes(step: Step) -> tuple[int, int, int, int]:
    return step.q.shape[1], step.pool.shape[3], HEAD_SIZE, PAGE_SIZE


def plan_cascade(step: Step, backend: str) -> Callable[[], Tensor]:
    import flashinfer

    workspace = _workspace()
    wrapper = flashinfer.MultiLevelCascadeAttentionWrapper(2, workspace)
    wrapper._batch_prefill_wrappers = [
        flashinfer.BatchPrefillWithPagedKVCacheWrapper(workspace, backend=backend) for _ in step.tables
    ]
    queries = [_multiples(len(table), len(step.q) // len(table)) for table in step.tables]
    wrapper.plan(queries, *zip(*map(_page_lists, step.tables), strict=True), *_sizes(step), q_data_type=step.q.dtype)
    return lambda: wrapper.run(step.q, step.pool)


def plan_unshared(step: Step) -> Callable[[], Tensor]:
    import flashinfer

    prefix, suffixes = step.tables
    grouped = step.q.shape[1] > step.pool.shape[3]
    wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(_workspace(), use_tensor_cores=grouped)
    table = torch.cat([prefix.expand(len(suffixes), -1), suffixes], 1)
    wrapper.plan(*_page_lists(table), *_sizes(step), q_data_type=step.q.dtype, kv_data_type=step.q.dtype)
    return lambda: wrapper.run(step.q, step.pool)


PEERS: dict[str, Callable[[Step], Callable[[], Tensor]]] = {
    "FlashInfer fa2": partial(plan_cascade, backend="fa2"),
    "FlashInfer default": partial(plan_cascade, backend="auto"),
    "FlashInfer unshared": plan_unshared,
}


def decode_contest(shape: tuple[int, int, int, int, int], peer: str) -> Contest:
    rows, prefix, suffix, heads, kv_heads = shape
    shared, own = prefix // PAGE_SIZE, rows * suffix // PAGE_SIZE
    pool = torch.randn(shared + own, 2, PAGE_SIZE, kv_heads, HEAD_SIZE, device="cuda", dtype=torch.bfloat16)
    q = torch.randn(rows, heads, HEAD_SIZE, device="cuda", dtype=torch.bfloat16)
    pages = torch.randperm(shared + own, device="cuda", dtype=torch.int32)
    step = Step(q, pool, (pages[:shared].view(1, -1), pages[shared:].view(rows, -1)))
    levels = [
        KVLevel(pool[:, 0], pool[:, 1], _multiples(groups, rows // groups), _multiples(groups, keys), False, table)
        for groups, keys, table in zip((1, rows), (prefix, suffix), step.tables, strict=True)
    ]
    planned = cache(lambda: PEERS[peer](step))
    operations = 4 * (prefix + suffix) * q.numel()
    return Contest(
        lambda: cascade_attention(q, levels)[:1], lambda: [planned()()], pool.nbytes + 2 * q.nbytes, operations
    )


CASES = [
    OpCase(shape_name(shape), "decode step", peer, partial(decode_contest, shape, peer))
    for shape in [
        (256, 32768, 256, 32, 32),
        (256, 32768, 256, 32, 8),
        (64, 8192, 256, 32, 8),
        (16, 2048, 128, 32, 8),
        (2, 128, 32, 32, 8),
    ]
    for peer in PEERS
]
SUITES = {"cascade": op_suite(CASES, "flashinfer")}
