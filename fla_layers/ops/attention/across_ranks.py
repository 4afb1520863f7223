"""Causal softmax attention over sequences of which each rank holds a slice.

In round d, each rank sends its keys and values d ranks ahead, as far as queries there see them. The receiver attends
over them and merges. It keeps none: the backward pass repeats the rounds, and sends the gradients home.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.nn import functional as F

from fla_layers.ops.attention.checks import checked_qkv, checked_window
from fla_layers.ops.attention.plan import attend_unchecked, attention_backward
from fla_layers.ops.attention.records import AttentionLevel, Backward, Inputs, Results
from fla_layers.ops.merge import merge_state
from fla_layers.runtime.backend import Backend, accumulator_dtype
from fla_layers.runtime.collectives import not_compiled, start_all_to_all
from fla_layers.runtime.derivatives import first_order_only, refuse_transforms
from fla_layers.runtime.sequences import boundaries_of, ranges, to_device


class _Round(NamedTuple):
    """One rank's part in it."""

    tokens: Tensor  # those of its own whose keys it sends
    sent: list[int]  # how many to each rank
    received: list[int]
    cu_seqlens_k: Tensor  # of the keys that it receives
    later_keys: Tensor | None


class _Schedule(NamedTuple):
    group: ProcessGroup
    cu_seqlens: Tensor
    rounds: list[_Round]
    window: int | None
    backend: Backend


@not_compiled
def attention_across_ranks(
    q: Tensor, k: Tensor, v: Tensor, counts: Tensor, group: ProcessGroup, window: int | None, backend: Backend
) -> Tensor:
    """Takes this rank's [1, tokens, heads, D]. `counts` [ranks, sequences], on the CPU, says who holds how many."""
    (q, k, v), window = checked_qkv(q, k, v, same_length=True), checked_window(window)
    refuse_transforms("attention_across_ranks", q, k, v)
    rounds = list(_rounds(counts, group.rank(), window, q.device))
    return _AcrossRanks.apply(q, k, v, _Schedule(group, boundaries_of(counts[group.rank()]), rounds, window, backend))


def _rounds(counts: Tensor, rank: int, window: int | None, device: torch.device) -> Iterator[_Round]:
    """Leaves out the rounds in which no rank sends anything."""
    ranks, own, so_far = len(counts), counts[rank], counts.cumsum(0)
    for distance in range(1, ranks):
        # Row r is about what rank r sends.
        keys = counts[:-distance] * (counts[distance:] > 0)
        between = (so_far - counts)[distance:] - so_far[:-distance]
        if window is not None:
            keys = keys.minimum((window - 1 - between).clamp_min(0))
        if not keys.any():
            continue
        received, sent = F.pad(keys, (0, 0, distance, distance))[[rank, rank + distance]]
        has_use_for_later_keys = window is not None and rank >= distance
        yield _Round(
            to_device(ranges(own.cumsum(0) - sent, sent), device),
            [int(sent.sum()) * (other == rank + distance) for other in range(ranks)],
            [int(received.sum()) * (other == rank - distance) for other in range(ranks)],
            boundaries_of(received),
            ranges(between[rank - distance] + 1, own) if has_use_for_later_keys else None,
        )


def _levels(k: Tensor, v: Tensor, schedule: _Schedule) -> Iterator[AttentionLevel]:
    """This rank's own keys, then those of each round. The next are on their way while the caller works on these."""
    level = AttentionLevel(k, v, schedule.cu_seqlens, schedule.cu_seqlens, causal=True)
    for tokens, sent, received, cu_seqlens_k, later_keys in schedule.rounds:
        arrival = start_all_to_all(torch.stack([k[0, tokens], v[0, tokens]], 1), sent, received, schedule.group)
        yield level
        keys, values = arrival()[None].unbind(2)
        level = AttentionLevel(keys, values, schedule.cu_seqlens, cu_seqlens_k, later_keys=later_keys)
    yield level


class _AcrossRanks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, schedule: _Schedule) -> Tensor:
        def attend(level: AttentionLevel) -> tuple[Tensor, Tensor]:
            output, lse = attend_unchecked(Inputs(q, [level], None, schedule.window, None, schedule.backend))
            return output.to(lse.dtype), lse

        levels = _levels(k, v, schedule)
        output, lse = attend(next(levels))
        for level in levels:
            if level.max_keys:
                output, lse = merge_state(output, lse, *attend(level), backend=schedule.backend)
        output, ctx.schedule = output.to(q.dtype), schedule
        ctx.save_for_backward(q, k, v, output, lse)
        return output

    @staticmethod
    def backward(ctx: Any, d_output: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, output, lse = ctx.saved_tensors
        gradients = partial(_gradients, q, k, v, Results(output, lse, d_output.contiguous(), None), ctx.schedule)
        return *first_order_only("attention_across_ranks", gradients, d_output, q, k, v), None


def _gradients(q: Tensor, k: Tensor, v: Tensor, results: Results, schedule: _Schedule) -> tuple[Tensor, ...]:
    def differentiate(level: AttentionLevel) -> tuple[Tensor, Tensor]:
        """The gradient of q, and those of k and v as they travel."""
        inputs = Inputs(q, [level], None, schedule.window, None, schedule.backend)
        dq, dk, dv = attention_backward(Backward(inputs, results, results.lse.dtype))
        return dq, torch.stack([dk[0], dv[0]], 1)

    levels = _levels(k, v, schedule)
    dq, d_keys = (x.to(accumulator_dtype(q.dtype)) for x in differentiate(next(levels)))
    returning: list[tuple[Tensor, Callable[[], Tensor]]] = []

    def collect() -> None:
        while returning:
            tokens, arrival = returning.pop()
            d_keys.index_add_(0, tokens, arrival().to(d_keys.dtype))

    for level, (tokens, sent, received, *_) in zip(levels, schedule.rounds, strict=True):
        d_received = k.new_empty(0, 2, *k.shape[2:])
        if level.max_keys:
            more, d_received = differentiate(level)
            dq += more
        collect()
        returning.append((tokens, start_all_to_all(d_received, received, sent, schedule.group)))
    collect()
    return dq.to(q.dtype), *d_keys[None].to(k.dtype).unbind(2)
