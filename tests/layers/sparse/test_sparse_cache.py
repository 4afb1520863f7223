import random
from contextlib import nullcontext
from dataclasses import dataclass, replace
from itertools import accumulate, cycle

import pytest
import torch

from tests.helpers import DEVICE, TOLERANCE, assert_close
from tests.layers.sparse.support import EXACT, KINDS, assert_matches_oracle, every_kind, indexed_kinds, make, run
from tests.layers.support import feed, make_cascade, make_input, make_mask
from tests.layers.test_cache import TREE, grow_tree

MODES = {"grad": nullcontext, "no_grad": torch.no_grad, "inference": torch.inference_mode}
SPLIT = [1, 2, 61, 0, 1, 65]


@pytest.mark.parametrize("rollback", [0, 3])
@every_kind
def test_any_split_equals_one_pass_in_output_and_gradients(kind, rollback):
    layer, x = make(kind), make_input(1, 130)
    assert_matches_oracle(layer, x, feed(layer, layer.new_cache(rollback), x, SPLIT))


@pytest.mark.parametrize("modes", [["no_grad"], ["inference"], list(MODES), list(MODES)[::-1]], ids=" ".join)
@every_kind
def test_calls_may_switch_between_gradient_modes(kind, modes):
    layer, x = make(kind), make_input(2, 130)
    cache, outputs = layer.new_cache(), []
    for part, mode in zip(x.split([1, 2, 61, 1, 1, 1, 1, 1, 61], 1), cycle(modes)):
        with MODES[mode]():
            outputs.append(layer(part, cache=cache))
    assert_close(torch.cat(outputs, 1), layer(x), EXACT)
    # Later calls must not have written to what these saved.
    for output in outputs:
        if output.requires_grad:
            assert torch.autograd.grad(output.sum(), x, retain_graph=True)[0].isfinite().all()


@pytest.mark.parametrize("rollback", [0, 3])
@every_kind
def test_masked_tokens_leave_the_cache_alone(kind, rollback):
    layer, x, mask = make(kind), make_input(5, 30), make_mask(30)
    x.data[mask == 0] = torch.nan
    output = feed(layer, layer.new_cache(rollback), x, [2, 7, 1, 1, 9, 1, 9], mask)
    assert_matches_oracle(layer, x, output, attention_mask=mask)


@pytest.mark.parametrize("dense", [False, True])
@indexed_kinds
def test_the_losses_of_a_split_average_to_that_of_one_pass(kind, dense):
    layer, x = make(kind, dense=dense), make_input(2, 30)
    cache = layer.new_cache()
    outputs, losses = zip(*(run(layer, part, cache=cache) for part in x.split(10, 1)), strict=True)
    assert_matches_oracle(layer, x, torch.cat(outputs, 1), sum(losses) / 3)


@every_kind
def test_split_on_triton(kind):
    layer, x = make(kind, torch.float32, backend="triton"), make_input(1, 17, torch.float32)
    output = feed(layer, layer.new_cache(), x, [15, 1, 1])
    assert_matches_oracle(layer, x, output, tolerance=TOLERANCE[torch.float32])


@pytest.mark.parametrize("masked", [False, True])
@every_kind
def test_packed_sequences_continue_their_rows(kind, masked):
    layer, x = make(kind, **{} if kind == "na" else {"block_size": 2}), make_input(1, 31)
    mask = make_mask(31)[2:3] if masked else None
    if masked:
        x.data[mask == 0] = torch.nan
    output, places, cu_seqlens = grow_tree(layer, x, mask, TREE)
    call = {"cu_seqlens": cu_seqlens} | ({"attention_mask": mask[:, places]} if masked else {})
    assert_matches_oracle(layer, x, output, places=places, **call)


@pytest.mark.parametrize("mode", MODES)
@every_kind
def test_a_fork_and_its_parent_both_go_on(kind, mode):
    layer, prefix, rows = make(kind), make_input(3, 15), [2, 0, 0]
    suffixes, cache = [make_input(3, 6), make_input(3, 6)], layer.new_cache()
    with MODES[mode]():
        layer(prefix, cache=cache)
        caches = [cache, cache.fork(torch.tensor(rows, device=DEVICE))]
        steps = [[layer(x[:, t : t + 2], cache=c) for x, c in zip(suffixes, caches, strict=True)] for t in (0, 2, 4)]
    for past, suffix, outputs in zip([prefix, prefix[rows]], suffixes, zip(*steps, strict=True), strict=True):
        results = torch.cat(outputs, 1), layer(torch.cat([past, suffix], 1))[:, 15:]
        assert_close(*results, EXACT)
        if mode == "grad":
            assert_close(*(torch.autograd.grad(y.square().sum(), prefix, retain_graph=True)[0] for y in results), EXACT)


@pytest.mark.parametrize(("kept", "dropped"), [(0, 5), (9, 3), (15, 1), (16, 4), (14, 11)])
@pytest.mark.parametrize("mode", ["grad", "no_grad"])
@every_kind
def test_dropped_tokens_are_forgotten(kind, mode, kept, dropped):
    layer, x = make(kind), make_input(2, kept + 7)
    cache = layer.new_cache(rollback=dropped)
    with MODES[mode]():
        layer(torch.cat([x[:, :kept], torch.full_like(x[:, :dropped], torch.nan)], 1), cache=cache)
        cache.drop(dropped)
        assert_close(feed(layer, cache, x[:, kept:], [1, 6]), layer(x)[:, kept:], EXACT)


@every_kind
def test_dropped_nan_does_not_reach_the_kernels(kind):
    layer, x = make(kind, torch.float32, backend="triton"), make_input(1, 7, torch.float32)
    cache = layer.new_cache(rollback=7)
    with torch.no_grad():
        layer.backend = "torch"
        expected = layer(x)[:, 6:]
        layer(torch.cat([x[:, :6], torch.full_like(x, torch.nan)], 1), cache=cache)
        cache.drop(7)
        layer.backend = "triton"
        assert_close(layer(x[:, 6:], cache=cache), expected, TOLERANCE[torch.float32])


@every_kind
def test_drop_reaches_across_calls_and_counts_masked_tokens(kind):
    layer, x, mask = make(kind), make_input(5, 24), make_mask(24)
    cache = layer.new_cache(rollback=9)
    feed(layer, cache, x[:, :20], [17, 1, 1, 1], mask[:, :20])
    for n in (2, 0, 7):
        cache.drop(n)
    assert_close(layer(x[:, 11:], mask[:, 11:], cache=cache), layer(x, mask)[:, 11:], EXACT)


@every_kind
def test_a_raised_rollback_covers_only_later_tokens(kind):
    layer, x = make(kind), make_input(2, 24)
    cache = layer.new_cache()
    layer(x[:, :13], cache=cache)
    cache.rollback = 9
    layer(make_input(2, 6), cache=cache)
    for n in (7, -1):
        with pytest.raises(ValueError, match=f"n is {n}"):
            cache.drop(n)
    cache.drop(6)
    assert_close(layer(x[:, 13:], cache=cache), layer(x)[:, 13:], EXACT)


@every_kind
def test_detach_keeps_the_past_and_cuts_its_gradient(kind):
    layer, first, second = make(kind), make_input(1, 14), make_input(1, 5)
    cache = layer.new_cache()
    layer(first, cache=cache)
    output = layer(second, cache=cache.detach())
    output.sum().backward()
    assert first.grad is None
    assert_close(output, layer(torch.cat([first, second], 1))[:, 14:], EXACT)
    assert torch.autograd.grad(layer(second, cache=cache).sum(), first)[0].any()


@every_kind
def test_a_reset_cache_is_empty_and_takes_another_batch_size(kind):
    layer, x = make(kind), make_input(3, 14)
    cache = layer.new_cache(2)
    layer(make_input(2, 9), cache=cache)
    cache.reset()
    assert (cache.batch_size, cache.nbytes, cache.rollback) == (None, 0, 2)
    assert_close(feed(layer, cache, x, [9, 5]), layer(x), EXACT)


@every_kind
@torch.no_grad()
def test_a_reserved_cache_stops_growing(kind):
    layer, x = make(kind), make_input(1, 130)
    cache = layer.new_cache()
    cache.reserve(130)
    first, size = layer(x[:, :10], cache=cache), cache.nbytes
    assert_close(torch.cat([first, feed(layer, cache, x[:, 10:], [1, 118, 1])], 1), layer(x), EXACT)
    assert cache.nbytes == size


@pytest.mark.parametrize("rollback", [0, 4])
@torch.no_grad()
def test_the_neighborhood_cache_has_a_constant_size(rollback):
    layer, sizes = make("na"), set()
    cache = layer.new_cache(rollback)
    for time in (8, 1, 300, 1):
        layer(make_input(2, time), cache=cache)
        cache.reserve(1000)
        sizes.add(cache.nbytes)
    # Keys and values of 2 rows and 2 heads of 16, for (kernel_size - 1) * dilation tokens and those to take back.
    # Without a rollback, steps write in place, and their rings span kernel_size * dilation tokens.
    assert sizes == {2 * 2 * 2 * 16 * 8 * (4 + rollback if rollback else 6)}


@pytest.mark.parametrize("mode", ["grad", "no_grad"])
@every_kind
def test_a_failed_call_changes_nothing(kind, mode):
    def fail(*_):
        raise MemoryError

    layer, x = make(kind), make_input(2, 20)
    cache, last = layer.new_cache(3), layer.o_proj if kind in ("na", "msa") else layer.o_b_proj
    with MODES[mode]():
        layer(x[:, :14], cache=cache)
        with last.register_forward_hook(fail), pytest.raises(MemoryError):
            layer(torch.full_like(x[:, :7], torch.nan), cache=cache)
        with pytest.raises(ValueError, match="batch size 3, expected the cache's 2"):
            layer(make_input(3, 1), cache=cache)
        cache.drop(3)
        assert_close(feed(layer, cache, x[:, 11:], [1, 8]), layer(x)[:, 11:], EXACT)


@every_kind
def test_a_wrong_cache_is_refused(kind):
    layer, x = make(kind), make_input(1, 4)
    others = [make_cascade(), make(kind, head_dim=32), *(make(other) for other in KINDS if other != kind)]
    for other in others:
        with pytest.raises(TypeError, match="expected the result of this layer's new_cache"):
            layer(x, cache=other.new_cache())
    with pytest.raises(ValueError, match="cu_seqlens came with a cache of rollback=1"):
        layer(x, cu_seqlens=torch.tensor([0, 2, 4]), cache=layer.new_cache(1))
    with pytest.raises(ValueError, match="cu_seqlens"):
        layer(x, cu_seqlens=torch.tensor([0, 7, 4]), cache=layer.new_cache())
    with pytest.raises(ValueError, match="rollback"):
        layer.new_cache(-1)


@pytest.mark.parametrize("mode", ["clip", "shift"])
def test_a_neighborhood_that_looks_ahead_has_no_cache(mode):
    layer = make("na", mode=mode)
    with pytest.raises(ValueError, match=f"mode is '{mode}'"):
        layer.new_cache()
    with pytest.raises(TypeError, match="cache"):
        layer(make_input(1, 4), cache=make("na").new_cache())


@dataclass
class Tracked:
    """A cache beside what it should hold: each row's tokens, NaN where masked."""

    cache: object
    rows: list
    droppable: int = 0

    def feed(self, layer, rng):
        packed = not self.cache.rollback and rng.random() < 0.4
        lengths = [rng.choice([0, 1, 1, 2, 5, 9]) for _ in self.rows]
        lengths = lengths if packed else lengths[:1] * len(lengths)
        x = make_input(*(1, sum(lengths)) if packed else (len(lengths), lengths[0])).detach()
        mask = (torch.rand(x.shape[:2]) < 0.7).to(DEVICE) if rng.random() < 0.5 else None
        x = x if mask is None else x.masked_fill(~mask[..., None], torch.nan)
        output = layer(x, mask, torch.tensor([0, *accumulate(lengths)]) if packed else None, self.cache)
        self.rows = [torch.cat(pair) for pair in zip(self.rows, x.flatten(0, 1).split(lengths), strict=True)]
        self.droppable = min(self.droppable + max(lengths), self.cache.rollback)

        whole = torch.nn.utils.rnn.pad_sequence(self.rows, True, torch.nan, "left")
        one_pass = layer(whole, ~whole[..., 0].isnan())
        expected = torch.cat([row[len(row) - length :] for row, length in zip(one_pass, lengths, strict=True)])
        assert_close(output.flatten(0, 1), expected, EXACT)

    def drop(self, n):
        self.cache.drop(n)
        self.rows, self.droppable = [row[: len(row) - n] for row in self.rows], self.droppable - n


def try_random_operations(layer, rng, steps):
    empty = [make_input(1, 0)[0].detach()] * 2
    live = [Tracked(layer.new_cache(rng.choice([0, 5])), empty)]
    for action in rng.choices(["feed", "drop", "fork", "detach", "reserve", "rollback"], [8, 3, 1, 1, 1, 1], k=steps):
        one = rng.choice(live[-2:])
        with rng.choice([*MODES.values(), torch.no_grad])():
            if action == "feed":
                one.feed(layer, rng)
            elif action == "drop":
                one.drop(rng.randint(0, one.droppable))
            elif action == "fork":
                rows = rng.choices(range(len(one.rows)), k=rng.randint(1, 3))
                live += [one, Tracked(one.cache.fork(rows), [one.rows[row] for row in rows], one.droppable)]
            elif action == "detach":
                live += [one, replace(one, cache=one.cache.detach())]
            elif action == "reserve":
                one.cache.reserve(rng.randint(0, 30))
            else:
                one.cache.rollback = rng.choice([0, 0, 2, 7])
                one.droppable = min(one.droppable, one.cache.rollback)


@pytest.mark.parametrize("number", range(3))
@every_kind
@pytest.mark.slow_if(lambda number: number > 1)
def test_random_operations_equal_one_pass(kind, number):
    try_random_operations(make(kind), random.Random(number), 70)
