"""Attention over levels of keys, where each level is shared by groups of queries and read once for each group."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from fla_layers.ops.attention.autograd import attend
from fla_layers.ops.attention.checks import check_causal, checked_keys, checked_queries, checked_window
from fla_layers.ops.attention.records import AttentionLevel
from fla_layers.ops.cascade import repeats
from fla_layers.ops.cascade.assertions import assert_tables
from fla_layers.runtime.backend import Backend, check_backend
from fla_layers.runtime.checks import check_boundaries_layout, check_flags, check_index_table, checked_scale


class KVLevel(NamedTuple):
    """Keys and values in groups: query group i sees key group i. A group may have no queries, or no keys.

    Attributes:
        k, v: [keys, Hkv, D], group after group; or with `page_table`, [pages, page_size, Hkv, D].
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
    backend: Backend = "auto",
    check_tables: bool = True,
) -> tuple[Tensor, Tensor]:
    """Equals attention of each query over its keys of all levels, joined in order. Both results have gradients.

    Args:
        q: [tokens, H, D], with D up to 256.
        levels: the most shared first. Their keys and values have the dtype of q; autocast gives all its own.
        scale: multiplies the scores; D ** -0.5 by default.
        window: a query keeps only the last so many of the keys that it would see, counted through the levels.
        backend: "auto" takes Triton on a GPU and PyTorch elsewhere.
        check_tables: False spares the launches that check new or changed tables on a GPU.

    Returns:
        The output [tokens, H, D] in the dtype of q, and the natural log-sum-exp [tokens, H] in float32 (float64 if
        q is). A query that sees nothing gets 0 and -inf.
    """
    key = repeats.key_of(q, levels, scale, window, backend, check_tables)
    if key is not None and (results := repeats.run(key, q, levels)):
        if check_tables and q.is_cuda:
            assert_tables(levels, q.shape[0])
        return results

    check_backend(backend)
    check_flags(check_tables=check_tables)
    given_q, q = q, checked_queries(q, tokens=None)[None]
    if isinstance(levels, KVLevel) or not isinstance(levels, Sequence):
        raise TypeError(f"levels must be a list of KVLevel, got {type(levels).__name__}")
    if not levels:
        raise ValueError("levels is empty, expected at least one KVLevel")
    checked = [_checked_level(f"levels[{index}]", level, q) for index, level in enumerate(levels)]
    for index, level in enumerate(checked):
        if level.v.shape[3] != checked[0].v.shape[3]:
            raise ValueError(
                f"levels[{index}].v has head size {level.v.shape[3]}, expected {checked[0].v.shape[3]} like levels[0].v"
            )
    if check_tables and q.is_cuda:
        assert_tables(levels, q.shape[1])
    window, scale = checked_window(window), checked_scale(scale, q.shape[3])
    if key is None or q.dtype != given_q.dtype:
        output, lse = attend(q, checked, None, window, scale, backend)
    else:
        output, lse = repeats.run_first(key, levels, q, checked, window, scale, backend)
    return output.squeeze(0), lse.squeeze(0)


def _checked_level(name: str, level: KVLevel, q: Tensor) -> AttentionLevel:
    if not isinstance(level, KVLevel):
        raise TypeError(f"{name} must be a KVLevel, got {type(level).__name__}")
    check_causal(f"{name}.causal", level.causal)
    check_boundaries_layout(f"{name}.cu_seqlens_q", level.cu_seqlens_q, q)
    groups = level.cu_seqlens_q.shape[0] - 1
    check_index_table(f"{name}.cu_seqlens_k", level.cu_seqlens_k, q.device, boundaries=groups + 1)
    if level.used_keys is not None:
        check_index_table(f"{name}.used_keys", level.used_keys, q.device, groups=groups)

    if level.page_table is None:
        k, v = checked_keys(f"{name}.", level.k, level.v, q, keys=None)
        k, v = k[None], v[None]
    else:
        k, v = checked_keys(f"{name}.", level.k, level.v, q, pages=None, page_size=None)
        check_index_table(f"{name}.page_table", level.page_table, q.device, groups=groups, max_pages=None)
        if 0 in (*k.shape[:2], level.page_table.shape[1]):  # with no page to point at, it is a plain level of no keys
            k, v = k.flatten(0, 1)[None, :0], v.flatten(0, 1)[None, :0]
            level = level._replace(page_table=None)
    return AttentionLevel(k, v, level.cu_seqlens_q, level.cu_seqlens_k, level.page_table, level.used_keys, level.causal)
