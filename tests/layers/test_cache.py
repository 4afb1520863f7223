import pytest
import torch

from tests.helpers import DEVICE, TOLERANCE, assert_close
from tests.layers.support import CONVOLUTION, assert_matches_oracle, bytes_held, make_input, make_layer, make_mask

EXACT = TOLERANCE[torch.float64]
with_and_without_convolution = pytest.mark.parametrize("options", [{}, CONVOLUTION], ids=["plain", "convolution"])


def feed(layer, cache, x, sizes, attention_mask=None):
    masks = [None] * len(sizes) if attention_mask is None else attention_mask.split(sizes, 1)
    return torch.cat([layer(part, mask, cache=cache) for part, mask in zip(x.split(sizes, 1), masks, strict=True)], 1)


@with_and_without_convolution
@pytest.mark.parametrize("rollback", [0, 3])
def test_any_split_equals_one_pass_in_output_and_gradients(options, rollback):
    layer, x = make_layer(**options), make_input(1, 130)
    output = feed(layer, layer.new_cache(rollback), x, [1, 2, 61, 0, 1, 65])
    assert_matches_oracle(layer, x, output, options, EXACT)


@with_and_without_convolution
@pytest.mark.parametrize("rollback", [0, 3])
def test_masked_tokens_leave_the_cache_alone(options, rollback):
    layer, x, mask = make_layer(**options), make_input(5, 24), make_mask(24)
    x.data[mask == 0] = torch.nan
    output = feed(layer, layer.new_cache(rollback), x, [2, 7, 1, 1, 9, 1, 3], mask)
    assert_matches_oracle(layer, x, output, options, EXACT, attention_mask=mask)


@pytest.mark.parametrize("rollback", [0, 2])
def test_split_on_triton(rollback):
    options = {"use_short_conv": True}
    layer, x = make_layer(torch.float32, backend="triton", **options), make_input(1, 12, torch.float32)
    output = feed(layer, layer.new_cache(rollback), x, [1, 7, 1, 3])
    assert_matches_oracle(layer, x, output, options, TOLERANCE[torch.float32])


@with_and_without_convolution
def test_dropped_tokens_are_forgotten(options):
    layer, x = make_layer(**options), make_input(2, 10)
    cache = layer.new_cache(rollback=3)
    layer(x[:, :8], cache=cache)
    layer(torch.cat([x[:, 8:9], torch.full_like(x[:, :3], torch.nan)], 1), cache=cache)
    cache.drop(3)
    assert_close(layer(x[:, 9:], cache=cache), layer(x)[:, 9:], EXACT)


def test_drop_reaches_across_calls_and_counts_masked_tokens():
    layer, x, mask = make_layer(**CONVOLUTION), make_input(5, 20), make_mask(20)
    cache = layer.new_cache(rollback=6)
    feed(layer, cache, x[:, :16], [13, 1, 1, 1], mask[:, :16])
    cache.drop(2)
    cache.drop(0)
    cache.drop(4)
    assert_close(layer(x[:, 10:], mask[:, 10:], cache=cache), layer(x, mask)[:, 10:], EXACT)


@pytest.mark.parametrize(("rollback", "fed", "n"), [(0, 8, 1), (3, 8, 4), (5, 2, 3), (3, 8, -1)])
def test_an_impossible_drop_is_refused_and_changes_nothing(rollback, fed, n):
    layer, x = make_layer(), make_input(1, 10)
    cache = layer.new_cache(rollback)
    layer(x[:, :fed], cache=cache)
    with pytest.raises(ValueError, match=f"n is {n}"):
        cache.drop(n)
    assert_close(layer(x[:, fed:], cache=cache), layer(x)[:, fed:], EXACT)


@pytest.mark.parametrize("rollback", [0, 2])
@pytest.mark.parametrize("as_tensor", [False, True])
def test_a_fork_continues_the_chosen_rows_and_leaves_its_parent_alone(rollback, as_tensor):
    layer, prefix, suffix, rows = make_layer(**CONVOLUTION), make_input(3, 7), make_input(4, 5), [2, 0, 0, 2]
    cache = layer.new_cache(rollback)
    layer(prefix, cache=cache)
    forked = layer(suffix, cache=cache.fork(torch.tensor(rows, device=DEVICE) if as_tensor else rows))
    expected = layer(torch.cat([prefix[rows], suffix], 1))[:, 7:]
    assert_close(forked, expected, EXACT)
    assert_close(*(torch.autograd.grad(y.square().sum(), prefix)[0] for y in (forked, expected)), EXACT)
    assert_close(layer(suffix[:3], cache=cache), layer(torch.cat([prefix, suffix[:3]], 1))[:, 7:], EXACT)


@pytest.mark.parametrize("rollback", [0, 2])
def test_detach_keeps_the_past_and_cuts_its_gradient(rollback):
    layer, first, second = make_layer(**CONVOLUTION), make_input(1, 6), make_input(1, 4)
    cache = layer.new_cache(rollback)
    layer(first, cache=cache)
    output = layer(second, cache=cache.detach())
    output.sum().backward()
    assert first.grad is None
    assert_close(output, layer(second, cache=cache), EXACT)


@pytest.mark.parametrize("rollback", [0, 4])
@pytest.mark.parametrize("masked", [False, True])
@torch.no_grad()
def test_size_does_not_depend_on_the_context(rollback, masked):
    layer, sizes = make_layer(torch.float32, **CONVOLUTION), set()
    for time in (5, 300):
        cache = layer.new_cache(rollback)
        for length in (time, 1, 1):
            mask = torch.ones(2, length, dtype=torch.bool, device=DEVICE) if masked else None
            layer(make_input(2, length, torch.float32), mask, cache=cache)
            sizes.add(bytes_held(cache))
    assert len(sizes) == 1
    assert sizes.pop() > 0


def test_misuse_is_refused_by_name():
    layer = make_layer()
    cache = layer.new_cache()
    with pytest.raises(ValueError, match="cu_seqlens came with a cache"):
        layer(make_input(1, 4), cu_seqlens=torch.tensor([0, 2, 4]), cache=cache)
    layer(make_input(2, 4), cache=cache)
    with pytest.raises(ValueError, match="batch size 3, expected the cache's 2"):
        layer(make_input(3, 1), cache=cache)
    for rows in ([2], [-1], [[0]]):
        with pytest.raises(ValueError, match="rows"):
            cache.fork(rows)
    with pytest.raises(TypeError, match="rows"):
        cache.fork([True, False])
    with pytest.raises(ValueError, match="rollback"):
        layer.new_cache(-1)
