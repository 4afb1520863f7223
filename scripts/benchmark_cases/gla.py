"""Gated linear attention against fla on the GPU, and against a token loop on the CPU. Shapes are B, T, H, K, V."""

import random
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fla_layers.ops import chunk_gla, fused_recurrent_gla
from scripts.benchmark_cases.case import Case, Contest, shape_name

Shape = tuple[int, int, int, int, int]
Op = Callable[..., tuple[Tensor, Any]]


def fla_chunk(*tensors: Tensor, **options: Any) -> tuple[Tensor, Any]:
    from fla.ops.gla import chunk_gla

    return chunk_gla(*tensors, **options)


def fla_recurrent(*tensors: Tensor, **options: Any) -> tuple[Tensor, Any]:
    from fla.ops.gla import fused_recurrent_gla

    return fused_recurrent_gla(*tensors, **options)


def token_loop(q: Tensor, k: Tensor, v: Tensor, g: Tensor) -> tuple[Tensor, None]:
    state = q.new_zeros(q.shape[0], *q.shape[2:], v.shape[3])
    outputs = []
    for q_t, k_t, v_t, decay in zip(*(x.unbind(1) for x in (q * q.shape[3] ** -0.5, k, v, g.exp())), strict=True):
        state = decay[..., None] * state + k_t[..., None] * v_t[..., None, :]
        outputs.append((q_t[..., None, :] @ state)[..., 0, :])
    return torch.stack(outputs, 1), None


def random_inputs(shape: Shape, steepness: float, device: str, dtype: torch.dtype) -> list[Tensor]:
    key_size, value_size = shape[3:]
    q, k, v, logits = (
        torch.randn(*shape[:3], size, device=device, dtype=dtype) for size in (key_size, key_size, value_size, key_size)
    )
    return [q, k, v, F.logsigmoid(logits) * steepness]


def document_boundaries(tokens: int) -> Tensor:
    rng, boundaries = random.Random(0), [0]
    while boundaries[-1] < tokens:
        boundaries.append(min(boundaries[-1] + rng.randint(1, 4096), tokens))
    return torch.tensor(boundaries, device="cuda")


def chunk_contest(
    shape: Shape,
    backward: bool,
    *,
    steepness: float = 1 / 16,
    packed: bool = False,
    dtype: torch.dtype = torch.bfloat16,
    device: str = "cuda",
    peer: Op = fla_chunk,
) -> Contest:
    batch, time, heads, key_size, value_size = shape
    inputs = random_inputs((1, batch * time, *shape[2:]) if packed else shape, steepness, device, dtype)
    options = {"cu_seqlens": document_boundaries(batch * time)} if packed else {}
    d_output = torch.randn_like(inputs[2])

    def run(op: Op) -> list[Tensor]:
        leaves = [x.detach().requires_grad_(backward) for x in inputs]
        output, _ = op(*leaves, **options)
        return [output.detach(), *(torch.autograd.grad(output, leaves, d_output) if backward else ())]

    input_bytes = sum(x.nbytes for x in inputs)
    least_bytes = 3 * input_bytes + 2 * d_output.nbytes if backward else input_bytes + d_output.nbytes
    operations = batch * time * heads * (4 * key_size * value_size + 2 * 64 * (key_size + value_size))
    return Contest(partial(run, chunk_gla), partial(run, peer), least_bytes, operations * (3 if backward else 1))


def decode_contest(shape: Shape) -> Contest:
    inputs = random_inputs(shape, 1 / 16, "cuda", torch.bfloat16)
    state = torch.randn(shape[0], *shape[2:], device="cuda")

    def run(op: Op) -> tuple[Tensor, Tensor]:
        return op(*inputs, initial_state=state, output_final_state=True)

    return Contest(partial(run, fused_recurrent_gla), partial(run, fla_recurrent), 2 * state.nbytes)


def chunk_case(shape: Shape, backward: bool, label: str = "", peer_name: str = "fla", **options: Any) -> Case:
    work = "forward + backward" if backward else "forward"
    name = f"{shape_name(shape)} {label}".strip()
    return Case(name, work, peer_name, partial(chunk_contest, shape, backward, **options))


SHAPES = [
    (8, 2048, 4, 256, 512),
    (8, 2048, 4, 128, 256),
    (4, 4096, 16, 128, 128),
    (8, 4096, 16, 64, 64),
    (1, 65536, 4, 128, 256),
]
CHUNK_CASES = [chunk_case(shape, backward) for shape in SHAPES for backward in (True, False)]
VARIANT_CASES = [
    chunk_case(SHAPES[2], True, "steep", steepness=4),
    chunk_case(SHAPES[2], True, "packed", packed=True),
    chunk_case(SHAPES[2], True, "float16", dtype=torch.float16),
]
DECODE_CASES = [
    Case(shape_name(shape), "decode step", "fla", partial(decode_contest, shape))
    for shape in [(1, 1, 4, 256, 512), (64, 1, 4, 256, 512), (256, 1, 16, 128, 128)]
]
CPU_CASES = [
    chunk_case((2, 2048, 4, 64, 64), True, "", "token loop", dtype=torch.float32, device="cpu", peer=token_loop)
]
