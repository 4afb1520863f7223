"""Softmax attention that also returns its log-sum-exp, so that its result can be merged."""

from torch import Tensor

from fla_layers.ops.attention.autograd import attend
from fla_layers.ops.attention.checks import check_causal, checked_keys, checked_queries, checked_window
from fla_layers.ops.attention.records import AttentionLevel
from fla_layers.runtime.backend import Backend, accumulator_dtype, check_backend
from fla_layers.runtime.checks import check_boundaries, check_device, check_dtype, check_shape, checked_scale


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    window: int | None = None,
    scale: float | None = None,
    sink: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    backend: Backend = "auto",
) -> tuple[Tensor, Tensor]:
    """Flash attention, with gradients through both results.

    Args:
        q: [B, T, H, K], with K up to 256.
        k, v: [B, S, Hkv, K] and [B, S, Hkv, V], with Hkv a divisor of H and V up to 256. q, k and v share a dtype;
            autocast gives them its own.
        causal: hides later keys. The last query of a sequence is aligned with its last key.
        window: with `causal`, how many keys a query sees, its own included.
        scale: multiplies the scores; K ** -0.5 by default.
        sink: [H] unscaled logits of a key whose value is zero. They count in lse, so give them to one merged part only.
        cu_seqlens_q, cu_seqlens_k: [N + 1] boundaries from 0 to T and to S, for sequences packed into batch size 1.
        backend: "auto" takes Triton on a GPU and PyTorch elsewhere.

    Returns:
        The output [B, T, H, V] in v's dtype, and the natural log-sum-exp [B, T, H] in float32 (float64 if v is).
        A query that sees nothing gets 0 and -inf.
    """
    check_backend(backend)
    check_causal("causal", causal)
    window = checked_window(window)
    if window is not None and not causal:
        raise ValueError(f"window is {window} and causal is False, expected causal=True: a window looks back")
    q = checked_queries(q, batch=None, time=None)
    k, v = checked_keys("", k, v, q, batch=q.shape[0], keys=None)
    if sink is not None:
        check_dtype("sink", sink)
        check_device("sink", sink, q.device)
        check_shape("sink", sink, heads=q.shape[2])
        sink = sink.to(accumulator_dtype(q.dtype))
    if cu_seqlens_q is not None and cu_seqlens_k is not None:
        check_boundaries("cu_seqlens_q", cu_seqlens_q, q)
        check_boundaries("cu_seqlens_k", cu_seqlens_k, k)
        check_shape("cu_seqlens_k", cu_seqlens_k, boundaries=cu_seqlens_q.shape[0])
    elif cu_seqlens_q is not None or cu_seqlens_k is not None:
        raise ValueError("got one of cu_seqlens_q and cu_seqlens_k, expected both or neither; they may be one tensor")
    level = AttentionLevel(k, v, cu_seqlens_q, cu_seqlens_k, causal=causal)
    return attend(q, [level], sink, window, checked_scale(scale, q.shape[3]), backend)
