"""Attention over levels of keys, where each level is shared by groups of queries and read once for each group."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from fla_layers.ops.attention import AttentionLevel, Inputs, define_attention
from fla_layers.ops.cascade.checks import assert_tables, check_inputs
from fla_layers.runtime.backend import Backend

_cascade_attention = define_attention("cascade_attention", check_inputs, assert_tables)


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
    if type(levels) is not list and (isinstance(levels, KVLevel) or not isinstance(levels, Sequence)):
        raise TypeError(f"levels must be a list of KVLevel, got {type(levels).__name__}")
    converted = []
    for index, level in enumerate(levels):
        if not isinstance(level, KVLevel):
            raise TypeError(f"levels[{index}] must be a KVLevel, got {type(level).__name__}")
        converted.append(AttentionLevel(*level))
    return _cascade_attention(Inputs(q, converted, None, window, scale, backend, check_tables))
