"""Gated linear attention (GLA): S_t = diag(exp(g_t)) S_(t-1) + k_t v_t^T and o_t = scale S_t^T q_t."""

from torch import Tensor
from torch.distributed import ProcessGroup

from fla_layers.ops.gla.plan import recurrence_for
from fla_layers.ops.recurrence.across_ranks import across_ranks
from fla_layers.runtime.backend import Backend


def chunk_gla(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    *,
    cu_seqlens: Tensor | None = None,
    backend: Backend = "auto",
) -> tuple[Tensor, Tensor | None]:
    """Gated linear attention, a chunk of tokens at a time: the form for training and for prompts.

    Args:
        q, k: [B, T, H, K], with K up to 512.
        v: [B, T, HV, V], with V up to 512. HV is a multiple of H, and value head h reads head h // (HV / H) of q and
            k. The three share a dtype; autocast gives them its own.
        g: the natural log of the decay, from 0 down to -inf: [B, T, HV, K] per channel, [B, T, HV] per head, [HV] for
            all tokens, or None.
        scale: multiplies the output; K ** -0.5 by default.
        initial_state: [N, HV, K, V], one for each sequence; zeros by default. It is not modified.
        output_final_state: also return the state after each sequence's last token.
        cu_seqlens: [N + 1] boundaries from 0 to T, for sequences packed into batch size 1.
        backend: "auto" takes Triton on a GPU and PyTorch elsewhere.

    Returns:
        The output [B, T, HV, V] in v's dtype, and the final state [N, HV, K, V] in float32 (float64 if v is) or None.
    """
    arguments = q, k, v, g, None, initial_state, cu_seqlens, scale, False, backend
    return recurrence_for(q, g).chunked(arguments, output_final_state)


def fused_recurrent_gla(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    *,
    cu_seqlens: Tensor | None = None,
    backend: Backend = "auto",
    in_place: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """Gated linear attention, a token at a time in one kernel: the form for decoding.

    Arguments, results and gradients are those of `chunk_gla`, and:

    Args:
        in_place: overwrite `initial_state`, which must be float32 (float64 if v is), with the final state. It is
            then also the state that is returned. There are no gradients.
    """
    arguments = q, k, v, g, None, initial_state, cu_seqlens, scale, False, backend
    return recurrence_for(q, g).recurrent(arguments, output_final_state, in_place)


def gla_across_ranks(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, cu_seqlens: Tensor | None, group: ProcessGroup, backend: Backend,
    scale: float | None = None,
) -> Tensor:  # fmt: skip
    """`chunk_gla` of this rank's slice, whose first sequence, empty or not, continues the rank before's last."""
    return across_ranks(recurrence_for(q, g), (q, k, v, g, None, None, cu_seqlens, scale, False, backend), group)
