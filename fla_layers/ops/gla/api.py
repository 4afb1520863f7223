"""Gated linear attention (GLA): S_t = diag(exp(g_t)) S_(t-1) + k_t v_t^T and o_t = scale S_t^T q_t."""

import torch
from torch import Tensor

from fla_layers.ops.gla import autograd, decoding
from fla_layers.runtime.backend import Backend, accumulator_dtype, check_backend, follow_autocast
from fla_layers.runtime.checks import (
    check_boundaries,
    check_device,
    check_dtype,
    check_flags,
    check_shape,
    checked_scale,
)

MAX_HEAD_SIZE = 512
MAX_HEADS = 32768  # keeps the offsets within one chunk in 32 bits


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
    arguments = checked_arguments(q, k, v, g, scale, initial_state, cu_seqlens, backend)
    output, state = autograd.run(arguments, output_final_state, recurrent=False)
    return output, state if output_final_state else None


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
    arguments = checked_arguments(q, k, v, g, scale, initial_state, cu_seqlens, backend)
    check_flags(in_place=in_place)
    if in_place:
        _check_in_place(initial_state, *arguments[:4])
        output, state = decoding.recur_in_place(arguments), initial_state
    else:
        output, state = autograd.run(arguments, output_final_state, recurrent=True)
    return output, state if output_final_state else None


def _check_in_place(state: Tensor | None, q: Tensor, k: Tensor, v: Tensor, g: Tensor) -> None:
    if state is None:
        raise ValueError("initial_state is None, expected the state that in_place=True overwrites")
    if state.dtype != (dtype := accumulator_dtype(q.dtype)):
        raise TypeError(f"initial_state has dtype {state.dtype}, expected {dtype} with in_place=True")
    if not state.is_contiguous() and any(
        n > 1 and not step for n, step in zip(state.shape, state.stride(), strict=True)
    ):
        raise ValueError("initial_state is an expanded view, expected memory of its own with in_place=True: clone it")
    if torch.is_grad_enabled():
        for name, x in (("q", q), ("k", k), ("v", v), ("g", g), ("initial_state", state)):
            if x.requires_grad:
                raise ValueError(f"{name} requires gradients, expected none with in_place=True: use torch.no_grad()")


def checked_arguments(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None,
    scale: float | None,
    initial_state: Tensor | None,
    cu_seqlens: Tensor | None,
    backend: str,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor | None, Tensor | None, float, str]:
    """Checks the arguments, and returns them as the registered ops take them."""
    check_backend(backend)
    optional = {name: x for name, x in (("g", g), ("initial_state", initial_state)) if x is not None}
    for name, x in {"q": q, "k": k, "v": v, **optional}.items():
        check_dtype(name, x)
        check_device(name, x, q.device)
    q, k, v = follow_autocast(q), follow_autocast(k), follow_autocast(v)
    if not q.dtype == k.dtype == v.dtype:
        raise TypeError(f"q, k and v have dtypes {q.dtype}, {k.dtype} and {v.dtype}, expected one dtype")

    check_shape("q", q, batch=None, time=None, heads=None, key_size=None)
    batch, time, heads, key_size = q.shape
    check_shape("k", k, batch=batch, time=time, heads=heads, key_size=key_size)
    check_shape("v", v, batch=batch, time=time, heads=heads, value_size=None)
    for name, size in (("q", key_size), ("v", v.shape[3])):
        if size > MAX_HEAD_SIZE:
            raise ValueError(f"{name} has head size {size}, expected at most {MAX_HEAD_SIZE}")
    if heads > MAX_HEADS:
        raise ValueError(f"q has {heads} heads, expected at most {MAX_HEADS} in the layout [batch, time, heads, dim]")
    if g is None:
        g = q.new_zeros(batch, time, heads, 1)
    elif g.ndim == 3:
        check_shape("g", g, batch=batch, time=time, heads=heads)
        g = g[..., None]
    else:
        check_shape("g", g, batch=batch, time=time, heads=heads, key_size=key_size)
    if cu_seqlens is not None:
        check_boundaries("cu_seqlens", cu_seqlens, q)
    if initial_state is not None:
        sequences = batch if cu_seqlens is None else cu_seqlens.shape[0] - 1
        check_shape(
            "initial_state", initial_state, sequences=sequences, heads=heads, key_size=key_size, value_size=v.shape[3]
        )
        initial_state = initial_state.to(accumulator_dtype(q.dtype))
    if g.dtype == torch.float64:
        g = g.to(accumulator_dtype(q.dtype))
    return q, k, v, g, initial_state, cu_seqlens, checked_scale(scale, key_size), backend
