"""Launches every fused kernel in each tiling, on CPU tensors, for a build without the card."""

import torch

from fla_layers.ops.fused import kernels


def launch_fused(dtype):
    x = torch.empty(1, 64, 8192, dtype=dtype)
    for clamp_min in (None, -1.0):
        kernels.log_decay_backward(x, kernels.log_decay(x, 16.0, clamp_min), 16.0, clamp_min)
    kernels.swiglu_backward(x, kernels.swiglu(x, x, dtype), x, x)
    for size, gate in ((256, x), (1024, None), (8192, x)):
        weight = torch.empty(size, dtype=dtype)
        kernels.rms_norm_backward(x, kernels.rms_norm(x, gate, weight, size, 1e-6, dtype), x, gate, weight, size, 1e-6)
    for rows in (1, 64) if dtype.itemsize == 2 else ():
        kernels.project_few_rows(x[0, :rows], [x[0], x[0, :16]])

    weight, bias, history = (torch.empty(shape, dtype=dtype) for shape in ((8192, 1, 4), (8192,), (2, 3, 8192)))
    boundaries, lengths = torch.tensor([0, 7, 64]), torch.tensor([1, 1])
    kernels.convolve(x, weight, bias, history, boundaries, lengths, history)
    kernels.convolve(x[0, :2, None], weight, bias, history, None, lengths, history)
    kernels.convolve_backward(x, x, weight, bias, history, boundaries)

    kernels.append_token(x[0], x[0], lengths, x[0, :2], x[0, :2], lengths.bool())
    kernels.losses_leaving_gradient(torch.empty(2, 32000, dtype=dtype), lengths, 1.0)
