"""The language-model loss, from logits or from the hidden states before them."""

from typing import Any

import torch
from torch import Tensor

from fla_layers.ops.fused import pytorch
from fla_layers.ops.fused.route import check_backward, check_floats, kernels, needs_gradient, runs_kernels
from fla_layers.runtime.backend import Backend, accumulator_dtype, chosen_path, follow_autocast
from fla_layers.runtime.checks import INDEX_DTYPES, check_device, check_dtype, check_integers, check_shape
from fla_layers.runtime.derivatives import check_computed, register_op


def cross_entropy(logits: Tensor, labels: Tensor, *, backend: Backend = "auto") -> Tensor:
    """The loss of each token, in float32 (float64 if `logits` are). The kernels make no float32 copy of `logits`.

    Args:
        logits: [..., vocabulary].
        labels: [...]. The loss is 0 where they are -100; for any other outside the vocabulary, the kernels give NaN.
    """
    check_floats(backend, logits=logits)
    rows, flat_labels = _as_rows("logits", logits, labels)
    if runs_kernels(backend, logits):
        return _CrossEntropy.apply(rows.contiguous(), flat_labels).view(labels.shape)
    return pytorch.cross_entropy(rows, flat_labels).view(labels.shape)


def linear_cross_entropy(
    hidden: Tensor, weight: Tensor, labels: Tensor, *, chunk_size: int | None = None, backend: Backend = "auto"
) -> Tensor:
    """`cross_entropy(linear(hidden, weight), labels).sum()`, with the logits of only `chunk_size` tokens at a time.

    The gradients are computed at once, while each chunk's logits are at hand, so no matrix product runs twice.

    Args:
        hidden, weight: [..., D] and [vocabulary, D], in one dtype; autocast gives them its own.
        chunk_size: None means as many tokens as make 2^27 logits on a GPU and 2^24 elsewhere, but at least 256.
    """
    check_floats(backend, hidden=hidden, weight=weight)
    rows, labels = _as_rows("hidden", follow_autocast(hidden), labels)
    check_shape("weight", weight, vocabulary=None, hidden_size=rows.shape[1])
    weight = follow_autocast(weight)
    if weight.dtype != rows.dtype:
        raise TypeError(f"hidden and weight have dtypes {rows.dtype} and {weight.dtype}, expected one dtype")
    if chunk_size is not None:
        check_integers(1, chunk_size=chunk_size)
    return _in_chunks(rows, weight, labels, chunk_size, needs_gradient(rows), needs_gradient(weight), backend)[0]


def _as_rows(name: str, x: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    check_dtype("labels", labels, INDEX_DTYPES)
    check_device("labels", labels, x.device)
    if x.ndim == 0 or labels.shape != x.shape[:-1]:
        raise ValueError(
            f"labels has shape {list(labels.shape)}, expected all but the last of {name}'s {list(x.shape)}"
        )
    return x.reshape(labels.numel(), x.shape[-1]), labels.long().flatten().contiguous()


class _CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, labels: Tensor) -> Tensor:
        losses, lse = kernels().losses_and_lse(logits, labels)
        ctx.save_for_backward(logits, labels, lse)
        return losses

    @staticmethod
    def backward(ctx: Any, d_losses: Tensor) -> tuple[Tensor | None, ...]:
        check_backward(d_losses)
        return kernels().cross_entropy_backward(d_losses.contiguous(), *ctx.saved_tensors), None


def _gradient_scale(dtype: torch.dtype) -> float:
    """A loss scale comes only with the backward pass, too late to keep small probabilities within float16's range."""
    return 2.0**14 if dtype == torch.float16 else 1.0


def _product(a: Tensor, b: Tensor) -> Tensor:
    """Scaled gradients would overflow a float16 result."""
    if a.dtype != torch.float16:
        return a @ b
    return torch.mm(a, b, out_dtype=torch.float32) if a.is_cuda and not torch.version.hip else a.float() @ b.float()


def _new_results(hidden: Tensor, weight: Tensor, for_hidden: bool, for_weight: bool) -> tuple[Tensor, Tensor, Tensor]:
    dtype = accumulator_dtype(hidden.dtype)
    return (
        hidden.new_zeros((), dtype=dtype),
        hidden.new_empty(hidden.shape if for_hidden else 0, dtype=dtype),
        weight.new_zeros(weight.shape if for_weight else 0, dtype=dtype),
    )


# Registered, because a compiler that saw the loop would unroll it, and could hold all its chunks at once.
@register_op("linear_cross_entropy")
def _in_chunks(
    hidden: Tensor, weight: Tensor, labels: Tensor, size: int | None, for_hidden: bool, for_weight: bool, backend: str
) -> tuple[Tensor, Tensor, Tensor]:
    """The summed loss, and those of its gradients that are asked for, times `_gradient_scale`."""
    size = size or 256 * max((2**27 if hidden.is_cuda else 2**24) // max(256 * len(weight), 1), 1)
    total, d_hidden, d_weight = _new_results(hidden, weight, for_hidden, for_weight)
    room = hidden.new_empty(min(size, len(hidden)), len(weight))
    with chosen_path("fused", backend, hidden, weight) as path, torch.autocast(hidden.device.type, enabled=False):
        for start in range(0, len(hidden), size):
            chunk, targets = hidden[start : start + size], labels[start : start + size]
            logits = torch.mm(chunk, weight.T, out=room[: len(chunk)])
            if not (for_hidden or for_weight):
                total += path.cross_entropy(logits, targets).sum()
                continue
            total += path.losses_leaving_gradient(logits, targets, _gradient_scale(hidden.dtype)).sum()
            if for_hidden:
                d_hidden[start : start + size] = _product(logits, weight)
            if for_weight:
                d_weight += _product(logits.T, chunk)
    return total, d_hidden, d_weight


@_in_chunks.register_fake
def _(
    hidden: Tensor, weight: Tensor, labels: Tensor, size: int | None, for_hidden: bool, for_weight: bool, backend: str
) -> tuple[Tensor, Tensor, Tensor]:
    return _new_results(hidden, weight, for_hidden, for_weight)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.dtype, ctx.computed = inputs[0].dtype, inputs[4:6]
    ctx.save_for_backward(*output[1:])
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, d_total: Tensor, *_: None) -> tuple[Tensor | None, ...]:
    check_backward(d_total, remedy="cross_entropy on all logits, or a model's return_logits=True")
    check_computed("linear_cross_entropy", ctx.needs_input_grad, ctx.computed)
    factor = d_total / _gradient_scale(ctx.dtype)
    d_inputs = [
        torch.mul(gradient, factor, out=torch.empty_like(gradient, dtype=ctx.dtype)) if needed else None
        for gradient, needed in zip(ctx.saved_tensors, ctx.needs_input_grad, strict=False)
    ]
    return *d_inputs, *[None] * 5


_in_chunks.register_autograd(_backward, setup_context=_save)
