"""Attention over levels of keys, where each level is shared by groups of queries and read once for each group."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from fla_layers.ops.attention import AttentionLevel, Inputs
from fla_layers.ops.attention.checks import check_keys, check_queries, check_score_options
from fla_layers.ops.attention.plan import define_attention
from fla_layers.ops.attention.tables import are_valid
from fla_layers.runtime.backend import Backend
from fla_layers.runtime.checks import (
    assert_on_device,
    check_boundaries_layout,
    check_flags,
    check_index_table,
)

_MESSAGE = (
    "a KVLevel's boundaries must rise from 0 to the number of queries and of keys, "
    "its used_keys must fit in their groups, and its page_table must name pages that exist"
)


class KVLevel(NamedTuple):
    """Keys and values in groups: query group i sees key group i. A group may have no queries, or no keys.

    Attributes:
        k, v: [keys, Hkv, K or V], group after group; or with `page_table`, [pages, page_size, Hkv, K or V].
        cu_seqlens_q: [groups + 1] boundaries of the query groups, from 0 to the number of queries.
        cu_seqlens_k: [groups + 1] boundaries of the key groups. They count tokens, with or without pages.
        causal: hides later keys. The last query of a group is aligned with its last key.
        page_table: [groups, max_pages], the pages of each group in order. Entries past its last page are ignored.
        used_keys: [groups], to leave room for appending: only the first so many keys of each group exist.
    """

    k: Tensor
    v: Tensor
    cu_seqlens_q: Tensor
    cu_seqlens_k: Tensor
    causal: bool = False
    page_table: Tensor | None = None
    used_keys: Tensor | None = None


def cascade_attention(
    q: Tensor,
    levels: Sequence[KVLevel],
    *,
    scale: float | None = None,
    window: int | None = None,
    sink: Tensor | None = None,
    softcap: float | None = None,
    backend: Backend = "auto",
    check_tables: bool = True,
) -> tuple[Tensor, Tensor]:
    """Equals attention of each query over its keys of all levels, joined in order. Both results have gradients.

    Args:
        q: [tokens, H, K], with K up to 512.
        levels: the most shared first. Their keys and values have the dtype of q; autocast gives all its own.
            All values have one size V, up to 512.
        scale: multiplies the scores; K ** -0.5 by default.
        window: a query keeps only the last so many of the keys that it would see, counted through the levels.
        sink: [H] unscaled logits of a key whose value is zero. Each query sees it once, however many levels there are.
        softcap: turns each scaled score s into `softcap * tanh(s / softcap)`. The sink is not capped.
        backend: "auto" takes Triton on a GPU and PyTorch elsewhere.
        check_tables: False spares the launches that check new or changed tables on a GPU.

    Returns:
        The output [tokens, H, V] in the dtype of q, and the natural log-sum-exp [tokens, H] in float32 (float64 if
        q is). A query that sees nothing gets 0 and -inf.
    """
    if type(levels) is not list and (isinstance(levels, KVLevel) or not isinstance(levels, Sequence)):
        raise TypeError(f"levels must be a list of KVLevel, got {type(levels).__name__}")
    converted = []
    for index, level in enumerate(levels):
        if not isinstance(level, KVLevel):
            raise TypeError(f"levels[{index}] must be a KVLevel, got {type(level).__name__}")
        converted.append(AttentionLevel(*level))
    return _cascade_attention(Inputs(q, converted, sink, window, scale, backend, check_tables, softcap))


def _check_inputs(inputs: Inputs) -> None:
    q, levels = inputs[:2]
    check_flags(check_tables=inputs.check_tables)
    check_queries(q, tokens=None)
    check_score_options(inputs)
    if not levels:
        raise ValueError("levels is empty, expected at least one KVLevel")
    for index, level in enumerate(levels):
        _check_level(f"levels[{index}].", level, q)
        size, expected = level.v.shape[-1], levels[0].v.shape[-1]
        if size != expected:
            raise ValueError(f"levels[{index}].v has head size {size}, expected {expected} like levels[0].v")


def _check_level(prefix: str, level: Any, q: Tensor) -> None:
    check_flags(**{prefix + "causal": level.causal})
    check_boundaries_layout(prefix + "cu_seqlens_q", level.cu_seqlens_q, q[None])
    check_index_table(prefix + "cu_seqlens_k", level.cu_seqlens_k, q.device, boundaries=level.groups + 1)
    if level.used_keys is not None:
        check_index_table(prefix + "used_keys", level.used_keys, q.device, groups=level.groups)
    if level.page_table is None:
        check_keys(prefix, level.k, level.v, q, keys=None)
    else:
        check_keys(prefix, level.k, level.v, q, pages=None, page_size=None)
        check_index_table(prefix + "page_table", level.page_table, q.device, groups=level.groups, max_pages=None)


def _assert_tables(inputs: Inputs) -> None:
    queries = inputs.q.shape[0]
    for level in inputs.levels:
        tables = level.tables
        if any(x.is_cuda for x in tables):
            assert_on_device(partial(are_valid, level, queries), _MESSAGE, tables, queries, *level.k.shape[:2])


_cascade_attention = define_attention("cascade_attention", _check_inputs, _assert_tables)
