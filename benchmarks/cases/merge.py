"""Merging bfloat16 states in base 2, against FlashInfer. Shapes are tokens, states, heads, D."""

from functools import partial

import torch
from torch import Tensor

from benchmarks.case import Contest, OpCase, shape_name
from benchmarks.ops import op_suite
from fla_layers.ops import merge_state, merge_state_in_place, merge_states


def random_state(shape: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16), 3 * torch.randn(shape[:-1], device="cuda")


def stack_contest(shape: tuple[int, ...]) -> Contest:
    v, s = random_state(shape)

    def peer() -> tuple[Tensor, Tensor]:
        import flashinfer

        return flashinfer.merge_states(v, s)

    return Contest(lambda: merge_states(v, s, base=2), peer, (v.nbytes + s.nbytes) * (shape[1] + 1) // shape[1])


def pair_contest(shape: tuple[int, ...]) -> Contest:
    tensors = (*random_state(shape), *random_state(shape))

    def peer() -> tuple[Tensor, Tensor]:
        import flashinfer

        return flashinfer.merge_state(*tensors)

    return Contest(lambda: merge_state(*tensors, base=2), peer, 3 * (tensors[0].nbytes + tensors[1].nbytes))


def in_place_contest(shape: tuple[int, ...]) -> Contest:
    start, other = random_state(shape), random_state(shape)
    our_state, peer_state = ((start[0].clone(), start[1].clone()) for _ in range(2))
    mask = torch.arange(shape[0], device="cuda") % 4 > 0

    def ours() -> tuple[Tensor, Tensor]:
        merge_state_in_place(*our_state, *other, mask, base=2)
        return our_state

    def peer() -> tuple[Tensor, Tensor]:
        import flashinfer

        flashinfer.merge_state_in_place(*peer_state, *other, mask)
        return peer_state

    return Contest(ours, peer, 3 * (start[0].nbytes + start[1].nbytes) * 3 // 4)


CASES = [
    *(
        OpCase(shape_name(shape), "merge_states", "FlashInfer", partial(stack_contest, shape))
        for shape in [(16384, 2, 32, 128), (4096, 8, 32, 128), (64, 64, 32, 128)]
    ),
    OpCase("16384x2x32x128", "merge_state", "FlashInfer", partial(pair_contest, (16384, 32, 128))),
    OpCase("16384x2x32x128", "in place, 3 of 4 rows", "FlashInfer", partial(in_place_contest, (16384, 32, 128))),
]
SUITES = {"merge": op_suite(CASES, "flashinfer")}
