from fla_layers.ops.fused.activations import gated_rms_norm, log_decay, rms_norm_linears, swiglu
from fla_layers.ops.fused.convolution import short_convolution
from fla_layers.ops.fused.losses import cross_entropy, linear_cross_entropy

__all__ = [
    "cross_entropy",
    "gated_rms_norm",
    "linear_cross_entropy",
    "log_decay",
    "rms_norm_linears",
    "short_convolution",
    "swiglu",
]
