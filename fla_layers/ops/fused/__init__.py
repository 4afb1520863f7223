from fla_layers.ops.fused.api import (
    append_token,
    cross_entropy,
    gated_rms_norm,
    linear_cross_entropy,
    log_decay,
    rms_norm_linears,
    short_convolution,
    swiglu,
)
from fla_layers.ops.fused.records import IGNORED

__all__ = [
    "IGNORED",
    "append_token",
    "cross_entropy",
    "gated_rms_norm",
    "linear_cross_entropy",
    "log_decay",
    "rms_norm_linears",
    "short_convolution",
    "swiglu",
]
