"""Launches every fused kernel in each tiling, on CPU tensors, for a build without the card."""

import torch

from fla_layers.ops import fused
from fla_layers.runtime.records import tensors_of


def launch_fused(dtype):
    def new(*shape):
        return torch.empty(shape, dtype=dtype, requires_grad=True)

    def run(op, *arguments, **options):
        results = [y for y in tensors_of([op(*arguments, **options, backend="triton")]) if y.requires_grad]
        if results:
            torch.autograd.backward(results, [y.detach() for y in results])

    infer, x, out_weight = torch.no_grad()(run), new(1, 64, 8192), new(1, 8192)
    for clamp_min in (None, -1.0):
        run(fused.log_decay, x, 16.0, clamp_min)
    run(lambda backend: fused.low_rank_decay(new(64, 32), new(512, 32), new(512), 16.0, -1.0, backend))
    run(fused.rms_norm_linears, x, new(8192), [out_weight], addend=x)
    run(fused.step_gates, x, new(64), new(8192), new(1, 64, 64))
    run(fused.swiglu, x, x, out_weight)
    for size, gate in ((256, x), (1024, None), (8192, x)):
        run(fused.gated_rms_norm, x, gate, new(size), out_weight, head_size=size)
    angles = new(1, 64, 64).detach()
    run(fused.normed_rotary, x.view(1, 64, 16, 512), new(256), angles, angles, eps=1e-6)
    for rows in (1, 64) if dtype.itemsize == 2 else ():
        infer(fused.rms_norm_linears, x[0, :rows], None, [x[0], x[0, :16]])

    taps = new(8192, 1, 4), new(8192), new(2, 3, 8192)
    boundaries, lengths = torch.tensor([0, 7, 64]), torch.tensor([1, 1])
    infer(fused.short_convolution, x, *taps, True, cu_seqlens=boundaries, lengths=lengths)
    infer(fused.short_convolution, x[0, :2, None], *taps, True, lengths=lengths)
    run(fused.short_convolution, x, *taps, True, cu_seqlens=boundaries, lengths=lengths)

    infer(fused.append_token, x[0], x[0], lengths, x[0, :2], x[0, :2], lengths.bool())
    infer(fused.checksums, [x])
    run(fused.cross_entropy, new(2, 32000), lengths)
