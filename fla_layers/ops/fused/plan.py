"""The fused ops. A tracer gets their PyTorch expressions, which it can fuse with their neighbours."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fla_layers.ops.fused import checks, pytorch
from fla_layers.ops.fused.records import Activation, LinearCrossEntropy, LogDecay
from fla_layers.runtime.backend import accumulator_dtype, backend_module
from fla_layers.runtime.derivatives import check_computed
from fla_layers.runtime.op import define_op, plan_stage

_define = partial(define_op, remedy="backend='torch'", precompile=True)


def _plan(stage: str, inputs: Any) -> Callable[[Any], Any] | None:
    """A backward pass has its forward pass's inputs first, and then cotangents."""
    forward = inputs if hasattr(inputs, "backend") else inputs[0]
    path = backend_module(__package__, forward.backend, forward[0])
    return None if path is pytorch else plan_stage(path, stage, inputs)


def _backward_op(name: str, results: int = 1) -> Callable[..., Any]:
    """For an op whose first so many `results` have gradients."""
    op = define_op(f"{name}_backward", plan=partial(_plan, f"{name}_backward"))
    return lambda saved, *cotangents: op((*saved, *cotangents[:results]))


def _save_decay(inputs: LogDecay, decay: Tensor) -> tuple[LogDecay]:
    """Unless it was clamped, the output tells the gradient, and the recurrence keeps that anyway."""
    return (LogDecay(decay, *inputs[1:]) if inputs.clamp_min is None else inputs,)


log_decay = _define(
    "log_decay", check=checks.check_log_decay, plan=partial(_plan, "log_decay"), expression=pytorch.log_decay,
    save=_save_decay, backward=_backward_op("log_decay"),
)  # fmt: skip
low_rank_decay = _define(
    "low_rank_decay", check=checks.check_low_rank_decay, plan=partial(_plan, "low_rank_decay"),
    expression=pytorch.low_rank_decay, save=lambda inputs, _: (inputs,), backward=_backward_op("low_rank_decay"),
)  # fmt: skip
convolution = _define(
    "short_convolution", check=checks.check_convolution, cast=checks.cast_convolution,
    plan=partial(_plan, "convolution"), expression=pytorch.convolution,
    save=lambda inputs, _: (inputs,), backward=_backward_op("convolution", 2),
)  # fmt: skip
cross_entropy = _define(
    "cross_entropy", check=checks.check_cross_entropy, plan=partial(_plan, "cross_entropy"),
    expression=pytorch.cross_entropy, save=lambda inputs, results: (inputs, results[1]),
    backward=_backward_op("cross_entropy"),
)  # fmt: skip
append_token = _define("append_token", plan=partial(_plan, "append"), expression=pytorch.append_token)
step_gates = _define(
    "step_gates", check=checks.check_step_gates, plan=partial(_plan, "step_gates"), expression=pytorch.step_gates,
    save=lambda inputs, _: (inputs,), backward=_backward_op("step_gates", 2),
)  # fmt: skip
normed_rotary = _define(
    "normed_rotary", check=checks.check_normed_rotary, plan=partial(_plan, "normed_rotary"),
    expression=pytorch.normed_rotary, save=lambda inputs, _: (inputs,), backward=_backward_op("normed_rotary", 2),
)  # fmt: skip


def _plan_activation(inputs: Activation) -> Callable[[Activation], tuple[Tensor, ...]] | None:
    path = backend_module(__package__, inputs.backend, inputs.x)
    return None if path is pytorch else path.bind_activation(inputs)


def _plan_activation_backward(task: tuple) -> Callable[[Any], tuple[Any, ...]]:
    return backend_module(__package__, task[0].backend, task[0].x).bind_activation_backward(*task[:3])


def _save_activation(inputs: Activation, results: tuple[Tensor, ...]) -> tuple[Any, ...]:
    """With whether each matrix learns, and the addend's dtype. The sum stands in for its two terms."""
    learning, addend = [x.requires_grad for x in inputs.matrices], inputs.addend
    if addend is None:
        return inputs, learning, None
    return Activation._make((results[-1], *inputs[1:-1], None)), learning, addend.dtype


_activation_backward = define_op("activation_backward", plan=_plan_activation_backward)
swiglu, gated_rms_norm, rms_norm_linears, linears = (
    _define(
        name, check=checks.check_linears if name == "linears" else checks.check_activation,
        cast=checks.cast_activation, plan=_plan_activation, expression=pytorch.activation, save=_save_activation,
        backward=lambda saved, *cotangents: _activation_backward((*saved, cotangents)),
    )
    for name in ("swiglu", "gated_rms_norm", "rms_norm_linears", "linears")
)  # fmt: skip


def _gradient_scale(dtype: torch.dtype) -> float:
    """A loss scale comes only with the backward pass, too late to keep small probabilities within float16's range."""
    return 2.0**14 if dtype == torch.float16 else 1.0


def _product(a: Tensor, b: Tensor) -> Tensor:
    """Scaled gradients would overflow a float16 result."""
    if a.dtype != torch.float16:
        return a @ b
    return torch.mm(a, b, out_dtype=torch.float32) if a.is_cuda and not torch.version.hip else a.float() @ b.float()


def _add_product(total: Tensor, a: Tensor, b: Tensor) -> None:
    if a.dtype == total.dtype:
        total.addmm_(a, b)
    elif a.is_cuda and not torch.version.hip:
        torch.addmm(total, a, b, out_dtype=total.dtype, out=total)
    else:
        total += _product(a, b)


def _new_sums(inputs: LinearCrossEntropy) -> tuple[Tensor, Tensor, Tensor]:
    """For the summed loss, and those of its gradients that are asked for, times `_gradient_scale`."""
    hidden, weight, dtype = inputs.hidden, inputs.weight, accumulator_dtype(inputs.hidden.dtype)
    return (
        hidden.new_zeros((), dtype=dtype),
        hidden.new_empty(hidden.shape if inputs.for_hidden else 0, dtype=dtype),
        weight.new_zeros(weight.shape if inputs.for_weight else 0, dtype=dtype),
    )


def _plan_in_chunks(inputs: LinearCrossEntropy) -> Callable[[LinearCrossEntropy], tuple[Tensor, Tensor, Tensor]]:
    path = backend_module(__package__, inputs.backend, inputs.hidden, inputs.weight)
    # With fewer tokens, a GPU would spend longer on reading and writing the weight's gradient than on the product.
    most_logits, fewest_tokens = (2**27, 2048) if inputs.hidden.is_cuda else (2**24, 256)
    size = inputs.chunk_size or max(256 * (most_logits // max(256 * len(inputs.weight), 1)), fewest_tokens)
    scale = _gradient_scale(inputs.hidden.dtype) if inputs.for_hidden or inputs.for_weight else None

    def run(inputs: LinearCrossEntropy) -> tuple[Tensor, Tensor, Tensor]:
        hidden, weight, labels = inputs.hidden, inputs.weight, inputs.labels.contiguous()
        total, d_hidden, d_weight = _new_sums(inputs)
        buffer = hidden.new_empty(min(size, len(hidden)), len(weight))
        for start in range(0, len(hidden), size):
            chunk = hidden[start : start + size]
            logits = torch.mm(chunk, weight.T, out=buffer[: len(chunk)])
            total += path.losses_leaving_gradient((logits, labels[start : start + size], scale)).sum()
            if inputs.for_hidden:
                d_hidden[start : start + size] = _product(logits, weight)
            if inputs.for_weight:
                _add_product(d_weight, logits.T, chunk)
        return total, d_hidden, d_weight

    return run


def _save_gradients(inputs: LinearCrossEntropy, results: tuple[Tensor, ...]) -> tuple[Any, ...]:
    return results[1:], [x.requires_grad for x in inputs[:2]], inputs[4:6], inputs.hidden.dtype


def _scale_gradients(saved: tuple[Any, ...], d_total: Tensor, *_: None) -> list[Tensor | None]:
    gradients, needed, computed, dtype = saved
    check_computed("linear_cross_entropy", needed, computed)
    factor = d_total / _gradient_scale(dtype)
    return [
        torch.mul(gradient, factor, out=torch.empty_like(gradient, dtype=dtype)) if is_needed else None
        for gradient, is_needed in zip(gradients, needed, strict=True)
    ]


# Registered, because a compiler that saw the loop would unroll it, and could hold all its chunks at once.
linear_cross_entropy = define_op(
    "linear_cross_entropy", check=checks.check_linear_cross_entropy, cast=checks.cast_linear_cross_entropy,
    plan=_plan_in_chunks, fake=_new_sums, save=_save_gradients, backward=_scale_gradients,
    remedy="cross_entropy on all logits, or a model's return_logits=True", precompile=True,
)  # fmt: skip
