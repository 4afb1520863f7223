"""Gated linear attention (GLA): S_t = diag(exp(g_t)) S_(t-1) + k_t v_t^T and o_t = scale S_t^T q_t."""

from torch import Tensor

from fla_layers.ops.gla import plan
from fla_layers.ops.gla.records import Inputs
from fla_layers.runtime.backend import Backend, needs_gradient
from fla_layers.runtime.export import is_exporting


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
        v: [B, T, H, V], with V up to 512. q, k and v share a dtype; autocast gives them its own.
        g: the natural log of the decay, from 0 down to -inf: [B, T, H, K] per channel, [B, T, H] per head, or None.
        scale: multiplies the output; K ** -0.5 by default.
        initial_state: [N, H, K, V], one for each sequence; zeros by default. It is not modified.
        output_final_state: also return the state after each sequence's last token.
        cu_seqlens: [N + 1] boundaries from 0 to T, for sequences packed into batch size 1.
        backend: "auto" takes Triton on a GPU and PyTorch elsewhere.

    Returns:
        The output [B, T, H, V] in v's dtype, and the final state [N, H, K, V] in float32 (float64 if v is) or None.
    """
    # The number of prepared chunks would tie an exported graph to some of the lengths.
    keep = bool(output_final_state), needs_gradient(q, k, v, g, initial_state) and not is_exporting()
    results = plan.chunk_gla(Inputs(q, k, v, g, initial_state, cu_seqlens, scale, backend, *keep))  # type: ignore[arg-type]
    return results[0], results[1] if output_final_state else None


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
    inputs = Inputs(q, k, v, g, initial_state, cu_seqlens, scale, backend, bool(output_final_state or in_place))  # type: ignore[arg-type]
    if not isinstance(in_place, bool):
        raise TypeError(f"in_place is {in_place!r}, expected True or False")
    output, state = (plan.recurrent_gla_in_place(inputs), initial_state) if in_place else plan.recurrent_gla(inputs)
    return output, state if output_final_state else None
