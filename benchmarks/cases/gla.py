"""Gated linear attention against fla on the GPU, and against a token loop on the CPU. Shapes are B, T, H, K, V."""

import random
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.case import Contest, OpCase, shape_name
from benchmarks.cases.attention import causal_contest
from benchmarks.measure import DEVICE
from benchmarks.ops import op_suite
from fla_layers.ops import chunk_gla, fused_recurrent_gla

Shape = tuple[int, int, int, int, int]
Op = Callable[..., tuple[Tensor, Any]]

MILD, STEEP = 1 / 16, 4.0  # times logsigmoid(randn)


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


def steepen_channels(g: Tensor, share: float) -> None:
    """Makes a share of all heads' channels steep, and at least one. A trained layer had 0.2% of them."""
    channels = g.flatten(2)
    count = channels.shape[2]
    channels[..., random.Random(0).sample(range(count), max(round(share * count), 1))] *= STEEP / MILD


def document_boundaries(tokens: int) -> Tensor:
    rng, boundaries = random.Random(0), [0]
    while boundaries[-1] < tokens:
        boundaries.append(min(boundaries[-1] + rng.randint(1, 4096), tokens))
    return torch.tensor(boundaries, device=DEVICE)


def chunk_contest(
    shape: Shape,
    backward: bool,
    *,
    steepness: float = MILD,
    steep_share: float = 0.0,
    packed: bool = False,
    dtype: torch.dtype = torch.bfloat16,
    device: str = "cuda",
    peer: Op = fla_chunk,
) -> Contest:
    batch, time, heads, key_size, value_size = shape
    inputs = random_inputs((1, batch * time, *shape[2:]) if packed else shape, steepness, device, dtype)
    if steep_share:
        steepen_channels(inputs[3], steep_share)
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


def variant_contest(shape: Shape, backward: bool, **options: Any) -> Contest:
    return chunk_contest(shape, backward, **options)._replace(beside={"dense": chunk_contest(shape, backward).ours})


def length_contest(shape: Shape, backward: bool) -> Contest:
    flash = causal_contest(shape[:4], backward, "flash").peer
    return chunk_contest(shape, backward)._replace(beside={"flash attention": flash})


def decode_contest(shape: Shape, in_place: bool) -> Contest:
    """fla always writes a new state."""
    inputs = random_inputs(shape, MILD, "cuda", torch.bfloat16)
    state = torch.randn(shape[0], *shape[2:], device="cuda")

    def run(op: Op, state: Tensor, **options: bool) -> tuple[Tensor, Tensor]:
        return op(*inputs, initial_state=state, output_final_state=True, **options)

    ours = partial(run, fused_recurrent_gla, state.clone(), in_place=in_place)
    return Contest(ours, partial(run, fla_recurrent, state), 2 * state.nbytes)


def chunk_case(
    shape: Shape,
    backward: bool,
    label: str = "",
    peer_name: str = "fla",
    contest: Callable[..., Contest] = chunk_contest,
    **options: Any,
) -> OpCase:
    return OpCase(
        f"{shape_name(shape)} {label}".strip(),
        "forward + backward" if backward else "forward",
        peer_name,
        partial(contest, shape, backward, **options),
        tuned_like=tuple(shape_name(other) for other in SHAPES if other[2:] == shape[2:]),
        family=f"{shape_name(shape[2:])} {'dense' if label in ('', 'steep', 'mixed') else label}",
    )


def length_case(length: int) -> OpCase:
    """Few rows favour other tiles than many do, so fla also gets its winners on the one long row to choose from."""
    case = chunk_case((SHAPES[4][1] // length, length, *SHAPES[2][2:]), True, contest=length_contest)
    return replace(case, tuned_like=(*case.tuned_like, shape_name(SHAPES[4])), family="lengths")


SHAPES: list[Shape] = [
    (8, 2048, 4, 256, 512),
    (8, 2048, 4, 128, 256),
    (4, 4096, 16, 128, 128),
    (8, 4096, 16, 64, 64),
    (1, 65536, 4, 128, 256),
]
CHUNK_CASES = [chunk_case(shape, backward) for shape in SHAPES for backward in (True, False)]
RAGGED_CASES = [chunk_case((b, t - 37, h, k, v), backward) for b, t, h, k, v in SHAPES for backward in (True, False)]
VARIANTS: dict[str, dict[str, Any]] = {
    "packed": {"packed": True},
    "steep": {"steepness": STEEP},
    "mixed": {"steep_share": 0.002},
}
VARIANT_CASES = [
    *(
        chunk_case(shape, backward, label, contest=variant_contest, **options)
        for label, options in VARIANTS.items()
        for shape in SHAPES
        for backward in (True, False)
    ),
    chunk_case(SHAPES[2], True, "float16", contest=variant_contest, dtype=torch.float16),
]
LENGTH_CASES = [length_case(2**power) for power in range(9, 17)]
DECODE_CASES = [
    OpCase(shape_name(shape), work, "fla", partial(decode_contest, shape, in_place), family="decode")
    for shape in [(1, 1, 4, 256, 512), (64, 1, 4, 256, 512), (256, 1, 16, 128, 128)]
    for work, in_place in [("decode step in place", True), ("decode step", False)]
]
CPU_CASES = [
    chunk_case((2, 2048, 4, 64, 64), True, "", "token loop", dtype=torch.float32, device="cpu", peer=token_loop)
]
SUITES = {
    "gla": op_suite(CHUNK_CASES, "fla"),
    "gla-ragged": op_suite(RAGGED_CASES, "fla"),
    "gla-variants": op_suite(VARIANT_CASES, "fla"),
    "gla-length": op_suite(LENGTH_CASES, "fla"),
    "gla-decode": op_suite(DECODE_CASES, "fla"),
    "gla-cpu": op_suite(CPU_CASES, device="cpu"),
}
