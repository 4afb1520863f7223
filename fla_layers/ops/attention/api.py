"""Softmax attention that also returns its log-sum-exp, so that its result can be merged."""

from torch import Tensor

from fla_layers.ops.attention import plan
from fla_layers.ops.attention.records import AttentionLevel, Inputs
from fla_layers.runtime.backend import Backend


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    window: int | None = None,
    scale: float | None = None,
    sink: Tensor | None = None,
    softcap: float | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    backend: Backend = "auto",
) -> tuple[Tensor, Tensor]:
    """Flash attention, with gradients through both results.

    Args:
        q: [B, T, H, K], with K up to 512.
        k, v: [B, S, Hkv, K] and [B, S, Hkv, V], with Hkv a divisor of H and V up to 512. q, k and v share a dtype;
            autocast gives them its own.
        causal: hides later keys. The last query of a sequence is aligned with its last key.
        window: with `causal`, how many keys a query sees, its own included.
        scale: multiplies the scores; K ** -0.5 by default.
        sink: [H] unscaled logits of a key whose value is zero. They count in lse, so give them to one merged part only.
        softcap: turns each scaled score s into `softcap * tanh(s / softcap)`. The sink is not capped.
        cu_seqlens_q, cu_seqlens_k: [N + 1] boundaries from 0 to T and to S, for sequences packed into batch size 1.
        backend: "auto" takes Triton on a GPU and PyTorch elsewhere.

    Returns:
        The output [B, T, H, V] in v's dtype, and the natural log-sum-exp [B, T, H] in float32 (float64 if v is).
        A query that sees nothing gets 0 and -inf.
    """
    level = AttentionLevel(k, v, cu_seqlens_q, cu_seqlens_k, causal)
    return plan.attention(Inputs(q, [level], sink, window, scale, backend, softcap=softcap))
