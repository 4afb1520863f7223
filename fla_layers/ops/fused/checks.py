"""Checks the inputs of the fused ops, and casts them as autocast would."""

from typing import Any

import torch
from torch import Tensor

from fla_layers.ops.fused.records import (
    GATE_ACTIVATIONS,
    Activation,
    Convolution,
    CrossEntropy,
    LinearCrossEntropy,
    LogDecay,
    LowRankDecay,
    NormedRotary,
    StepGates,
)
from fla_layers.runtime.backend import autocast_dtype, autocast_is_on, follow_autocast, needs_gradient
from fla_layers.runtime.checks import (
    INDEX_DTYPES,
    check_boundaries_layout,
    check_device,
    check_dtype,
    check_floats,
    check_index_table,
    check_integers,
    check_shape,
)


def check_log_decay(inputs: LogDecay) -> None:
    check_floats(logits=inputs.logits)
    _refuse_tensors(normalizer=inputs.normalizer, clamp_min=inputs.clamp_min)
    if not inputs.normalizer > 0:
        raise ValueError(f"normalizer is {inputs.normalizer!r}, expected a positive number")


def check_low_rank_decay(inputs: LowRankDecay) -> None:
    x, weight, bias = inputs[:3]
    check_floats(("bias",), x=x, weight=weight, bias=bias)
    check_shape("weight", weight, channels=None, rank=x.shape[-1])
    if bias is not None:
        check_shape("bias", bias, channels=weight.shape[0])
    check_log_decay(LogDecay(x, *inputs[3:]))


def check_step_gates(inputs: StepGates) -> None:
    logits, A_log, dt_bias, beta_logits, mask = inputs[:5]
    check_floats(("beta_logits",), logits=logits, A_log=A_log, dt_bias=dt_bias, beta_logits=beta_logits)
    check_shape("logits", logits, batch=None, time=None, channels=None)
    batch, time, channels = logits.shape
    check_shape("dt_bias", dt_bias, channels=channels)
    check_shape("A_log", A_log, heads=None)
    if not 0 < (heads := A_log.shape[0]) <= channels or channels % heads:
        raise ValueError(f"A_log has {heads} heads, expected a divisor of the {channels} channels of logits")
    if beta_logits is not None:
        check_shape("beta_logits", beta_logits, batch=batch, time=time, heads=heads)
    elif inputs.lower_bound is not None:
        raise ValueError("lower_bound came without beta_logits, expected both: a bounded decay has no step to return")
    if mask is not None:
        check_dtype("mask", mask, (torch.bool,))
        check_shape("mask", mask, batch=batch, time=time)
        check_device("mask", mask, logits.device)


def check_gate_activation(activation: str) -> None:
    if activation not in GATE_ACTIVATIONS:
        raise ValueError(f"activation is {activation!r}, expected one of {list(GATE_ACTIVATIONS)}")


def check_activation(inputs: Activation) -> None:
    x, gate, weight, matrices, size, eps, _, activation, _, _, addend = inputs
    check_gate_activation(activation)
    # The first gives the shape.
    named: dict[str, Any] = {"gate": gate, "up": x} if eps is None else {"x": x, "gate": gate}
    (_, first), (name, second) = named.items()
    check_floats(() if eps is None else ("gate",), **named)
    check_floats(("weight", "addend"), x=x, weight=weight, addend=addend)
    if addend is not None and addend.shape != x.shape:
        raise ValueError(f"addend has shape {list(addend.shape)}, expected {list(x.shape)}")
    if second is not None and second.shape != first.shape:
        raise ValueError(f"{name} has shape {list(second.shape)}, expected {list(first.shape)}")
    if x.ndim == 0 and (eps is not None or matrices):
        raise ValueError("x has shape [], expected [..., channels]")
    if eps is not None:
        _refuse_tensors(head_size=size)
        size = x.shape[-1] if size is None else size
        if size < 1 or x.shape[-1] % size:
            raise ValueError(f"head_size is {size}, expected a positive divisor of the {x.shape[-1]} channels of x")
        if weight is not None:
            check_shape("weight", weight, head_size=size)
    check_linears(inputs)


def check_linears(inputs: Activation) -> None:
    x = inputs.x
    check_floats(x=x)
    for matrix in inputs.matrices:
        check_dtype("a linear map", matrix)
        check_device("a linear map", matrix, x.device)
        if matrix.ndim != 2 or matrix.shape[1] != x.shape[-1]:
            raise ValueError(f"a linear map has shape {list(matrix.shape)}, expected [out, channels={x.shape[-1]}]")


def cast_activation(inputs: Activation) -> Activation:
    """The backward pass needs the matrices as they were multiplied. Without one, autocast's own cache serves."""
    if inputs.matrices and autocast_is_on(inputs.x) and needs_gradient(*inputs[:3], *inputs.matrices, inputs.addend):
        return inputs._replace(matrices=[follow_autocast(matrix) for matrix in inputs.matrices])
    return inputs


def check_normed_rotary(inputs: NormedRotary) -> None:
    x, weight, cos, sin = inputs[:4]
    check_floats(x=x, weight=weight, cos=cos, sin=sin)
    check_shape("weight", weight, head_size=None)
    check_shape("x", x, batch=None, time=None, heads=None, channels=None)
    check_shape("cos", cos, batch=x.shape[0], time=x.shape[1], rotated=None)
    check_shape("sin", sin, batch=x.shape[0], time=x.shape[1], rotated=cos.shape[2])
    size = weight.shape[0]
    if x.shape[3] not in (size, 2 * size):
        raise ValueError(f"x has heads of {x.shape[3]} channels, expected the {size} of weight or twice as many")
    if not 0 < cos.shape[2] <= size or cos.shape[2] % 2:
        raise ValueError(f"cos has {cos.shape[2]} channels, expected an even number from 2 to {size}")
    if needs_gradient(cos, sin):
        raise ValueError("cos or sin requires a gradient, expected constants")


def check_convolution(inputs: Convolution) -> None:
    x, weight, bias, history, cu_seqlens, lengths = inputs[:6]
    check_floats(("bias", "history"), x=x, weight=weight, bias=bias, history=history)
    check_shape("x", x, batch=None, time=None, channels=None)
    channels = x.shape[2]
    check_shape("weight", weight, channels=channels, inputs=1, width=None)
    if weight.shape[2] == 0:
        raise ValueError("weight has width 0, expected at least 1")
    if bias is not None:
        check_shape("bias", bias, channels=channels)
    if cu_seqlens is not None:
        check_boundaries_layout("cu_seqlens", cu_seqlens, x)
    count = inputs.sequences.size
    if history is not None:
        check_shape("history", history, sequences=count, reach=weight.shape[2] - 1, channels=channels)
    if lengths is not None:
        check_index_table("lengths", lengths, x.device, sequences=count)


def cast_convolution(inputs: Convolution) -> Convolution:
    x = follow_autocast(inputs.x)
    return inputs._replace(x=x, history=None if inputs.history is None else inputs.history.to(x.dtype))


def check_cross_entropy(inputs: CrossEntropy) -> None:
    check_floats(logits=inputs.logits)
    _check_labels("logits", inputs.logits, inputs.labels)


def check_linear_cross_entropy(inputs: LinearCrossEntropy) -> None:
    hidden, weight, labels, chunk_size = inputs[:4]
    check_floats(hidden=hidden, weight=weight)
    _check_labels("hidden", hidden, labels)
    check_shape("weight", weight, vocabulary=None, hidden_size=hidden.shape[-1])
    if (dtype := autocast_dtype(hidden)) != autocast_dtype(weight):
        raise TypeError(f"hidden and weight have dtypes {dtype} and {autocast_dtype(weight)}, expected one dtype")
    if chunk_size is not None:
        check_integers(1, chunk_size=chunk_size)


def cast_linear_cross_entropy(inputs: LinearCrossEntropy) -> LinearCrossEntropy:
    rows = follow_autocast(inputs.hidden).reshape(inputs.labels.numel(), inputs.hidden.shape[-1])
    return inputs._replace(hidden=rows, weight=follow_autocast(inputs.weight), labels=inputs.labels.long().flatten())


def _refuse_tensors(**numbers: object) -> None:
    """A plan would keep the first value that it saw."""
    for name, number in numbers.items():
        if isinstance(number, Tensor):
            raise TypeError(f"{name} is a tensor, expected a number")


def _check_labels(name: str, x: Tensor, labels: Tensor) -> None:
    check_dtype("labels", labels, INDEX_DTYPES)
    check_device("labels", labels, x.device)
    if x.ndim == 0 or labels.shape != x.shape[:-1]:
        raise ValueError(
            f"labels has shape {list(labels.shape)}, expected all but the last of {name}'s {list(x.shape)}"
        )
