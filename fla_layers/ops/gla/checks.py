"""Checks the inputs of GLA, and gives them the dtypes and axes that the backends take."""

import torch

from fla_layers.ops.gla.records import Inputs
from fla_layers.runtime.backend import accumulator_dtype, autocast_dtype, follow_autocast
from fla_layers.runtime.checks import check_boundaries_layout, check_floats, check_shape, checked_scale

MAX_HEAD_SIZE = 512
MAX_HEADS = 32768  # keeps the offsets within one chunk in 32 bits


def check_inputs(inputs: Inputs) -> None:
    q, k, v, g, state, cu_seqlens = inputs[:6]
    check_floats(("g", "initial_state"), q=q, k=k, v=v, g=g, initial_state=state)
    dtypes = [autocast_dtype(x) for x in (q, k, v)]
    if not dtypes[0] == dtypes[1] == dtypes[2]:
        raise TypeError(f"q, k and v have dtypes {dtypes[0]}, {dtypes[1]} and {dtypes[2]}, expected one dtype")
    check_shape("q", q, batch=None, time=None, heads=None, key_size=None)
    batch, time, heads, key_size = q.shape
    check_shape("k", k, batch=batch, time=time, heads=heads, key_size=key_size)
    check_shape("v", v, batch=batch, time=time, heads=heads, value_size=None)
    for name, size in (("q", key_size), ("v", v.shape[3])):
        if size > MAX_HEAD_SIZE:
            raise ValueError(f"{name} has head size {size}, expected at most {MAX_HEAD_SIZE}")
    if heads > MAX_HEADS:
        raise ValueError(f"q has {heads} heads, expected at most {MAX_HEADS} in the layout [batch, time, heads, dim]")
    if g is not None:
        check_shape("g", g, batch=batch, time=time, heads=heads, **({} if g.ndim == 3 else {"key_size": key_size}))
    if cu_seqlens is not None:
        check_boundaries_layout("cu_seqlens", cu_seqlens, q)
    if state is not None:
        count = inputs.sequences.size
        check_shape("initial_state", state, sequences=count, heads=heads, key_size=key_size, value_size=v.shape[3])
    checked_scale(inputs.scale, key_size)


def check_in_place(inputs: Inputs) -> None:
    check_inputs(inputs)
    q, k, v, g, state = inputs[:5]
    if state is None:
        raise ValueError("initial_state is None, expected the state that in_place=True overwrites")
    if state.dtype != (dtype := accumulator_dtype(q.dtype)):
        raise TypeError(f"initial_state has dtype {state.dtype}, expected {dtype} with in_place=True")
    if state.numel() and any(n > 1 and not step for n, step in zip(state.shape, state.stride(), strict=True)):
        raise ValueError("initial_state is an expanded view, expected memory of its own with in_place=True: clone it")
    if torch.is_grad_enabled():
        for name, x in (("q", q), ("k", k), ("v", v), ("g", g), ("initial_state", state)):
            if x is not None and x.requires_grad:
                raise ValueError(f"{name} requires gradients, expected none with in_place=True: use torch.no_grad()")


def cast_inputs(inputs: Inputs) -> Inputs:
    q, k, v = follow_autocast(inputs.q), follow_autocast(inputs.k), follow_autocast(inputs.v)
    g, state, dtype = inputs.g, inputs.initial_state, accumulator_dtype(q.dtype)
    g = q.new_zeros(*q.shape[:3], 1) if g is None else g[..., None] if g.ndim == 3 else g
    g, state = g.to(dtype) if g.dtype == torch.float64 else g, None if state is None else state.to(dtype)
    return Inputs(q, k, v, g, state, *inputs[5:])
