"""The states at the cuts between the segments of long sequences.

A first sweep leaves at each cut what the segment before it wrote, and that segment's transition: a K x K matrix, or
without the delta rule one decay. A sequence's first cut then has its true state, and this kernel passes it on.
"""

from collections.abc import Callable

import torch
import triton
import triton.language as tl
from torch import Tensor

from fla_layers.ops.delta.tiles import choose_tiles
from fla_layers.ops.recurrence.launches import chunk_launch
from fla_layers.ops.recurrence.records import Inputs
from fla_layers.runtime.gpu import ceil_div
from fla_layers.runtime.launch import Launch, allocator
from fla_layers.runtime.locate import locate_sequence


def bind_fold(
    inputs: Inputs, segment_size: int, reverse: bool, transpose: bool
) -> tuple[Callable[[], Tensor], Callable[[], Tensor], Launch]:
    """The allocators of the cuts' states and transitions, and the launch.

    With `transpose`, a fold in reverse takes the transitions that a forward sweep left.
    """
    (batch, time, heads, value_size), key_size, device = inputs.v.shape, inputs.q.shape[3], inputs.q.device
    tile, is_delta, cuts = choose_tiles(inputs).fold, inputs.beta is not None, batch * time // segment_size
    new_states = allocator(inputs.states_shape(cuts), torch.float32, device)
    new_transitions = allocator((cuts, heads, key_size**2 if is_delta else 1), torch.float32, device)
    launch = chunk_launch(
        fold_kernel, inputs.sequences.size * heads * ceil_div(value_size, tile.values), inputs, tile,
        segment_size=segment_size, V=value_size, BV=tile.values, IS_DELTA=is_delta, REVERSE=reverse,
        TRANSPOSE=transpose,
    )  # fmt: skip
    return new_states, new_transitions, launch


@triton.jit
def cut_at(token: tl.tensor, segment_size: tl.tensor, head: tl.tensor, H: tl.constexpr) -> tl.tensor:
    """A whole segment lies before each cut, so no two share a number, however many sequences there are."""
    return (token // segment_size - 1) * H + head


@triton.jit(do_not_specialize=["segment_size", "sequences", "length"])
def fold_kernel(
    states: tl.tensor, transitions: tl.tensor, boundaries: tl.tensor, segment_size: tl.tensor, sequences: tl.tensor,
    length: tl.tensor, H: tl.constexpr, K: tl.constexpr, V: tl.constexpr, BK: tl.constexpr, BV: tl.constexpr,
    IS_DELTA: tl.constexpr, REVERSE: tl.constexpr, TRANSPOSE: tl.constexpr, PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    """Tiles are [values, keys]. Few values then avoid Hopper's own matmul, which cannot transpose TF32."""
    VALUE_BLOCKS: tl.constexpr = (V + BV - 1) // BV
    program = tl.program_id(0)
    values, head = program % VALUE_BLOCKS * BV + tl.arange(0, BV)[:, None], program // VALUE_BLOCKS % H
    start, end = locate_sequence((program // (VALUE_BLOCKS * H)).to(tl.int64), boundaries, length)
    cuts = (tl.maximum(end - start - 1, 0) // segment_size).to(tl.int32)
    for step in range(1, cuts):
        cut = cut_at(start, segment_size, head, H) + (cuts - step if REVERSE else step + 1) * H
        before = states + (cut + (H if REVERSE else -H)) * K * V
        for first in range(0, K, BK):
            rows = first + tl.arange(0, BK)[None, :]
            inside = (rows < K) & (values < V)
            state = tl.load(states + cut * K * V + (rows * V + values), inside, 0.0)
            if IS_DELTA:
                for inner in tl.static_range(0, K, BK):
                    keys = inner + tl.arange(0, BK)
                    part = tl.load(before + (keys[None, :] * V + values), (keys[None, :] < K) & (values < V), 0.0)
                    # A forward sweep leaves a transition at the other end of the segment.
                    places = (H * K + keys[:, None]) * K + rows if TRANSPOSE else rows * K + keys[:, None]
                    is_held = (rows < K) & (keys[:, None] < K)
                    state = tl.dot(part, tl.load(transitions + cut * K * K + places, is_held, 0.0), state, PRECISION)
            else:
                state += tl.load(transitions + cut) * tl.load(before + (rows * V + values), inside, 0.0)
            tl.store(states + cut * K * V + (rows * V + values), state, inside)
        tl.debug_barrier()  # other threads read this state next
