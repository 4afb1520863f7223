"""The gated delta rule. For each token, S = exp(g) S, then S += k (beta (v - S^T k))^T, then o = scale S^T q."""

from torch import Tensor
from torch.distributed import ProcessGroup

from fla_layers.ops.delta.plan import gated_delta_rule, kda
from fla_layers.ops.recurrence.across_ranks import across_ranks
from fla_layers.runtime.backend import Backend


def chunk_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    *,
    cu_seqlens: Tensor | None = None,
    backend: Backend = "auto",
) -> tuple[Tensor, Tensor | None]:
    """The gated delta rule, a chunk of tokens at a time: the form for training and for prompts.

    Args:
        q, k: [B, T, H, K], with K up to 256.
        v: [B, T, HV, V], with V up to 512. HV is a multiple of H, and value head h reads head h // (HV / H) of q and
            k. The three share a dtype; autocast gives them its own.
        g: the natural log of the decay, from 0 down to -inf: [B, T, HV], [HV] for all tokens, or None for DeltaNet.
        beta: [B, T, HV], how much of its error a token writes. The state stays bounded while beta |k|^2 is from 0 to 2.
        scale: multiplies the output; K ** -0.5 by default.
        initial_state: [N, HV, K, V], one for each sequence; zeros by default. It is not modified.
        output_final_state: also return the state after each sequence's last token.
        use_qk_l2norm_in_kernel: first divide each head of q and of k by the root of its squares plus 1e-6.
        cu_seqlens: [N + 1] boundaries from 0 to T, for sequences packed into batch size 1.
        backend: "auto" takes Triton on a GPU and PyTorch elsewhere.

    Returns:
        The output [B, T, HV, V] in v's dtype, and the final state [N, HV, K, V] in float32 (float64 if v is) or None.
    """
    arguments = q, k, v, g, beta, initial_state, cu_seqlens, scale, use_qk_l2norm_in_kernel, backend
    return gated_delta_rule.chunked(arguments, output_final_state)


def fused_recurrent_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    *,
    cu_seqlens: Tensor | None = None,
    backend: Backend = "auto",
    in_place: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """The gated delta rule, a token at a time in one kernel: the form for decoding.

    Arguments, results and gradients are those of `chunk_gated_delta_rule`. `in_place` is that of `fused_recurrent_gla`.
    """
    arguments = q, k, v, g, beta, initial_state, cu_seqlens, scale, use_qk_l2norm_in_kernel, backend
    return gated_delta_rule.recurrent(arguments, output_final_state, in_place)


def chunk_kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    *,
    cu_seqlens: Tensor | None = None,
    backend: Backend = "auto",
) -> tuple[Tensor, Tensor | None]:
    """Kimi delta attention: `chunk_gated_delta_rule` with a gate for each key channel, so that g is [B, T, HV, K]."""
    arguments = q, k, v, g, beta, initial_state, cu_seqlens, scale, use_qk_l2norm_in_kernel, backend
    return kda.chunked(arguments, output_final_state)


def fused_recurrent_kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    *,
    cu_seqlens: Tensor | None = None,
    backend: Backend = "auto",
    in_place: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """`chunk_kda`, a token at a time in one kernel. `in_place` is that of `fused_recurrent_gla`."""
    arguments = q, k, v, g, beta, initial_state, cu_seqlens, scale, use_qk_l2norm_in_kernel, backend
    return kda.recurrent(arguments, output_final_state, in_place)


def delta_rule_across_ranks(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor | None, beta: Tensor, cu_seqlens: Tensor | None, group: ProcessGroup,
    backend: Backend,
) -> Tensor:  # fmt: skip
    """Either delta rule with its L2 norms, on a rank's slice whose first sequence continues the rank before's last."""
    recurrence = kda if g is not None and g.ndim == 4 else gated_delta_rule
    return across_ranks(recurrence, (q, k, v, g, beta, None, cu_seqlens, None, True, backend), group)
