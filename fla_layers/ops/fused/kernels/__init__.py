"""The fused ops in Triton. All tensors are contiguous, and all arithmetic is in float32."""

from fla_layers.ops.fused.kernels.append import append_token
from fla_layers.ops.fused.kernels.convolution import convolve, convolve_backward
from fla_layers.ops.fused.kernels.losses import (
    cross_entropy,
    cross_entropy_backward,
    losses_and_lse,
    losses_leaving_gradient,
)
from fla_layers.ops.fused.kernels.norm import rms_norm, rms_norm_backward
from fla_layers.ops.fused.kernels.pointwise import log_decay, log_decay_backward, swiglu, swiglu_backward
from fla_layers.ops.fused.kernels.projections import project_few_rows, suits_one_launch

__all__ = [
    "append_token",
    "convolve",
    "convolve_backward",
    "cross_entropy",
    "cross_entropy_backward",
    "log_decay",
    "log_decay_backward",
    "losses_and_lse",
    "losses_leaving_gradient",
    "project_few_rows",
    "rms_norm",
    "rms_norm_backward",
    "suits_one_launch",
    "swiglu",
    "swiglu_backward",
]
