"""The steps between a block's matrix products, each in one pass over memory, and the language-model loss."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from fla_layers.ops.fused import plan
from fla_layers.ops.fused.records import (
    MOST_RANK,
    Activation,
    Append,
    Convolution,
    CrossEntropy,
    LinearCrossEntropy,
    LogDecay,
    LowRankDecay,
    NormedRotary,
    StepGates,
)
from fla_layers.runtime.backend import Backend, autocast_dtype, backend_module, needs_gradient


def log_decay(
    logits: Tensor, normalizer: float = 16, clamp_min: float | None = None, *, backend: Backend = "auto"
) -> Tensor:
    """GLA's gate, the `g` of `chunk_gla`: `logsigmoid(logits) / normalizer`, in the shape and dtype of `logits`.

    Without `clamp_min`, the backward pass may read the result, so do not change that in place.

    Args:
        normalizer: A positive number. The larger it is, the slower the state forgets.
        clamp_min: The least result, or None for no limit. Logits that are clamped get a zero gradient.
    """
    return plan.log_decay(LogDecay(logits, normalizer, clamp_min, backend))


def low_rank_decay(
    x: Tensor, weight: Tensor, bias: Tensor | None, normalizer: float, clamp_min: float | None, backend: Backend
) -> Tensor:
    """`log_decay(linear(x, weight, bias))`. If `x` is narrow and in half precision, the logits never reach memory."""
    if x.shape[-1] <= MOST_RANK and x.dtype.itemsize == 2 and weight.numel() and autocast_dtype(weight) == x.dtype:
        return plan.low_rank_decay(LowRankDecay(x, weight, bias, normalizer, clamp_min, backend))
    return log_decay(F.linear(x, weight, bias), normalizer, clamp_min, backend=backend)


def step_gates(
    logits: Tensor,
    A_log: Tensor,
    dt_bias: Tensor,
    beta_logits: Tensor | None = None,
    mask: Tensor | None = None,
    *,
    beta_max: float = 1.0,
    lower_bound: float | None = None,
    dt_limit: tuple[float, float] | None = None,
    backend: Backend = "auto",
) -> tuple[Tensor, Tensor]:
    """The log decay `-exp(A_log) * dt` for the step `dt = softplus(logits + dt_bias)`, and how much a token writes.

    Args:
        logits, dt_bias: [B, T, C] and [C], with the channels of the heads side by side.
        A_log: [H].
        beta_logits: [B, T, H]. A token writes `beta_max * sigmoid(beta_logits)`, or without them `dt`.
        mask: [B, T] booleans. Both results are zero where it is false.
        lower_bound: Makes the log decay `lower_bound * sigmoid(exp(A_log) * (logits + dt_bias))`.
        dt_limit: The least and the greatest `dt`.

    Returns:
        The log decay, and beta or `dt`. All are computed in float32 (float64 if `logits` are), and only `dt` is then
        rounded to the dtype of `logits`.
    """
    low, high = dt_limit or (None, None)
    tensors = logits, A_log, dt_bias, beta_logits, mask
    return plan.step_gates(StepGates(*tensors, beta_max, lower_bound, low, high, backend))


def swiglu(
    gate: Tensor, up: Tensor, out_weight: Tensor | None = None, *, activation: str = "silu", backend: Backend = "auto"
) -> Tensor:
    """`silu(gate) * up`, for two tensors [..., C]. `activation` may be "sigmoid" too.

    With `out_weight` [out, C], the result goes through that linear map, and is not kept for the backward pass.
    """
    matrices = [] if out_weight is None else [out_weight]
    return plan.swiglu(Activation(up, gate, None, matrices, None, None, backend, activation))[0]


def gated_rms_norm(
    x: Tensor,
    gate: Tensor | None,
    weight: Tensor | None = None,
    out_weight: Tensor | None = None,
    *,
    head_size: int | None = None,
    eps: float = 1e-5,
    activation: str = "silu",
    zero_centered: bool = False,
    backend: Backend = "auto",
) -> Tensor:
    """The RMS norm of each head of `x`, times `weight` and `activation(gate)`.

    Args:
        x, gate: [..., C], with the heads side by side. None leaves the gate out.
        weight: [head_size], the same for all heads.
        out_weight: [out, C]. The result goes through this linear map, and is not kept for the backward pass.
        head_size: A divisor of C. None means C.
        activation: "silu" or "sigmoid".
        zero_centered: The gain is one plus `weight`, a sum that is not rounded to half precision.
    """
    matrices = [] if out_weight is None else [out_weight]
    inputs = Activation(x, gate, weight, matrices, head_size, float(eps), backend, activation, bool(zero_centered))
    return plan.gated_rms_norm(inputs)[0]


def rms_norm_linears(
    x: Tensor,
    weight: Tensor | None,
    matrices: Sequence[Tensor],
    *,
    eps: float = 1e-5,
    addend: Tensor | None = None,
    residual: bool = False,
    backend: Backend = "auto",
) -> tuple[Tensor, ...]:
    """`linear(rms_norm(x) * weight, matrix)` for each matrix. The kernels keep no norm for the backward pass.

    Args:
        x: [..., C], normalised over all of C.
        weight: [C], or None for ones.
        matrices: One or more, each [out, C] in x's dtype; autocast gives them its own.
        eps: Added to the mean square, under the root.
        addend: [..., C], added to `x` first, as at a residual connection. The sum has x's dtype.
        residual: Also return `x`, for a connection around the products. Its two gradients then meet in the kernel.

    Returns:
        One [..., out] tensor for each matrix. With `addend` the sum follows, or with `residual` `x`. Do not change
        that in place.
    """
    if not (matrices := list(matrices)):
        raise ValueError("matrices is empty, expected at least one")
    returns_x = bool(residual) or addend is not None
    return plan.rms_norm_linears(
        Activation(x, None, weight, matrices, None, float(eps), backend, "silu", False, returns_x, addend)
    )


def linears(x: Tensor, matrices: Sequence[Tensor], *, backend: Backend = "auto") -> tuple[Tensor, ...]:
    """`linear(x, matrix)` for each matrix: one launch for a few rows, and no separate sum of the gradients of `x`."""
    if needs_gradient(x) and not needs_gradient(*matrices):  # the op would keep `x`, which nothing needs
        return tuple([F.linear(x, matrix) for matrix in matrices])
    return plan.linears(Activation(x, None, None, list(matrices), None, None, backend))


def normed_rotary(
    x: Tensor, weight: Tensor, cos: Tensor, sin: Tensor, *, eps: float, zero_centered: bool = False,
    backend: Backend = "auto",
) -> tuple[Tensor, Tensor | None]:  # fmt: skip
    """The RMS norm of each head as in `gated_rms_norm`, with its first R channels then rotated in two halves.

    Args:
        x, weight: [B, T, H, D] and [D]. Or `x` is [B, T, H, 2 D], with a gate after each head.
        cos, sin: [B, T, R]. They get no gradient.

    Returns:
        The heads, and the gates or None, each [B, T, H, D] in x's dtype.
    """
    return plan.normed_rotary(NormedRotary(x, weight, cos, sin, float(eps), bool(zero_centered), backend))


def short_convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    history: Tensor | None = None,
    output_history: bool = False,
    *,
    cu_seqlens: Tensor | None = None,
    lengths: Tensor | None = None,
    backend: Backend = "auto",
) -> tuple[Tensor, Tensor | None]:
    """Filters each channel over the last W tokens of the same sequence, then applies SiLU.

    Args:
        x: [B, T, C].
        weight, bias: [C, 1, W] and [C], as a depthwise `nn.Conv1d` holds them. The last tap is the current token's.
        history: [N, W - 1, C], the inputs before each sequence; zeros by default. It is not modified.
        output_history: Also return the history that continues each sequence.
        cu_seqlens: [N + 1] boundaries from 0 to T, for sequences packed into batch size 1.
        lengths: [N], how many tokens of each sequence the next history follows, where the rest is padding.

    Returns:
        The output [B, T, C], and the next history or None, both in x's dtype.
    """
    return plan.convolution(Convolution(x, weight, bias, history, cu_seqlens, lengths, bool(output_history), backend))


def convolution_step(
    x: Tensor, weight: Tensor, bias: Tensor | None, history: Tensor, lengths: Tensor | None, backend: Backend
) -> tuple[Tensor, Tensor | None]:
    """`short_convolution` of [B, 1, C] without gradients. The next history may be `history` itself, overwritten."""
    return plan.convolution(Convolution(x, weight, bias, history, None, lengths, True, backend, may_overwrite=True))


def cross_entropy(logits: Tensor, labels: Tensor, *, backend: Backend = "auto") -> Tensor:
    """The loss of each token, in float32 (float64 if `logits` are). The kernels make no float32 copy of `logits`.

    Args:
        logits: [..., vocabulary].
        labels: [...]. The loss is 0 where they are -100; for any other outside the vocabulary, the kernels give NaN.
    """
    return plan.cross_entropy(CrossEntropy(logits, labels, backend))[0]


def linear_cross_entropy(
    hidden: Tensor, weight: Tensor, labels: Tensor, *, chunk_size: int | None = None, backend: Backend = "auto"
) -> Tensor:
    """`cross_entropy(linear(hidden, weight), labels).sum()`, with the logits of only `chunk_size` tokens at a time.

    The gradients are computed at once, while each chunk's logits are at hand, so no matrix product runs twice.

    Args:
        hidden, weight: [..., D] and [vocabulary, D], in one dtype; autocast gives them its own.
        chunk_size: None means as many tokens as make 2^27 logits on a GPU and 2^24 elsewhere, but at least 256,
            and on a GPU at least 2,048.
    """
    wanted = needs_gradient(hidden), needs_gradient(weight)
    return plan.linear_cross_entropy(LinearCrossEntropy(hidden, weight, labels, chunk_size, *wanted, backend))[0]


def append_token(
    keys: Tensor, values: Tensor, used: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, backend: Backend
) -> None:
    """Writes each row's `k` and `v` after the `used` slots of its room, and counts them unless `mask` is False there.

    Args:
        keys, values: [rows * capacity, Hkv, K or V], contiguous.
        used, mask: [rows].
        k, v: [rows, Hkv, K or V].
    """
    plan.append_token(Append(keys, values, used, k, v, mask, backend))


def checksums(tensors: Sequence[Tensor], backend: Backend = "auto") -> Tensor:
    """An int64 for each of some tensors on one device. It sums the bits, so that no change is rounded away.

    Each word of 8 bytes has an odd, pseudo-random weight, so values that change places show too. Its upper half counts
    in its lower one as well, or two changes of sign would cancel.
    """

    def in_words(x: Tensor) -> Tensor:
        if x.is_contiguous() and x.nbytes and not (x.nbytes % 8 or x.data_ptr() % 8):
            return x
        flat = x.detach().as_subclass(Tensor).flatten()
        return torch.cat([flat, flat.new_zeros((8 - flat.nbytes % 8) // flat.itemsize)])

    path = backend_module(__package__, backend, torch.empty(1, dtype=torch.float32, device=tensors[0].device))
    return path.checksums([in_words(x) for x in tensors])
