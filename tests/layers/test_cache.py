from functools import partial
from itertools import accumulate, pairwise

import pytest
import torch

from tests.helpers import DEVICE, TOLERANCE, assert_close
from tests.layers.support import (
    CONVOLUTION,
    STEPPED,
    assert_matches_oracle,
    bytes_held,
    feed,
    make_cascade,
    make_input,
    make_layer,
    make_mask,
    stepped_case,
)

EXACT = TOLERANCE[torch.float64]
WINDOW = {"window": 5, "num_kv_heads": 2, "rotary_dim": 8, "o_bias": True}
every_kind = pytest.mark.parametrize(
    ("make", "options"),
    [
        (make_layer, {}),
        (make_layer, CONVOLUTION),
        (make_cascade, {}),
        (make_cascade, WINDOW),
        *map(stepped_case, STEPPED),
    ],
    ids=["gla", "convolution", "cascade", "window", *STEPPED],
)
both_layers = pytest.mark.parametrize(
    "make", [partial(make_layer, **CONVOLUTION), make_cascade], ids=["gla", "cascade"]
)


@every_kind
@pytest.mark.parametrize("rollback", [0, 3])
def test_any_split_equals_one_pass_in_output_and_gradients(make, options, rollback):
    layer, x = make(**options), make_input(1, 130)
    output = feed(layer, layer.new_cache(rollback), x, [1, 2, 61, 0, 1, 65])
    assert_matches_oracle(layer, x, output, options, EXACT)


@every_kind
@pytest.mark.parametrize("rollback", [0, 3])
def test_masked_tokens_leave_the_cache_alone(make, options, rollback):
    layer, x, mask = make(**options), make_input(5, 24), make_mask(24)
    x.data[mask == 0] = torch.nan
    output = feed(layer, layer.new_cache(rollback), x, [2, 7, 1, 1, 9, 1, 3], mask)
    assert_matches_oracle(layer, x, output, options, EXACT, attention_mask=mask)


@pytest.mark.parametrize(
    ("make", "options", "rollback"),
    [(make_layer, {"use_short_conv": True}, 0), (make_layer, {"use_short_conv": True}, 2), (make_cascade, WINDOW, 0)],
)
def test_split_on_triton(make, options, rollback):
    layer, x = make(torch.float32, backend="triton", **options), make_input(1, 12, torch.float32)
    output = feed(layer, layer.new_cache(rollback), x, [1, 7, 1, 3])
    assert_matches_oracle(layer, x, output, options, TOLERANCE[torch.float32])


@every_kind
def test_dropped_tokens_are_forgotten(make, options):
    layer, x = make(**options), make_input(2, 10)
    cache = layer.new_cache(rollback=3)
    layer(x[:, :8], cache=cache)
    layer(torch.cat([x[:, 8:9], torch.full_like(x[:, :3], torch.nan)], 1), cache=cache)
    cache.drop(3)
    assert_close(layer(x[:, 9:], cache=cache), layer(x)[:, 9:], EXACT)


@both_layers
def test_drop_reaches_across_calls_and_counts_masked_tokens(make):
    layer, x, mask = make(), make_input(5, 20), make_mask(20)
    cache = layer.new_cache(rollback=6)
    feed(layer, cache, x[:, :16], [13, 1, 1, 1], mask[:, :16])
    cache.drop(2)
    cache.drop(0)
    cache.drop(4)
    assert_close(layer(x[:, 10:], mask[:, 10:], cache=cache), layer(x, mask)[:, 10:], EXACT)


@pytest.mark.parametrize(("rollback", "fed", "n"), [(0, 8, 1), (3, 8, 4), (5, 2, 3), (3, 8, -1)])
@both_layers
def test_an_impossible_drop_is_refused_and_changes_nothing(make, rollback, fed, n):
    layer, x = make(), make_input(1, 10)
    cache = layer.new_cache(rollback)
    layer(x[:, :fed], cache=cache)
    with pytest.raises(ValueError, match=f"n is {n}"):
        cache.drop(n)
    assert_close(layer(x[:, fed:], cache=cache), layer(x)[:, fed:], EXACT)


@pytest.mark.parametrize("rollback", [0, 2])
@pytest.mark.parametrize("as_tensor", [False, True])
@every_kind
def test_a_fork_continues_the_chosen_rows_and_leaves_its_parent_alone(make, options, rollback, as_tensor):
    layer, prefix, suffix, rows = make(**options), make_input(3, 7), make_input(4, 5), [2, 0, 0, 2]
    cache = layer.new_cache(rollback)
    layer(prefix, cache=cache)
    forked = layer(suffix, cache=cache.fork(torch.tensor(rows, device=DEVICE) if as_tensor else rows))
    expected = layer(torch.cat([prefix[rows], suffix], 1))[:, 7:]
    assert_close(forked, expected, EXACT)
    assert_close(*(torch.autograd.grad(y.square().sum(), prefix)[0] for y in (forked, expected)), EXACT)
    assert_close(layer(suffix[:3], cache=cache), layer(torch.cat([prefix, suffix[:3]], 1))[:, 7:], EXACT)


@pytest.mark.parametrize("rollback", [0, 2])
@both_layers
def test_detach_keeps_the_past_and_cuts_its_gradient(make, rollback):
    layer, first, second = make(), make_input(1, 6), make_input(1, 4)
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
            cache.reserve(length)
            sizes |= {bytes_held(cache), cache.nbytes}
    assert len(sizes) == 1
    assert sizes.pop() > 0


def grow_tree(layer, x, mask, depths):
    """Feeds each depth packed. Returns the leaves' outputs along their whole paths, and the places of those in `x`."""
    cache, paths, outputs, start = layer.new_cache(), [[]], [], 0
    for parents, lengths in depths:
        cache, boundaries = cache.fork(parents), [0, *accumulate(lengths)]
        part = slice(start, start + boundaries[-1])
        outputs.append(layer(x[:, part], None if mask is None else mask[:, part], torch.tensor(boundaries), cache))
        spans = zip(parents, pairwise(boundaries), strict=True)
        paths, start = [[*paths[row], *range(start + a, start + b)] for row, (a, b) in spans], part.stop
    places = [place for path in paths for place in path]
    return torch.cat(outputs, 1)[:, places], places, torch.tensor([0, *accumulate(map(len, paths))])


# (parents, lengths): an empty root, empty and one-token sequences, parents out of order, and one left without a child
TREE = [
    ([0], [0]),
    ([0, 0, 0], [7, 0, 2]),
    ([2, 0, 1, 0], [1, 6, 0, 2]),
    ([0, 1, 2, 3], [0, 1, 0, 0]),
    ([3, 2, 1, 1], [0, 0, 0, 0]),
    ([1, 3, 0, 2, 1], [5, 1, 4, 0, 2]),
]


@every_kind
@pytest.mark.parametrize("masked", [False, True])
def test_packed_sequences_continue_their_rows(make, options, masked):
    layer, x, mask = make(**options), make_input(1, 31), make_mask(31)[2:3] if masked else None
    if masked:
        x.data[mask == 0] = torch.nan
    output, places, cu_seqlens = grow_tree(layer, x, mask, TREE)
    call = {"cu_seqlens": cu_seqlens} | ({"attention_mask": mask[:, places]} if masked else {})
    assert_matches_oracle(layer, x, output, options, EXACT, places=places, **call)


@pytest.mark.parametrize(("make", "options"), [(make_layer, {"use_short_conv": True}), (make_cascade, WINDOW)])
def test_packed_sequences_on_triton(make, options):
    layer, x = make(torch.float32, backend="triton", **options), make_input(1, 18, torch.float32)
    output, places, cu_seqlens = grow_tree(layer, x, None, TREE[:3])
    assert_matches_oracle(layer, x, output, options, TOLERANCE[torch.float32], places=places, cu_seqlens=cu_seqlens)


@both_layers
def test_packed_and_padded_calls_continue_each_other(make):
    layer, x = make(), make_input(2, 9)
    cache, expected = layer.new_cache(), layer(x)
    layer(x[:, :2], cache=cache)
    layer(x[:, 2:8].reshape(1, 12, -1), cu_seqlens=torch.tensor([0, 6, 12], device=DEVICE).int(), cache=cache)
    assert_close(layer(x[:, 8:], cache=cache), expected[:, 8:], EXACT)


@both_layers
def test_misuse_is_refused_by_name(make):
    layer = make()
    cache = layer.new_cache()
    with pytest.raises(ValueError, match="cu_seqlens came with a cache of rollback=1"):
        layer(make_input(1, 4), cu_seqlens=torch.tensor([0, 2, 4]), cache=layer.new_cache(1))
    layer(make_input(2, 4), cache=cache)
    with pytest.raises(ValueError, match="cu_seqlens has 3 sequences, expected the cache's 2"):
        layer(make_input(1, 4), cu_seqlens=torch.tensor([0, 2, 3, 4]), cache=cache)
    for boundaries in ([0, 2, 9], [0, 7, 4], [-9, 2, 4]):
        with pytest.raises(ValueError, match="cu_seqlens"):
            layer(make_input(1, 4), cu_seqlens=torch.tensor(boundaries), cache=cache)
    with pytest.raises(ValueError, match="tokens is -1"):
        cache.reserve(-1)
    with pytest.raises(ValueError, match="batch size 3, expected the cache's 2"):
        layer(make_input(3, 1), cache=cache)
    for rows in ([2], [-1], [[0]]):
        with pytest.raises(ValueError, match="rows"):
            cache.fork(rows)
    with pytest.raises(TypeError, match="rows"):
        cache.fork([True, False])
    with pytest.raises(ValueError, match="rollback"):
        layer.new_cache(-1)
