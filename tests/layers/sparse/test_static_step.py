"""One-token calls within a reservation, which write in place so that a CUDA graph can replay them."""

from copy import copy
from itertools import accumulate

import pytest
import torch

from fla_layers.layers.parts.norms import OffsetRMSNorm, RMSNorm
from fla_layers.layers.parts.rotary import Yarn
from fla_layers.layers.sparse import cache as sparse_cache
from fla_layers.layers.sparse.rope import FusedRotary, Rope, TableRotary
from fla_layers.ops.sparse.kernels import step_lists
from fla_layers.ops.sparse.pytorch import top_k
from tests.helpers import DEVICE, TOLERANCE, assert_close, no_waiting_for_the_gpu
from tests.layers.sparse import oracle
from tests.layers.sparse.support import EXACT, INDEXED, every_kind, indexed_kinds, make, randomise, run
from tests.layers.support import feed, layer_tolerance, make_input, make_mask


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


def defined(layer, x, mask=None):
    """By the float64 oracle."""
    weights = {name: weight.double().cpu() for name, weight in layer.state_dict().items()}
    call = {} if mask is None else {"attention_mask": mask.cpu()}
    return oracle.mix_batch(lambda row: layer.definition(weights, row), x.double().cpu(), **call)[0]


def addresses(cache):
    return [x.data_ptr() for store in cache.stores.values() for x in (cache.lengths, *store.tensors)]


def steps(layer, cache, x, mask=None):
    """Reserves for the tokens of `x`, and feeds them one by one. None may move a tensor."""
    cache.reserve(x.shape[1])
    before = addresses(cache)
    output = feed(layer, cache, x, [1] * x.shape[1], mask)
    assert cache.steps_in_place and addresses(cache) == before
    return output


def prefilled(layer, x, lengths):
    """A cache with the first `lengths` tokens of the rows of `x`."""
    packed = torch.cat([row[:length] for row, length in zip(x, lengths, strict=True)])[None]
    layer(packed, cu_seqlens=torch.tensor([0, *accumulate(lengths)]), cache=(cache := layer.new_cache()))
    return cache


def following(x, lengths, count):
    return torch.stack([row[length : length + count] for row, length in zip(x, lengths, strict=True)])


@pytest.mark.parametrize("masks_are_read", [True, False], ids=["uneven", "even"])
@every_kind
def test_steps_through_reservations_and_masks_match_the_oracle(monkeypatch, kind, masks_are_read):
    if not masks_are_read:  # as on a GPU
        monkeypatch.setattr("fla_layers.layers.sparse.call.length_bounds", lambda lengths, counted, had_mask: counted)
    layer, x, mask = make(kind), make_input(5, 24), make_mask(24)
    x[mask == 0] = torch.nan
    cache, sizes = layer.new_cache(), [2, 1, 2, 14, 2, 3]
    outputs = [
        layer(part, own, cache=cache) if index in (0, 4) else steps(layer, cache, part, own)
        for index, (part, own) in enumerate(zip(x.split(sizes, 1), mask.split(sizes, 1), strict=True))
    ]
    assert_close(torch.cat(outputs, 1), defined(layer, x, mask), EXACT)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("na", {"kernel_size": 1}),
        ("na", {"dilation": 9, "qk_norm": True, "rotary_dim": 0}),
        ("hca", {"window": 1, "block_size": 1}),
        ("csa", {"block_size": 3, "dense": True}),
        ("msa", {"top_k": 1}),
    ],
)
def test_extreme_options_from_empty_rows(kind, options):
    layer, x = make(kind, **options), make_input(2, 11)
    assert_close(steps(layer, prefilled(layer, x, [0, 0]), x), layer(x), EXACT)


@pytest.mark.parametrize("lengths", [[14, 14], [2, 15]], ids=["even", "uneven"])
@every_kind
@pytest.mark.slow_if(lambda lengths: lengths[0] == lengths[1])
def test_steps_on_triton(kind, lengths):
    layer, x, count = make(kind, torch.float32, backend="torch"), make_input(2, 34, torch.float32), 2
    count = 19 if DEVICE == "cuda" else count
    cache, layer.backend = prefilled(layer, x, lengths), "triton"
    output = steps(layer, cache, following(x, lengths, count))
    assert_close(output, following(defined(layer, x), lengths, count), TOLERANCE[torch.float32])


@pytest.mark.parametrize(
    ("rope", "norm"),
    [
        (Rope(12, 100.0, Yarn(4.0, 64, attention_factor=1.3)), OffsetRMSNorm(20, 1e-3)),
        (Rope(6, 1e4, adjacent=True), RMSNorm(20, 1e-3)),
        (Rope(20, 1e4), torch.nn.LayerNorm(20)),
    ],
)
def test_the_rotary_kernel_is_exact_at_far_positions(rope, norm):
    x, positions = torch.randn(2, 1, 3, 20).to(DEVICE), torch.tensor([3, 2**26 + 1], device=DEVICE)
    fused, tables = FusedRotary.at(rope, positions), TableRotary(rope, positions[:, None], torch.float64)
    assert_close(fused.apply(x, randomise(norm).to(x)), tables.apply(x.double(), norm.double()), 1e-6)
    assert_close(fused.undo(x), tables.undo(x.double()), 1e-6)


@pytest.mark.parametrize(("width", "k"), [(140, 135), (600, 5)])
@pytest.mark.parametrize("own", [False, True])
def test_a_step_lists_what_the_sorted_choice_does(width, k, own):
    scores = torch.randint(-9, 9, (3, 1, 2, width)).float().to(DEVICE)  # with many ties
    positions = torch.tensor([1, 11, 4 * width - 1], device=DEVICE)
    counts = ((positions + (not own)) // 4).repeat_interleave(2)
    expected = torch.cat([counts[:, None]] * own + [top_k(scores.flatten(0, 2), counts, k - own)], 1)
    assert step_lists(scores, positions, k, 4, own).flatten(0, 2).sort()[0].tolist() == expected.sort()[0].tolist()


@indexed_kinds
def test_a_step_gives_the_indexer_loss(kind):
    layer, x = make(kind), make_input(2, 16)
    cache = prefilled(layer, x, [15, 15])
    expected = run(layer, x[:, 15:], cache=copy(cache))
    cache.reserve(1)
    assert_close(run(layer, x[:, 15:], cache=cache)[1], expected[1], EXACT)
    assert cache.steps_in_place


@every_kind
def test_copies_see_no_later_step_and_a_failed_step_changes_nothing(kind):
    def fail(*_):
        raise MemoryError

    layer, x = make(kind), make_input(2, 14)
    cache, expected = prefilled(layer, x, [10, 10]), layer(x)
    cache.reserve(9)
    layer(x[:, 10:11], cache=cache)
    last = layer.o_proj if kind in ("na", "msa") else layer.o_b_proj
    with last.register_forward_hook(fail), pytest.raises(MemoryError):
        layer(torch.full_like(x[:, :1], torch.nan), cache=cache)
    copies = [copy(cache), cache.fork([0, 1]), cache.detach()]
    feed(layer, cache, make_input(2, 6), [1] * 6)
    for other in copies:
        assert_close(feed(layer, other, x[:, 11:], [1, 2]), expected[:, 11:], EXACT)


@every_kind
def test_a_reservation_keeps_the_gradients_of_earlier_calls(kind):
    layer, x = make(kind), make_input(1, 12)
    with torch.enable_grad():
        cache = prefilled(layer, x, [11])
        cache.reserve(4)
        results = layer(x[:, 11:], cache=cache), layer(x)[:, 11:]
        assert_close(*(torch.autograd.grad(y.square().sum(), x)[0] for y in results), EXACT)


def test_steps_follow_autocast_and_outlast_their_reservation():
    layer, x = make("hca", torch.float32), make_input(2, 12, torch.float32)
    cache = prefilled(layer, x, [5, 5])
    cache.reserve(4)
    with torch.autocast(DEVICE, torch.bfloat16):
        first = feed(layer, cache, x[:, 5:7], [1, 1])
    assert cache.steps_in_place and first.dtype == torch.bfloat16
    output = torch.cat([first, feed(layer, cache, x[:, 7:], [1] * 5)], 1)
    assert_close(output, layer(x)[:, 5:], layer_tolerance(torch.bfloat16))


def test_only_what_is_kept_grows_with_a_reservation():
    layer = make("hca")
    cache = prefilled(layer, make_input(1, 8), [8])
    cache.reserve(4000)
    # An entry for every 4 tokens and a spare one, the window, and a block of values and logits.
    assert cache.nbytes == (4008 // 4 + 1 + 3 + 2 * 4) * 16 * 8


def test_a_window_stops_growing_once_it_is_reserved_whole():
    cache, grows = prefilled(make("na"), make_input(1, 2), [2]), []
    for tokens in (3, 4):
        cache.reserve(tokens)
        grows.append(cache.grows)
    assert grows == [True, False]


@pytest.mark.parametrize(("rollback", "tokens"), [(0, 0), (2, 5)])
def test_a_step_that_is_not_in_place_refuses_a_capture(monkeypatch, rollback, tokens):
    layer, x = make("na"), make_input(1, 4)
    layer(x, cache=(cache := layer.new_cache(rollback)))
    cache.reserve(tokens)
    monkeypatch.setattr(sparse_cache, "is_being_captured", lambda _: True)
    with pytest.raises(ValueError, match="cache cannot be captured in a CUDA graph, expected rollback=0, reserve"):
        layer(x[:, :1], cache=cache)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@every_kind
def test_a_graph_of_ones_own_replays_steps_and_the_cache_goes_on(kind, dtype):
    # Rounding may change a selection, so half precision takes all blocks.
    layer = make(kind, dtype, **{"top_k": 16} if kind in INDEXED and dtype.itemsize == 2 else {})
    x, mask, cache = make_input(5, 40, dtype), make_mask(40).bool(), layer.new_cache()
    outputs = [layer(x[:, :3], mask[:, :3], cache=cache)]
    cache.reserve(50)
    outputs.append(layer(x[:, 3:4], mask[:, 3:4], cache=cache))
    with no_waiting_for_the_gpu():
        outputs.append(layer(x[:, 4:5], mask[:, 4:5], cache=cache))
    token, is_real = x[:, :1].clone(), mask[:, :1].clone()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        output = layer(token, is_real, cache=cache)
    for time in range(5, 33):
        token.copy_(x[:, time : time + 1])
        is_real.copy_(mask[:, time : time + 1])
        graph.replay()
        outputs.append(output.clone())
    outputs.append(feed(layer, cache, x[:, 33:], [1, 6], mask[:, 33:]))
    assert_close(torch.cat(outputs, 1), defined(layer, x, mask), layer_tolerance(dtype))
