"""Sinks, lse values and scales at the ends of float32's range."""

import math

import pytest
import torch

from fla_layers import ops
from tests.helpers import DEVICE
from tests.ops.attention import harness
from tests.ops.sparse import harness as sparse_harness
from tests.ops.sparse import oracle

# One for each head. Times log2(e) the first three leave float32's range, and the next two lose digits.
SINKS = [3e38, -3e38, -2.2e38, 1e10, 1234567.0, 0.5]


def assert_each_close(results, truth, dtype=torch.float32):
    """Element by element, since one huge value would hide all others in a norm."""
    tolerance = 1e-4 if dtype == torch.float32 else 1e-2
    assert results.keys() == truth.keys()
    for name, x in results.items():
        torch.testing.assert_close(
            x.double(), truth[name], rtol=tolerance, atol=tolerance, msg=lambda text, name=name: f"{name}: {text}"
        )


def with_infinite_sink(solve, inputs):
    """Checks that an infinite sink gives the limit of large ones."""
    large, infinite = (solve(inputs | {"sink": torch.full_like(inputs["sink"], x)}) for x in (1e4, math.inf))
    for name, x in infinite.items():
        assert torch.equal(x, large[name].masked_fill(large[name] == 1e4, math.inf)), name


# With five keys, two queries see none. With 256, the keys are split among programs.
@pytest.mark.parametrize(
    ("queries", "keys", "dtype"), [(7, 5, torch.float32), (7, 5, torch.float16), (1, 256, torch.float32)]
)
def test_attention_with_huge_sinks(backend, queries, keys, dtype):
    inputs = harness.random_inputs(1, queries, keys, 6, 2, 8, dtype=dtype)
    inputs["sink"] = torch.tensor(SINKS, device=DEVICE)
    results = harness.solve(inputs, causal=True, backend=backend)
    assert_each_close(results, harness.truth(inputs, causal=True), dtype)
    with_infinite_sink(lambda inputs: harness.solve(inputs, causal=True, backend=backend), inputs)


@pytest.mark.parametrize("window", [None, 2])
@pytest.mark.parametrize("listed", [False, True])
def test_sparse_attention_with_huge_sinks(backend, listed, window):
    draw, options = sparse_harness.draw, {"block_size": 3, "window": window}
    inputs = {"q": draw(1, 7, 6, 8), "entries": draw(1, 2, 8), "sink": torch.tensor(SINKS, device=DEVICE)}
    inputs |= {"tokens": draw(1, 7, 8)} if window else {}
    inputs |= {"indices": sparse_harness.lists(1, 7, 2, below=2)} if listed else {}
    op = ops.compressed_sparse_attention_shared_mqa if listed else ops.heavily_compressed_attention
    wide = sparse_harness.cast(inputs, torch.float64)
    truth = sparse_harness.solve(oracle.shared_mqa if listed else oracle.hca, wide, **options)
    assert_each_close(sparse_harness.solve(op, inputs, **options, backend=backend), truth)
    with_infinite_sink(lambda inputs: sparse_harness.solve(op, inputs, **options, backend=backend), inputs)


@pytest.mark.parametrize("stacked", [False, True])
@pytest.mark.parametrize("base", [math.e, 2])
def test_merging_huge_lse_values(backend, base, stacked):
    s = torch.tensor([[[3e38, -3e38, 3e38, math.inf, 1, 0.5], [-3e38, -3e38, 3e38, 3e38, math.inf, 1]]], device=DEVICE)
    inputs = {"v": harness.draw(1, 2, 6, 4), "s": s}

    def merge(v, s):
        if stacked:
            return ops.merge_states(v, s, base=base, backend=backend)
        return ops.merge_state(v[:, 0], s[:, 0], v[:, 1], s[:, 1], base=base, backend=backend)

    def definition(v, s):
        finite = s - s.detach().amax(1, keepdim=True).clamp_max(1e300)
        weights = (finite.clamp_max(0) * math.log(base)).softmax(1)
        total = ((finite.clamp_max(0) * math.log(base)).logsumexp(1) / math.log(base)) + s.detach().amax(1)
        return (v * weights[..., None]).sum(1), total

    results, truth = harness.differentiate(merge, inputs), harness.differentiate(definition, inputs, wide=True)
    # The clamp passes no gradient to an infinite s, which is the whole of the merged s.
    truth["ds"] = truth["ds"].where(s < math.inf, merged_s_cotangent(results)[:, None].double())
    assert_each_close(results, truth)


def merged_s_cotangent(results):
    return harness.differentiate(lambda v, s: (v + 0, s + 0), {"v": results["output"], "s": results["lse"]})["ds"]


@pytest.mark.parametrize("scale", [1e12, 1e30])
def test_a_huge_scale_picks_the_best_key(backend, scale):
    q, k, v = harness.random_inputs(1, 130, 130, 1, 1, 8).values()
    truth = harness.truth({"q": q, "k": k, "v": v}, scale=scale)["output"].float()
    torch.testing.assert_close(ops.attention(q, k, v, scale=scale, backend=backend)[0], truth, atol=1e-4, rtol=1e-4)
    everything = ops.neighborhood_attention(q, k, v, 300, scale=scale, backend=backend)
    torch.testing.assert_close(everything, truth, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("scale", [3e38, -math.inf, math.nan])
def test_a_scale_beyond_float32_is_refused(scale):
    x = harness.draw(1, 4, 1, 8)
    level = ops.KVLevel(x[0], x[0], torch.tensor([0, 4]), torch.tensor([0, 4]))
    for call in (
        lambda: ops.attention(x, x, x, scale=scale),
        lambda: ops.cascade_attention(x[0], [level], scale=scale),
        lambda: ops.neighborhood_attention(x, x, x, 3, scale=scale),
        lambda: ops.heavily_compressed_attention(x, x[:, :, 0], 1, scale=scale),
        lambda: ops.chunk_gla(x, x, x, None, scale),
        lambda: ops.chunk_gated_delta_rule(x, x, x, None, x[..., 0], scale),
        lambda: ops.fused_recurrent_kda(x, x, x, x, x[..., 0], scale),
    ):
        with pytest.raises(ValueError, match=r"scale is .*, expected a number from"):
            call()
