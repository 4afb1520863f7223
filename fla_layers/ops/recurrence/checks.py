"""Checks the inputs of a recurrence, and gives them the dtypes and axes that the backends take."""

import torch

from fla_layers.ops.recurrence.records import Inputs
from fla_layers.runtime.backend import accumulator_dtype, autocast_dtype, follow_autocast
from fla_layers.runtime.checks import check_boundaries_layout, check_flags, check_floats, check_shape, checked_scale

MAX_VALUE_SIZE = 512
MAX_HEADS = 32768  # keeps the offsets within one chunk in 32 bits


def check_inputs(inputs: Inputs, *, max_key_size: int, gate_axes: tuple[int, ...], has_beta: bool) -> None:
    """`gate_axes` lists the numbers of axes that g may have, with 0 for None. The last is named in errors."""
    q, k, v, g, beta, state, cu_seqlens = inputs[:7]
    optional = ("initial_state", *["g"] * (0 in gate_axes), *["beta"] * (not has_beta))
    check_floats(optional, q=q, k=k, v=v, g=g, beta=beta, initial_state=state)
    dtypes = [autocast_dtype(x) for x in (q, k, v)]
    if not dtypes[0] == dtypes[1] == dtypes[2]:
        raise TypeError(f"q, k and v have dtypes {dtypes[0]}, {dtypes[1]} and {dtypes[2]}, expected one dtype")
    check_shape("q", q, batch=None, time=None, heads=None, key_size=None)
    batch, time, key_heads, key_size = q.shape
    check_shape("k", k, batch=batch, time=time, heads=key_heads, key_size=key_size)
    check_shape("v", v, batch=batch, time=time, heads=None, value_size=None)
    heads, value_size = v.shape[2:]
    if heads != key_heads and not (0 < key_heads < heads and heads % key_heads == 0):
        raise ValueError(f"v has {heads} heads, expected a multiple of the {key_heads} heads of q and k")
    for name, size, limit in (("q", key_size, max_key_size), ("v", value_size, MAX_VALUE_SIZE)):
        if size > limit:
            raise ValueError(f"{name} has head size {size}, expected at most {limit}")
    if heads > MAX_HEADS:
        raise ValueError(f"v has {heads} heads, expected at most {MAX_HEADS} in the layout [batch, time, heads, dim]")
    per_head = {"batch": batch, "time": time, "heads": heads}
    if g is not None:
        forms = {1: {"heads": heads}, 3: per_head, 4: per_head | {"key_size": key_size}}
        check_shape("g", g, **forms[g.ndim if g.ndim and g.ndim in gate_axes else gate_axes[-1]])
    if beta is not None:
        check_shape("beta", beta, **per_head)
    if cu_seqlens is not None:
        check_boundaries_layout("cu_seqlens", cu_seqlens, q)
    if state is not None:
        count = inputs.sequences.size
        check_shape("initial_state", state, sequences=count, heads=heads, key_size=key_size, value_size=value_size)
    checked_scale(inputs.scale, key_size)
    check_flags(use_qk_l2norm_in_kernel=inputs.normalize)


def check_in_place(inputs: Inputs) -> None:
    state = inputs.initial_state
    if state is None:
        raise ValueError("initial_state is None, expected the state that in_place=True overwrites")
    if state.dtype != (dtype := accumulator_dtype(inputs.q.dtype)):
        raise TypeError(f"initial_state has dtype {state.dtype}, expected {dtype} with in_place=True")
    if state.numel() and any(n > 1 and not step for n, step in zip(state.shape, state.stride(), strict=True)):
        raise ValueError("initial_state is an expanded view, expected memory of its own with in_place=True: clone it")
    if torch.is_grad_enabled():
        for name, x in zip(Inputs._fields, inputs[:6], strict=False):
            if x is not None and x.requires_grad:
                raise ValueError(f"{name} requires gradients, expected none with in_place=True: use torch.no_grad()")


def cast_inputs(inputs: Inputs, per_channel: bool) -> Inputs:
    """With `per_channel`, a head's gate is repeated for its channels."""
    q, k, v = follow_autocast(inputs.q), follow_autocast(inputs.k), follow_autocast(inputs.v)
    g, beta, state, dtype = inputs.g, inputs.beta, inputs.initial_state, accumulator_dtype(q.dtype)
    if g is None or g.ndim == 1 or (g.ndim == 3 and per_channel):
        # Autograd sums the gradient of what is repeated, which half precision would do poorly.
        g = q.new_zeros(1, dtype=dtype) if g is None else g.to(dtype)[..., None]
        g = g.expand(*v.shape[:3], q.shape[3] if per_channel else 1)
    elif g.ndim == 3:
        g = g[..., None]
    g = g.to(dtype) if g.dtype == torch.float64 else g
    beta = beta.to(dtype) if beta is not None and beta.dtype == torch.float64 else beta
    return Inputs(q, k, v, g, beta, None if state is None else state.to(dtype), *inputs[6:])
