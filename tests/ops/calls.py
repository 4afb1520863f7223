"""A call of every public op at any length, for the properties that all of them share."""

from functools import partial

import torch

from fla_layers import ops
from fla_layers.ops import fused
from tests.helpers import DEVICE
from tests.ops.sparse import cases as sparse
from tests.ops.sparse.harness import cast, draw, table


def _cascade(q, k, v, shared, own, **options):
    levels = [ops.KVLevel(k, v, shared, shared), ops.KVLevel(v, k, own, own, causal=True)]
    return ops.cascade_attention(q, levels, **options)


def _merge_in_place(v_a, s_a, v_b, s_b, **options):
    v, s = v_a.clone(), s_a.clone()
    ops.merge_state_in_place(v, s, v_b, s_b, **options)
    return v, s


def _recur_in_place(op, initial_state, **arguments):
    return op(**arguments, initial_state=initial_state.clone(), in_place=True)


def _cumsum_into(x, **options):
    return ops.cumsum(x, out=torch.empty_like(x), **options)


def _norm_linears(x, weight, first, second, **options):
    return ops.rms_norm_linears(x, weight, [first, second], **options)


def _linears(x, first, second, **options):
    return fused.linears(x, [first, second], **options)


def _normed_rotary(x, weight, **options):
    angles = torch.ones_like(x[:, :, 0, :2].detach())
    return fused.normed_rotary(x, weight, angles / 2, angles / 3, eps=0.1, **options)


def _projection(backend, **tensors):
    return ops.grouped_output_projection(**tensors)


def _dense_calls(time, size):
    def each(names, *shape):
        return {name: draw(*shape) for name in names.split()}

    qkv, rows, weight = each("q k v", 1, time, 2, size), (1, time, size), {"weight": draw(size)}
    gla = qkv | {"g": -draw(1, time, 2, size).abs() / 4, "initial_state": draw(1, 2, size, size)}
    stateful = {"output_final_state": True}
    pair = each("v_a v_b", time, 2, size) | each("s_a s_b", time, 2)
    groups = {"shared": table([0, time]), "own": table([0, time // 2, time])}
    labels = {"labels": torch.randint(size, (1, time)).to(DEVICE)}
    taps = {"weight": draw(size, 1, 3), "bias": draw(size), "history": draw(1, 2, size)}
    maps = {"weight_group": draw(2, size, 3), "weight_final": draw(6, 4)}
    grouped, beta = gla | each("q k", 1, time, 1, size), {"beta": draw(1, time, 2).sigmoid()}
    per_head, normed = grouped | {"g": -draw(1, time, 2).abs() / 4}, stateful | {"use_qk_l2norm_in_kernel": True}
    return {
        "chunk_gla": (ops.chunk_gla, gla, stateful),
        "fused_recurrent_gla": (ops.fused_recurrent_gla, gla, stateful),
        "fused_recurrent_gla in place": (partial(_recur_in_place, ops.fused_recurrent_gla), gla, stateful),
        "chunk_gla with one gate a head": (ops.chunk_gla, per_head, stateful),
        "chunk_gated_delta_rule": (ops.chunk_gated_delta_rule, per_head | beta, normed),
        "fused_recurrent_gated_delta_rule": (ops.fused_recurrent_gated_delta_rule, per_head | beta, normed),
        "chunk_kda": (ops.chunk_kda, grouped | beta, normed),
        "fused_recurrent_kda": (ops.fused_recurrent_kda, grouped | beta, normed),
        "fused_recurrent_kda in place": (partial(_recur_in_place, ops.fused_recurrent_kda), grouped | beta, normed),
        "attention": (ops.attention, qkv | {"sink": draw(2)}, {"causal": True}),
        "cascade_attention": (_cascade, each("q k v", time, 2, size) | groups, {}),
        "merge_state": (ops.merge_state, pair, {}),
        "merge_state_in_place": (_merge_in_place, pair, {}),
        "merge_states": (ops.merge_states, {"v": draw(time, 3, 2, size), "s": draw(time, 3, 2)}, {}),
        "cumsum": (ops.cumsum, each("x", *rows), {}),
        "cumsum in place": (_cumsum_into, each("x", *rows), {}),
        "normed_cumsum": (ops.normed_cumsum, {"x": 1 + draw(*rows).abs()}, {"dim": 1}),
        "chunk_local_cumsum": (ops.chunk_local_cumsum, each("g", *rows), {"chunk_size": 2, "head_first": False}),
        "chunk_global_cumsum": (ops.chunk_global_cumsum, each("s", *rows), {"head_first": False}),
        "log_decay": (ops.log_decay, each("logits", *rows), {}),
        "swiglu": (ops.swiglu, each("gate up", *rows) | {"out_weight": draw(3, size)}, {}),
        "gated_rms_norm": (ops.gated_rms_norm, each("x gate", *rows) | weight, {}),
        "rms_norm_linears": (_norm_linears, each("x", *rows) | weight | each("first second", 3, size), {}),
        "linears": (_linears, each("x", *rows) | each("first second", 3, size), {}),
        "normed_rotary": (_normed_rotary, each("x", 1, time, 2, 2 * size) | weight, {}),
        "short_convolution": (ops.short_convolution, each("x", *rows) | taps, {"output_history": True}),
        "cross_entropy": (ops.cross_entropy, each("logits", *rows) | labels, {}),
        "linear_cross_entropy": (
            ops.linear_cross_entropy,
            each("hidden", *rows) | labels | each("weight", size, size),
            {},
        ),
        "grouped_output_projection": (_projection, {"heads": qkv["q"]} | maps, {}),
    }


def calls(time=5, size=4):
    """By name: (function, its tensors by name, its other arguments). Each function also takes `backend`."""
    shape = sparse.Shape(batch=1, time=time, group=2, size=size, value_size=size)
    return _dense_calls(time, size) | {name: (x.op, x.inputs, x.options) for name, x in sparse.cases(shape).items()}


def as_tuple(results):
    return (results,) if isinstance(results, torch.Tensor) else tuple(results)


def bound(call, backend, dtype=torch.float32):
    """The call as a function from its floating tensors to a tuple, and those tensors."""
    op, tensors, options = call
    tensors = cast(tensors, dtype)
    if "initial_state" in tensors:
        tensors["initial_state"] = tensors["initial_state"].to(torch.promote_types(dtype, torch.float32))
    names = [name for name, x in tensors.items() if x.is_floating_point()]
    op = partial(op, **tensors, **options, backend=backend)
    return lambda *floats: as_tuple(op(**dict(zip(names, floats, strict=True)))), [tensors[name] for name in names]


NAMES = list(calls())
IN_PLACE = [name for name in NAMES if name.replace("_", " ").endswith("in place")]
