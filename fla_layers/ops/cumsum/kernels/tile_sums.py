"""Sums within one tile. A thread adds up a group by itself, so only the groups' totals cross threads.

No sum is ever subtracted. Carries, totals and bounds are [chunks, 1, columns].
"""

import triton
import triton.language as tl


@triton.jit
def tile_total(parts: tl.tuple) -> tl.tensor:
    return tl.sum(_sums_within_groups(parts)[len(parts) - 1], 1, keep_dims=True)


@triton.jit
def running_sums(parts: tl.tuple, carry: tl.tensor) -> tl.tuple:
    if len(parts) == 1:
        sums: tl.tuple = (carry + tl.cumsum(parts[0], 1),)
    else:
        within = _sums_within_groups(parts)
        before = carry + _sums_before(within[len(parts) - 1])
        sums = [before + part for part in within]
    return sums


@triton.jit
def normed_sums(parts: tl.tuple, start: tl.tensor, end: tl.tensor, total: tl.tensor) -> tl.tuple:
    """The running sums from `start` to `end`, over `total`.

    Each group and tile rounds in its own way, so one could begin an ulp off where the last ended. In columns with no
    negative value that is put right: the sums move only at positive values, only upwards, and finish on `end`.
    """
    usable = (total != 0) & (tl.abs(total) < float("inf"))
    # The reciprocal of a subnormal total would overflow.
    boost = tl.where(tl.abs(total) < 2.0**-100, 2.0**64, 1.0).to(total.dtype)
    scale = tl.where(usable, 1 / (total * boost), float("nan"))
    start, end = _divide(start, total), _divide(end, total)

    within = _sums_within_groups([part * boost for part in parts])
    totals, least = within[len(parts) - 1], parts[0]
    for step in tl.static_range(1, len(parts)):
        least = tl.minimum(least, parts[step])
    before = _sums_before(totals)
    reached = tl.where(least < 0, float("inf"), tl.where(totals > 0, before + totals, 0))
    floor, top = _largest_before(reached), tl.max(reached, 1, keep_dims=True)
    rising = (top < float("inf")) & (scale > 0)

    low = tl.where(rising, _fit(floor, top, scale, start, end), start + before * scale)
    high = tl.where(rising, _fit(tl.maximum(floor, reached), top, scale, start, end), low + totals * scale)
    ceiling = tl.where(rising, high, float("nan"))
    shares: tl.tuple = ()
    for step in tl.static_range(len(parts) - 1):
        share = low + within[step] * scale
        shares += (tl.where((within[step] == totals) | (share > ceiling), high, share),)
    shares += (high,)
    return shares


@triton.jit
def _fit(sums: tl.tensor, top: tl.tensor, scale: tl.tensor, start: tl.tensor, end: tl.tensor) -> tl.tensor:
    return tl.where(sums == top, end, tl.minimum(start + sums * scale, end))


@triton.jit
def _divide(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """Rounded correctly, so that a / a is 1. Triton's own float32 division is approximate."""
    return tl.div_rn(a, b) if b.dtype == tl.float32 else a / b


@triton.jit
def _sums_within_groups(parts: tl.tuple) -> tl.tuple:
    sums: tl.tuple = (parts[0],)
    for step in tl.static_range(1, len(parts)):
        sums += (sums[step - 1] + parts[step],)
    return sums


# Triton's scans are inclusive. These scan pairs of (result, result without the last group), and keep the second.


@triton.jit
def _sums_before(totals: tl.tensor) -> tl.tensor:
    return tl.associative_scan((totals, tl.zeros_like(totals)), 1, _add_pairs)[1]


@triton.jit
def _largest_before(values: tl.tensor) -> tl.tensor:
    return tl.associative_scan((values, tl.zeros_like(values)), 1, _larger_of_pairs)[1]


@triton.jit
def _add_pairs(first: tl.tensor, _: tl.tensor, second: tl.tensor, second_short: tl.tensor) -> tl.tuple:
    return first + second, first + second_short


@triton.jit
def _larger_of_pairs(first: tl.tensor, _: tl.tensor, second: tl.tensor, second_short: tl.tensor) -> tl.tuple:
    return tl.maximum(first, second), tl.maximum(first, second_short)
