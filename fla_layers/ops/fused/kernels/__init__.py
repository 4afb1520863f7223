"""The fused ops in Triton, in float32 arithmetic. Each `bind_x` plans for a layout, and returns what computes."""

from fla_layers.ops.fused.kernels.activation import bind_activation, bind_activation_backward
from fla_layers.ops.fused.kernels.append import bind_append
from fla_layers.ops.fused.kernels.checksum import checksums
from fla_layers.ops.fused.kernels.convolution import bind_convolution, bind_convolution_backward
from fla_layers.ops.fused.kernels.gates import bind_step_gates, bind_step_gates_backward
from fla_layers.ops.fused.kernels.losses import bind_cross_entropy, bind_cross_entropy_backward, losses_leaving_gradient
from fla_layers.ops.fused.kernels.low_rank import bind_low_rank_decay, bind_low_rank_decay_backward
from fla_layers.ops.fused.kernels.pointwise import bind_log_decay, bind_log_decay_backward
from fla_layers.ops.fused.kernels.rotary import bind_normed_rotary, bind_normed_rotary_backward

__all__ = [
    "bind_activation", "bind_activation_backward", "bind_append", "bind_convolution", "bind_convolution_backward",
    "bind_cross_entropy", "bind_cross_entropy_backward", "bind_log_decay", "bind_log_decay_backward",
    "bind_low_rank_decay", "bind_low_rank_decay_backward", "bind_normed_rotary", "bind_normed_rotary_backward",
    "bind_step_gates", "bind_step_gates_backward", "checksums", "losses_leaving_gradient",
]  # fmt: skip
