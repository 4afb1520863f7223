"""Every recurrence for ONNX, which has none of our ops: a scan over the tokens, which serves any length."""

import torch
from torch import Tensor

from fla_layers.ops.recurrence.records import NORM_EPS, Inputs
from fla_layers.runtime.backend import accumulator_dtype


def forward(inputs: Inputs) -> tuple[Tensor, Tensor]:
    # Not `scan`, whose Dynamo cache would give this graph the fixed sizes of one exported earlier.
    from torch._higher_order_ops.scan import scan_op
    from torch.fx.experimental.symbolic_shapes import statically_known_true  # which is slow to import

    if inputs.cu_seqlens is not None:
        raise NotImplementedError("packed sequences came to an ONNX export, expected padded rows and a mask")
    dtype = accumulator_dtype(inputs.q.dtype)
    q, k = (_for_value_heads(x.to(dtype), inputs) for x in (inputs.q, inputs.k))
    tokens = [q * inputs.output_scale, k, inputs.v.to(dtype), inputs.g.to(dtype).exp()]
    if inputs.beta is not None:
        tokens.append(inputs.beta.to(dtype)[..., None])
    state = inputs.initial_state
    state = q.new_zeros(inputs.states_shape(q.shape[0])) if state is None else state
    if statically_known_true(q.shape[1] == 1):
        state, output = _step(state, *(x[:, 0] for x in tokens))
        return output[:, None].to(inputs.v.dtype), state
    # ONNX has no gradients, and the scan would trace its backward pass.
    state, outputs = scan_op(_step, [state.detach().contiguous()], [x.detach().transpose(0, 1) for x in tokens], ())
    return outputs.transpose(0, 1).to(inputs.v.dtype).contiguous(), state


def _step(state: Tensor, *token: Tensor) -> list[Tensor]:
    q, k, v, decay, *beta = (x[:, :, None] for x in token)
    state = state * decay.mT
    state = state + k.mT * (beta[0] * (v - k @ state) if beta else v)
    return [state, (q @ state)[:, :, 0]]


def _for_value_heads(x: Tensor, inputs: Inputs) -> Tensor:
    x = x * torch.rsqrt(x.square().sum(3, keepdim=True) + NORM_EPS) if inputs.normalize else x
    return x[:, :, :, None].expand(-1, -1, -1, inputs.group_size, -1).flatten(2, 3)
