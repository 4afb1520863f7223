import copy
import pickle
import random
from itertools import accumulate

import pytest
import torch

from fla_layers.layers import LevelCache
from tests.helpers import DEVICE, TOLERANCE, assert_close, no_waiting_for_the_gpu
from tests.oracles import keep_last, softmax_attention

EXACT = TOLERANCE[torch.float64]
HEADS, KV_HEADS, HEAD_SIZE = 4, 2, 16
BYTES_PER_TOKEN = 2 * KV_HEADS * HEAD_SIZE * 8


def make_qkv(batch, time, dtype=torch.float64, value_size=HEAD_SIZE):
    shapes = (HEADS, HEAD_SIZE), (KV_HEADS, HEAD_SIZE), (KV_HEADS, value_size)
    return [torch.randn(batch, time, *shape).to(DEVICE, dtype) for shape in shapes]


class Mirror:
    """A cache, beside a plain list of each row's (key, value) pairs with None for a masked token."""

    def __init__(self, rows, rollback=0, dtype=torch.float64, backend="auto", value_size=HEAD_SIZE, **options):
        self.cache, self.rows, self.droppable = LevelCache(rollback), [[] for _ in range(rows)], 0
        self.dtype, self.backend, self.value_size, self.options = dtype, backend, value_size, options
        self.leaves, self.losses = [], []  # shared with forks

    def feed(self, time, masked=False, lengths=None, gradients=False):
        """Checks a call of `time` tokens in each row, or of packed sequences of `lengths`."""
        inputs = make_qkv(
            *((len(self.rows), time) if lengths is None else (1, sum(lengths))), self.dtype, self.value_size
        )
        real = torch.rand(inputs[0].shape[:2]) < (0.6 if masked else 2)
        for x in inputs:
            x[~real] = torch.nan
            x.requires_grad_(gradients)
        cu_seqlens = None if lengths is None else torch.tensor([0, *accumulate(lengths)])
        with torch.set_grad_enabled(gradients):
            mask = real.to(DEVICE) if masked else None
            output = self.cache.attend(*inputs, mask, cu_seqlens, backend=self.backend, **self.options)
        expected = self.recompute(inputs, real, lengths or [time] * len(self.rows))
        assert_close(output, expected, TOLERANCE[self.dtype])
        self.check_lengths()
        self.droppable = min(self.droppable + time, self.cache.rollback)
        if gradients:
            self.leaves += inputs
            cotangent = torch.randn_like(output)
            self.losses.append(((output * cotangent).sum(), (expected * cotangent.cpu()).sum()))

    def recompute(self, inputs, real, lengths):
        q, k, v = (x.flatten(0, 1).double().cpu() for x in inputs)
        owners = [row for row, length in zip(self.rows, lengths, strict=True) for _ in range(length)]
        expected = q.new_zeros(*q.shape[:2], v.shape[2])
        for token, (row, is_real) in enumerate(zip(owners, real.flatten().tolist(), strict=True)):
            row.append((k[token], v[token]) if is_real else None)
            if is_real:
                past = (torch.stack(part) for part in zip(*filter(None, row), strict=True))
                expected[token] = self.last_query(q[token], *past)
        return expected.unflatten(0, inputs[0].shape[:2])

    def last_query(self, q, k, v):
        options = {name: x.cpu() if torch.is_tensor(x) else x for name, x in self.options.items()}
        visible = keep_last(torch.ones(1, len(k), dtype=torch.bool), options.pop("window", None))
        return softmax_attention(q[None], k, v, visible, **options)[0][0]

    def check_lengths(self):
        assert self.cache.lengths.tolist() == [sum(token is not None for token in row) for row in self.rows]

    def check_gradients(self):
        # The oracle's graph spans CPU and GPU, and the autograd engine of torch 2.11 then races between its threads.
        @torch.autograd.set_multithreading_enabled(False)
        def total(losses):
            loss = sum(losses) + 0 * sum(x.nan_to_num().sum() for x in self.leaves)
            return torch.cat([gradient.flatten() for gradient in torch.autograd.grad(loss, self.leaves)])

        assert_close(*map(total, zip(*self.losses, strict=True)), TOLERANCE[self.dtype])

    def branch(self, cache, rows):
        other = copy.copy(self)
        other.cache, other.rows = cache, rows
        return other

    def fork(self, rows):
        return self.branch(self.cache.fork(rows), [list(self.rows[row]) for row in rows])

    def detach(self):
        rows = [[token and tuple(x.detach() for x in token) for token in row] for row in self.rows]
        return self.branch(self.cache.detach(), rows)

    def drop(self, n):
        self.cache.drop(n)
        self.rows, self.droppable = [row[: len(row) - n] for row in self.rows], self.droppable - n
        self.check_lengths()


@pytest.mark.parametrize("seed", range(24))
@pytest.mark.slow_if(lambda seed: seed >= 12)
def test_any_history_equals_recomputing_each_row(seed, monkeypatch):
    torch.manual_seed(seed)
    choose = random.Random(seed)
    if seed % 4:  # so that short histories fill tails, and hold levels too long to join
        monkeypatch.setattr("fla_layers.layers.caches.levels._FIRST_TAIL", 2)
        monkeypatch.setattr("fla_layers.layers.caches.level_compaction.SHORT", 2)
    rollback, window = choose.choice([0, 6]), choose.choice([None, None, 1, 3, 9])
    options = {"value_size": 6, "softcap": 1.5, "sink": torch.randn(HEADS, device=DEVICE)} if seed % 3 == 1 else {}
    mirrors = [Mirror(choose.randint(1, 3), rollback, window=window, scale=choose.choice([None, 0.4]), **options)]
    mirrors[0].feed(4, gradients=True)
    for _ in range(45):
        mirror = mirrors[-1] if choose.random() < 0.8 else choose.choice(mirrors)
        call = {"masked": choose.random() < 0.4, "gradients": choose.random() < 0.3}
        action = choose.choice(["steps", "steps", "chunk", "fork", "fork", "drop or pack", "reserve", "detach"])
        if action == "steps":
            for _ in range(choose.randint(1, 4)):
                mirror.feed(1, **call)
        elif action == "chunk":
            mirror.feed(choose.choice([0, 2, 3, 8]), **call)
        elif action == "fork":
            mirrors.append(mirror.fork(choose.choices(range(len(mirror.rows)), k=choose.randint(1, 4))))
        elif action == "detach":
            mirrors.append(mirror.detach())
        elif action == "reserve":
            mirror.cache.reserve(choose.randint(0, 5))
        elif rollback:
            mirror.drop(choose.randint(0, mirror.droppable))
        else:
            mirror.feed(0, lengths=[choose.choice([0, 0, 1, 5]) for _ in mirror.rows], **call)
    for mirror in mirrors:
        mirror.feed(1, gradients=True)
    mirrors[0].check_gradients()


@pytest.mark.parametrize(("dtype", "options"), [(torch.float32, {"value_size": 6}), (torch.float16, {"window": 6})])
def test_levels_and_tails_on_triton(dtype, options):
    mirror = Mirror(2, rollback=2, dtype=dtype, backend="triton", **options)
    mirror.feed(9, masked=True, gradients=True)
    mirror = mirror.fork([1, 0, 1])
    mirror.feed(1, masked=True)
    mirror.feed(1)
    mirror.drop(1)
    mirror.feed(3, gradients=True)
    mirror.check_gradients()


def test_a_step_keeps_the_gradient_of_a_sink_that_alone_needs_one():
    sink = torch.randn(HEADS, dtype=torch.float64, device=DEVICE, requires_grad=True)
    mirror, step = Mirror(2, sink=sink), make_qkv(2, 1)
    mirror.feed(5)
    output = mirror.cache.attend(*step, sink=sink)
    expected = mirror.recompute(step, torch.ones(2, 1), [1, 1])
    mirror.feed(1)  # must not write where the backward pass reads
    assert_close(*(torch.autograd.grad(x.sum(), sink)[0] for x in (output, expected)), EXACT)


def addresses(cache):
    return [x.data_ptr() for level in cache.levels for x in (level.k, level.v)]


def test_forks_and_appends_copy_no_keys():
    cache = LevelCache()
    cache.attend(*make_qkv(2, 300))
    prompt = addresses(cache)
    cache = cache.fork([1, 0, 1, 1, 0, 1])
    assert (addresses(cache), cache.nbytes) == (prompt, 600 * BYTES_PER_TOKEN)
    for _ in range(200):
        before = addresses(cache)
        cache.attend(*make_qkv(6, 1))
        assert addresses(cache)[: len(before)] == before
    assert len(cache.levels) == 3
    assert cache.nbytes == (600 + 6 * (64 + 128 + 256)) * BYTES_PER_TOKEN


def test_a_view_is_neither_kept_alive_nor_trusted():
    cache, twin, wide = LevelCache(), LevelCache(), torch.randn(3, 1, 5, KV_HEADS, HEAD_SIZE).to(DEVICE).double()
    cache.attend(*wide)
    twin.attend(*wide.clone())
    wide.zero_()
    assert cache.nbytes == 5 * BYTES_PER_TOKEN
    step = make_qkv(1, 1)
    assert torch.equal(cache.attend(*step), twin.attend(*step))


@pytest.mark.parametrize("search", ["random beams", "beams that never meet", "chunks"])
def test_levels_stay_few_and_the_prompt_stays_shared(search):
    cache, choose, most = LevelCache(), random.Random(0), 0
    cache.attend(*make_qkv(1, 400))
    prompt, cache = addresses(cache), cache.fork([0] * 4)
    for _ in range(300):
        if search != "chunks":
            cache = cache.fork(choose.choices(range(4), k=4) if search == "random beams" else [1, 2, 3, 0])
        cache.attend(*make_qkv(4, 2 if search == "chunks" else 1))
        most = max(most, len(cache.levels))
        if search != "random beams":  # there, all that the beams have in common may join it
            assert addresses(cache)[:2] == prompt
    assert most <= 7
    own = 4 * 600 if search == "chunks" else 4 * 300 + 4 * 4 * 64
    assert 700 * BYTES_PER_TOKEN <= cache.nbytes <= (400 + own + 4 * 64) * BYTES_PER_TOKEN


@pytest.mark.parametrize("time", [1, 7, 500])
@pytest.mark.parametrize("masked", [False, True])
def test_a_window_bounds_the_memory(time, masked):
    cache, mask = LevelCache(rollback=3), torch.ones(2, time, device=DEVICE) if masked else None
    for call in range(-(-400 // time)):
        if masked and call == 3:
            mask[0] = 0  # this row's last keys stay in reach for ever
        cache.attend(*make_qkv(2, time), mask, window=10)
        assert cache.nbytes <= 2 * 3 * 64 * BYTES_PER_TOKEN


def test_reserved_steps_keep_their_tensors_and_a_short_level_joins_the_tail(monkeypatch):
    from fla_layers.layers.caches import levels

    mirror, seen, op = Mirror(1), [], levels.cascade_attention
    mirror.feed(40)
    mirror = mirror.fork([0, 0, 0])
    mirror.feed(0, lengths=[3, 0, 5])
    mirror.cache.reserve(70)
    assert mirror.cache.nbytes == (40 + 3 * 75) * BYTES_PER_TOKEN

    def spy(q, levels, **options):
        seen.append(tuple((x.data_ptr(), x.shape) for level in levels for x in level if torch.is_tensor(x)))
        return op(q, levels, **options)

    monkeypatch.setattr(levels, "cascade_attention", spy)
    for step in range(70):
        mirror.cache.reserve(70 - step)
        mirror.feed(1, masked=step % 9 == 0)
    assert (len(seen), len(set(seen)), len(mirror.cache.levels)) == (70, 1, 1)
    mirror.feed(1)


@pytest.mark.parametrize(("rows", "keeps_order"), [([0, 0, 1, 1], False), ([0, 1, 0, 1], True)])
def test_reserving_gives_up_a_tree_order_that_only_the_short_level_needed(rows, keeps_order):
    mirror = Mirror(2)
    mirror.feed(80)
    mirror = mirror.fork(rows)
    mirror.feed(0, lengths=[3, 0, 5, 2])
    mirror = mirror.fork([1, 0, 3, 2])
    mirror.cache.reserve(3)
    assert (mirror.cache._tree_order is not None) == keeps_order
    mirror.feed(1, masked=True)
    mirror.fork([3, 0]).feed(2)


def test_room_can_be_reserved_before_the_first_call():
    cache = LevelCache()
    cache.reserve(100)
    assert (cache.lengths, cache.batch_size, cache.nbytes) == (None, None, 0)
    for time in (5, 1):
        cache.attend(*make_qkv(2, time))
    assert cache.nbytes == 2 * 105 * BYTES_PER_TOKEN
    cache.reset()
    assert (cache.lengths, cache.batch_size, cache.nbytes) == (None, None, 0)


@pytest.mark.parametrize("copied_inside", [False, True])
@pytest.mark.parametrize("time", [1, 3])
def test_a_cache_from_inference_mode_continues_outside_it(copied_inside, time):
    mirror = Mirror(2)
    with torch.inference_mode():
        mirror.feed(5, masked=True)
        mirror = mirror.fork([1, 0, 1])
        mirror.feed(1)
        if copied_inside:
            mirror.cache = copy.deepcopy(mirror.cache)
    mirror.feed(1)
    mirror.feed(time, gradients=True)
    mirror.check_gradients()


def test_room_reserved_in_inference_mode_serves_outside_it():
    mirror = Mirror(2)
    with torch.inference_mode():
        mirror.feed(5)
        mirror.cache.reserve(3)
    mirror.feed(1)
    assert mirror.cache.nbytes == 2 * 8 * BYTES_PER_TOKEN


def test_replaying_a_step_cannot_reach_a_fork():
    mirror, step = Mirror(2), make_qkv(2, 1, torch.float64)
    mirror.feed(5)
    mirror.cache.reserve(3)
    tail = mirror.cache._tail
    forked = mirror.fork([0, 1, 1])
    # What a graph captured before the fork would do.
    tail.append(step[1][:, 0], step[2][:, 0], None, "auto")
    forked.feed(1)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))], ids=["deepcopy", "pickle"])
def test_a_copy_is_whole_and_independent(clone):
    mirror = Mirror(2)
    mirror.feed(5)
    mirror.feed(1)
    twin = mirror.branch(clone(mirror.cache), [list(row) for row in mirror.rows])
    for branch in (mirror, twin, mirror, twin):
        branch.feed(1)


def test_autocast_may_start_and_stop_between_calls():
    inputs, cache, outputs = make_qkv(2, 8, torch.float32), LevelCache(), []
    for part, enabled in [(slice(0, 4), False), (slice(4, 5), False), (slice(5, 7), True), (slice(7, 8), False)]:
        with torch.autocast(DEVICE, torch.float16, enabled=enabled):
            outputs.append(cache.attend(*(x[:, part] for x in inputs)))
        assert outputs[-1].dtype == (torch.float16 if enabled else torch.float32)
    expected = Mirror(2).recompute(inputs, torch.ones(2, 8), [8, 8])
    assert_close(torch.cat(outputs, 1), expected, TOLERANCE[torch.float16])


@pytest.mark.parametrize("past", [[], [5], [5, 1]], ids=str)
@pytest.mark.parametrize("time", [1, 3])
@pytest.mark.parametrize("masked", [False, True])
def test_a_failed_call_changes_nothing(past, time, masked):
    mirror = Mirror(2, rollback=9)
    for length in past:
        mirror.feed(length)
    rows = 2 if past else 3
    with pytest.raises(TypeError, match="backend='triton'"):
        mask = torch.ones(rows, time, device=DEVICE) if masked else None
        mirror.cache.attend(*make_qkv(rows, time), mask, backend="triton")
    with pytest.raises(ValueError, match="n is"):
        mirror.cache.drop(sum(past) + 1)
    mirror.feed(1)


def test_a_fork_may_have_no_rows():
    cache = LevelCache()
    cache.attend(*make_qkv(2, 3))
    cache = cache.fork([])
    cache.reserve(4)
    assert cache.attend(*make_qkv(0, 1)).shape == (0, 1, HEADS, HEAD_SIZE)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"q": torch.zeros(2, 4, 16)}, ValueError, "q has shape"),
        ({"q": torch.zeros(2, 1, 4, 16).half()}, TypeError, "q, k and v have dtypes"),
        ({"q": torch.zeros(2, 1, 3, 16)}, ValueError, "heads"),
        ({"k": torch.zeros(2, 1, 1, 16)}, ValueError, "k has shape"),
        ({"k": None}, TypeError, "k must be a tensor"),
        ({"v": torch.zeros(2, 2, 2, 16)}, ValueError, "v has shape"),
        ({"v": torch.zeros(2, 1, 2, 16, device="meta")}, ValueError, "v is on meta"),
        ({"v": torch.zeros(2, 1, 2, 8)}, ValueError, "v has shape .*value_size=16"),
        ({"sink": 1.0}, TypeError, "sink must be a tensor"),
        ({"sink": torch.zeros(2)}, ValueError, "sink has shape"),
        ({"softcap": -1.0}, ValueError, "softcap is -1.0"),
        ({"mask": torch.ones(2, 4)}, ValueError, "mask has shape"),
        ({"cu_seqlens": torch.tensor([0, 1, 1])}, ValueError, "batch size 1"),
        ({"window": 0}, ValueError, "window is 0"),
        ({"window": 8}, ValueError, "window is 8, expected None"),
        ({"scale": "1"}, TypeError, "scale"),
        ({"backend": "cuda"}, ValueError, "backend"),
    ],
)
def test_bad_calls_are_refused_by_name(change, error, message):
    cache, call = LevelCache(), {name: x.cpu() for name, x in zip("qkv", make_qkv(2, 1, torch.float32), strict=True)}
    cache.attend(**call)
    with pytest.raises(error, match=message):
        cache.attend(**call | change)
    assert cache.lengths.tolist() == [1, 1]


@pytest.mark.gpu
@pytest.mark.parametrize("window", [None, 20])
def test_reserved_steps_never_wait_for_the_gpu(window):
    cache, step, mask = LevelCache(), make_qkv(3, 1, torch.float16), torch.ones(3, 1, device=DEVICE)
    cache.attend(*make_qkv(2, 50, torch.float16), window=window)
    cache = cache.fork([1, 0, 1])
    cache.reserve(80)
    cache.attend(*step, window=window)
    with no_waiting_for_the_gpu():
        for _ in range(79):
            cache.attend(*step, mask, window=window)
        lengths = cache.lengths
    assert lengths.tolist() == [130] * 3
