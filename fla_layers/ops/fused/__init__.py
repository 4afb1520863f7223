from fla_layers.ops.fused.api import (
    append_token,
    checksums,
    convolution_step,
    cross_entropy,
    gated_rms_norm,
    linear_cross_entropy,
    linears,
    log_decay,
    low_rank_decay,
    normed_rotary,
    rms_norm_linears,
    short_convolution,
    step_gates,
    swiglu,
)
from fla_layers.ops.fused.checks import check_gate_activation
from fla_layers.ops.fused.records import IGNORED, MOST_RANK

__all__ = [
    "IGNORED",
    "MOST_RANK",
    "append_token",
    "check_gate_activation",
    "checksums",
    "convolution_step",
    "cross_entropy",
    "gated_rms_norm",
    "linear_cross_entropy",
    "linears",
    "log_decay",
    "low_rank_decay",
    "normed_rotary",
    "rms_norm_linears",
    "short_convolution",
    "step_gates",
    "swiglu",
]
