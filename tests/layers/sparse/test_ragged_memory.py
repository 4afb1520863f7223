"""Memory follows the tokens that rows hold, however unevenly they hold them."""

import random
from functools import partial
from itertools import accumulate

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

from fla_layers import shared_prefix_logprobs
from fla_layers.layers.sparse import cache as sparse_cache
from fla_layers.layers.sparse import call as timeline
from fla_layers.ops.sparse import pattern
from fla_layers.ops.sparse.pytorch import tiling
from tests.helpers import DEVICE, TOLERANCE, assert_close, no_waiting_for_the_gpu
from tests.layers.sparse.support import EXACT, assert_matches_oracle, every_kind, indexed_kinds, make, run
from tests.layers.sparse.test_sparse_cache import MODES, Tracked
from tests.layers.support import HIDDEN_SIZE, make_cascade, make_input
from tests.models.support import VOCAB_SIZE, make_model

LONG, SHORT_ROWS = 160, 100
LENGTHS = [1] * (SHORT_ROWS // 2) + [LONG] + [1] * (SHORT_ROWS // 2)
TOKENS = sum(LENGTHS)
# So that no ring is ever full.
WIDE = {"na": {"kernel_size": 4096}, "hca": {"window": 4096}}


def feed_packed(layer, cache, lengths):
    x = torch.randn(1, sum(lengths), HIDDEN_SIZE).to(next(layer.parameters()))
    return run(layer, x, cu_seqlens=torch.tensor([0, *accumulate(lengths)]), cache=cache)


def bytes_apart(layer, lengths):
    """What the rows take in a cache each. With gradients, none has spare capacity."""
    sizes = {}
    for length in set(lengths):
        with torch.enable_grad():
            layer(make_input(1, length), cache=(cache := layer.new_cache()))
        sizes[length] = cache.nbytes
    return sum(sizes[length] for length in lengths)


def peak_bytes(function):
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as trace:
        function()
    events = [event for event in trace.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))


@pytest.mark.parametrize(("kind", "options"), [("na", WIDE["na"]), ("hca", WIDE["hca"]), ("csa", {}), ("msa", {})])
@torch.no_grad()
def test_ragged_rows_take_about_what_they_take_apart(kind, options):
    layer, lengths = make(kind, **options), LENGTHS
    feed_packed(layer, cache := layer.new_cache(), lengths)
    assert cache.nbytes <= 2.5 * bytes_apart(layer, lengths)
    layer(make_input(len(lengths), 1), cache=cache)
    feed_packed(layer, cache, added := [row % 2 for row in range(len(lengths))])
    lengths = [length + 1 + more for length, more in zip(lengths, added, strict=True)]
    cache.reserve(5)
    layer(make_input(len(lengths), 1), cache=cache)
    assert cache.nbytes <= 2.5 * bytes_apart(layer, [length + 5 for length in lengths])
    rows = [0, 3, 99] * 40
    assert cache.fork(rows).nbytes <= 2.5 * bytes_apart(layer, [lengths[row] + 5 for row in rows])


@every_kind
def test_with_gradients_there_is_no_spare_room_and_on_the_cpu_none_for_padding(kind):
    layer, lengths = make(kind), [20, 1, 1, 1]
    apart, mask = bytes_apart(layer, lengths), torch.arange(20) < torch.tensor(lengths)[:, None]
    feed_packed(layer, cache := layer.new_cache(), lengths)
    assert cache.nbytes == apart
    layer.cpu()(make_input(4, 20).cpu(), mask, cache=(cache := layer.new_cache()))
    assert cache.nbytes == apart


@every_kind
def test_a_long_drop_frees_memory_and_keeps_gradients(kind):
    layer, x = make(kind), make_input(1, 400)
    layer(x, cache=(cache := layer.new_cache(rollback=400)))
    before = cache.nbytes
    with torch.inference_mode():
        cache.drop(391)
    assert cache.nbytes < before / 8
    results = layer(x[:, 9:12], cache=cache), layer(x[:, :12])[:, 9:]
    assert_close(*results, EXACT)
    assert_close(*(torch.autograd.grad(y.square().sum(), x)[0] for y in results), EXACT)


@torch.no_grad()
def test_rows_that_grow_in_turn_are_written_in_place():
    layer, rows = make("msa"), 4
    feed_packed(layer, cache := layer.new_cache(), [1] * (rows - 1) + [2 * LONG])
    keys = cache.stores["attention"].tensors[0]
    for row in range(rows):
        feed_packed(layer, cache, [30 * (other == row) for other in range(rows)])
    assert cache.stores["attention"].tensors[0] is keys


@pytest.mark.parametrize("kind", ["na", "csa"])
@torch.no_grad()
def test_short_documents_add_little_to_the_peak_of_a_call(kind):
    layer = make(kind).cpu()
    alone = peak_bytes(partial(feed_packed, layer, None, [TOKENS]))
    for cache in (None, layer.new_cache()):
        assert peak_bytes(partial(feed_packed, layer, cache, LENGTHS)) <= 1.5 * alone


@indexed_kinds
@torch.no_grad()
def test_a_step_of_ragged_rows_peaks_like_one_of_even_rows(kind):
    layer, peaks = make(kind, torch.float32).cpu(), []
    for lengths in ([3] * 400, [1] * 399 + [801]):
        feed_packed(layer, cache := layer.new_cache(), lengths)
        peaks.append(peak_bytes(partial(layer, make_input(400, 1, torch.float32).cpu(), cache=cache)))
    assert peaks[1] <= 2 * peaks[0]


@pytest.mark.parametrize("window", [None, 4096])
@torch.no_grad()
def test_levels_hold_the_tokens_and_one_tail(window):
    layer = make_cascade(window=window)
    feed_packed(layer, cache := layer.new_cache(), LENGTHS)
    per_token = bytes_apart(layer, [1])
    assert cache.nbytes == TOKENS * per_token
    for _ in range(6):
        feed_packed(layer, cache, [1] * len(LENGTHS))
    cache.reserve(2)
    assert cache.nbytes == (TOKENS + 8 * len(LENGTHS)) * per_token


def test_one_long_branch_does_not_widen_a_prefix_tree():
    model = make_model(mixers=["minimax_sparse", {"type": "neighborhood", "kernel_size": 4096}]).cpu()
    peaks = []
    for lengths in ([TOKENS], LENGTHS):
        tokens = torch.randint(VOCAB_SIZE, (len(lengths), 1 + max(lengths)))
        tokens[:, 0], mask = 0, torch.arange(tokens.shape[1]) <= torch.tensor(lengths)[:, None]
        peaks.append(peak_bytes(partial(shared_prefix_logprobs, model, tokens, mask)))
    assert peaks[1] <= 1.5 * peaks[0]


@pytest.fixture
def no_padding_is_cheap(monkeypatch):
    for module in (pattern, tiling):
        monkeypatch.setattr(module, "FEW_SCORES", 0)


@pytest.mark.usefixtures("no_padding_is_cheap")
@pytest.mark.parametrize(("kind", "dense"), [("csa", False), ("msa", False), ("msa", True)])
def test_pieces_and_tiles_of_many_shapes_match_the_oracle(kind, dense):
    layer, lengths = make(kind, dense=dense), [1, 17, 0] + [1] * 14
    x, cu_seqlens = make_input(1, sum(lengths)), torch.tensor([0, *accumulate(lengths)])
    assert_matches_oracle(layer, x, *run(layer, x, cu_seqlens=cu_seqlens), cu_seqlens=cu_seqlens)


@indexed_kinds
def test_a_step_of_ragged_rows_on_triton(kind):
    layer, results = make(kind, torch.float32, backend="torch"), []
    past, x = make_input(1, 18, torch.float32), make_input(3, 1, torch.float32)
    layer(past, cu_seqlens=torch.tensor([0, 3, 3, 18]), cache=(cache := layer.new_cache()))
    for layer.backend in ("triton", "torch"):
        output, loss = run(layer, x, cache=cache.fork([2, 1, 0]))
        total = output.square().sum() + (0 if loss is None else loss)
        results.append([output, *torch.autograd.grad(total, [past, x, *layer.parameters()], retain_graph=True)])
    for found, expected in zip(*results, strict=True):
        assert_close(found, expected, TOLERANCE[torch.float32])


@pytest.mark.parametrize("masks_are_read", [True, False])
@every_kind
def test_random_ragged_calls_equal_one_pass_and_a_snapshot_undoes_each(kind, masks_are_read, monkeypatch):
    if not masks_are_read:  # as on a GPU
        for module in (sparse_cache, timeline):
            monkeypatch.setattr(module, "length_bounds", lambda lengths, counted, had_mask: counted)
    layer, rng = make(kind), random.Random(f"{kind} {masks_are_read}")
    lengths = rng.sample([0, 1, 3, 22], 4)
    x, cache = make_input(1, sum(lengths)).detach(), layer.new_cache()
    layer(x, cu_seqlens=torch.tensor([0, *accumulate(lengths)]), cache=cache)
    one = Tracked(cache, list(x[0].split(lengths)))
    for action in rng.choices(["feed", "undo", "drop", "fork", "reserve", "rollback"], [5, 2, 2, 2, 1, 2], k=16):
        with rng.choice([*MODES.values(), torch.no_grad])():
            if action == "feed":
                one.feed(layer, rng)
            elif action == "undo":
                snapshot = vars(one.cache).copy()
                layer(torch.full_like(make_input(len(one.rows), rng.choice([1, 7])), torch.nan), cache=one.cache)
                vars(one.cache).update(snapshot)
            elif action == "drop":
                one.drop(rng.randint(0, one.droppable))
            elif action == "fork":
                rows = rng.choices(range(len(one.rows)), k=4)
                forked = one.cache.fork(torch.tensor(rows, device=DEVICE))
                one = Tracked(forked, [one.rows[row] for row in rows], one.droppable)
            elif action == "reserve":
                one.cache.reserve(rng.randint(0, 12))
            else:
                one.cache.rollback = rng.choice([0, 9])
                one.droppable = min(one.droppable, one.cache.rollback)
    one.feed(layer, rng)


@pytest.mark.gpu
@every_kind
@torch.no_grad()
def test_ragged_rows_never_wait_for_the_gpu(kind):
    layer, x = make(kind, torch.float32), make_input(3, 40, torch.float32)
    mask = torch.rand(3, 40, device=DEVICE) < 0.7

    def decode():
        cache = layer.new_cache()
        layer(x[:1], cu_seqlens=torch.tensor([0, 1, 1, 40]), cache=cache)
        cache = cache.fork([2, 0, 1])
        cache.rollback = 2
        for time in range(40):
            layer(x[:, time : time + 1], mask[:, time : time + 1], cache=cache)
        cache.drop(2)

    decode()  # compiles the kernels
    with no_waiting_for_the_gpu():
        decode()
