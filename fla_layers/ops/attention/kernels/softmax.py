"""Softmax over tiles of scores that come one after another. Scores are logarithms in base 2."""

import math

import triton
import triton.language as tl

LOG2_E = tl.constexpr(math.log2(math.e))
LN_2 = tl.constexpr(math.log(2))
# A running peak starts here and not at -inf, which would make NaN of a row whose first tile is hidden.
LOWEST = tl.constexpr(-3e38)


def may_fuse(scale: float) -> bool:
    """A fused `product * scale - peak` leaves the peak's rounding error in the exponent, too much for huge scores."""
    return abs(scale) <= 1024


@triton.jit
def _tanh(x: tl.tensor) -> tl.tensor:
    """To a relative error below 1e-6, since a cap multiplies it. Near 0, where `1 - decay` cancels, it is a series."""
    size = tl.abs(x)
    decay = tl.exp2(size * (-2 * LOG2_E))
    far, square = (1 - decay) / (1 + decay), x * x
    near = x + x * square * (-1 / 3 + square * (2 / 15 - square * (17 / 315)))
    return tl.where(size < 0.25, near, tl.where(x < 0, -far, far))


@triton.jit
def scores_of(products: tl.tensor, scale: tl.tensor, softcap: tl.tensor) -> tl.tensor:
    """Scales the products of queries and keys, and caps them unless `softcap` is None."""
    if softcap is None:
        scores = products * (scale * LOG2_E)
    else:
        scores = _tanh(products * scale * (1 / softcap)) * (softcap * LOG2_E)
    return scores


@triton.jit
def cap_slope(products: tl.tensor, scale: tl.tensor, softcap: tl.tensor) -> tl.tensor:
    """The cap's derivative. The compiler shares the tanh with `scores_of`."""
    tanh = _tanh(products * scale * (1 / softcap))
    return 1 - tanh * tanh


@triton.jit
def absorb(
    peak: tl.tensor, total: tl.tensor, output: tl.tensor, scores: tl.tensor, values: tl.tensor, PRECISION: tl.constexpr
) -> tl.tuple:
    """Adds a tile to the rows' largest score, sum of weights and sum of weighted values."""
    next_peak = tl.maximum(peak, tl.max(scores, 1))
    kept, weights = tl.exp2(peak - next_peak), tl.exp2(scores - next_peak[:, None])
    output = tl.dot(weights.to(values.dtype), values, output * kept[:, None], input_precision=PRECISION)
    return next_peak, total * kept + tl.sum(weights, 1), output


@triton.jit
def finish(peak: tl.tensor, total: tl.tensor, output: tl.tensor) -> tl.tuple:
    """Returns the output and the natural lse."""
    divisor = tl.where(total == 0, 1.0, total)
    return output * (1 / divisor)[:, None], tl.where(total == 0, -float("inf"), (peak + tl.log2(divisor)) * LN_2)


@triton.jit
def add_sink(output: tl.tensor, lse: tl.tensor, sink: tl.tensor) -> tl.tuple:
    """Takes and returns what `finish` does. In base 2 a large sink would overflow, or come back rounded."""
    peak = tl.maximum(lse, sink)
    kept = tl.where(lse == peak, 1.0, tl.exp(lse - peak))  # the peak may be infinite
    total = kept + tl.where(sink == peak, 1.0, tl.exp(sink - peak))
    return output * (kept / total)[:, None], peak + tl.log(total)


@triton.jit
def row_terms(lse: tl.tensor, baseline: tl.tensor) -> tl.tuple:
    """For the backward pass: the lse in base 2, never -inf, and the baseline, which is 0 where a row saw nothing."""
    log_total = lse * LOG2_E
    return tl.where(log_total == -float("inf"), 0.0, log_total), tl.where(lse == -float("inf"), 0.0, baseline)
