"""What only a GPU can show: size, races, graphs and compilation."""

import pytest
import torch

from fla_layers.ops import chunk_global_cumsum, chunk_local_cumsum, cumsum, normed_cumsum
from tests.helpers import assert_close, no_waiting_for_the_gpu
from tests.ops.covering import covering
from tests.ops.cumsum.harness import assert_distribution, assert_sums, random_values, weights

pytestmark = pytest.mark.gpu
LONG_SHAPES = [(1, 2**23 + 4), (3, 2**21 + 1), (1, 2**16, 128), (2, 2**17 + 5, 20), (1, 2**20, 3), (2048, 4100)]


def packed_sums(x, offsets, backend="auto", reverse=False):
    return chunk_global_cumsum(x, None, reverse, offsets, False, backend=backend)


def test_past_32_bit_offsets():
    """In one row, in many, and in columns. One test, as each needs much of a card."""
    storage = torch.randint(-3, 4, (2**31 + 2**22,), device="cuda", dtype=torch.int8)
    for shape in [(1, -1), (2**17, -1), (-1, 64), (1, -1, 128), (-1, 256, 1024), (1, 4, -1)]:
        x = storage.view(shape)
        for reverse in (False, True):
            sums = cumsum(x, dtype=torch.int32, reverse=reverse)
            first, rest, previous = (-1, slice(-1), slice(1, None)) if reverse else (0, slice(1, None), slice(-1))
            assert torch.equal(sums[:, first], x[:, first].int())
            assert (sums[:, rest] - sums[:, previous]).eq_(x[:, rest]).all(), (shape, reverse)
            del sums
    shares = normed_cumsum(storage.eq_(3))
    assert shares[-1] == 1
    assert (shares[1:] >= shares[:-1]).all()
    assert abs(shares[2**31] - 2**31 / len(storage)) < 1e-4
    del storage, x, shares
    torch.cuda.empty_cache()


@pytest.mark.parametrize("shape", [(300, 256, 70), (300, 256, 70, 4)])
def test_more_than_65535_heads_in_the_batch(shape):
    x = torch.randn(shape, device="cuda")
    assert_sums(chunk_global_cumsum(x), x, 2)
    assert_sums(chunk_local_cumsum(x, 64)[:, :, 64:], x[:, :, 64:], 2)


@covering(12, shape=LONG_SHAPES, dtype=[torch.bfloat16, torch.float32, torch.float64, torch.int64])
def test_long_scans(shape, dtype):
    x = random_values(shape, dtype)
    for reverse in (False, True):
        assert_sums(cumsum(x, reverse=reverse), x, 1, reverse)


@covering(8, shape=[*LONG_SHAPES, (4000, 1000), (500, 60, 64)], dtype=[torch.float32, torch.float64])
def test_long_distributions(backend, shape, dtype):
    x = weights(shape, dtype)
    assert_distribution(normed_cumsum(x, 1, backend=backend), x, 1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("inner", [1, 2, 8, 32])
def test_distributions_stay_flat_across_whole_tiles_of_zeros(inner, dtype):
    """Among them tiles that close a window, whose two ends are summed by different programs."""
    x = torch.rand(64, 64, 8192 // inner, inner, device="cuda", dtype=dtype)
    x = (x * (torch.rand(64, 64, 1, 1, device="cuda") < 0.5)).flatten(1, 2)
    assert_distribution(normed_cumsum(x, 1), x, 1)


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("inner", [1, 32, 512])
def test_long_packed_sequences(inner, reverse):
    length = 2**23 // inner
    x = torch.randn(1, length, inner, device="cuda")
    cuts = torch.cat([torch.randint(length // 8, (300,)), torch.tensor([length // 2] * 2)]).sort().values
    offsets = torch.tensor([0, *cuts, length], device="cuda")
    pieces = x.double().tensor_split(cuts, 1)
    expected = torch.cat([part.flip(1).cumsum(1).flip(1) if reverse else part.cumsum(1) for part in pieces], 1)
    assert_close(packed_sums(x, offsets, reverse=reverse), expected, 1e-6)


@pytest.mark.parametrize("shape", [(1, 2**24, 1), (8, 2**20, 1), (1, 2**15, 128)], ids=str)
def test_a_hundred_repeats_on_competing_streams_give_the_same_bits(backend, shape):
    torch.use_deterministic_algorithms(False)  # which would hide how torch's own scan varies
    x = torch.randn(shape, device="cuda")
    positive, offsets = x.abs(), torch.tensor([0, 1000, shape[1]], device="cuda")

    def scans():
        return [
            cumsum(x, backend=backend),
            cumsum(x, reverse=True, backend=backend),
            normed_cumsum(positive, 1, backend=backend),
            packed_sums(x[:1], offsets, backend),
        ]

    first, streams, same = scans(), [torch.cuda.Stream() for _ in range(4)], []
    torch.cuda.synchronize()
    for repeat in range(100):
        with torch.cuda.stream(streams[repeat % 4]):
            same += [(a == b).all() for a, b in zip(scans(), first, strict=True)]
    torch.cuda.synchronize()
    assert torch.stack(same).all()


def test_graph_replay_follows_changed_input(backend):
    x, offsets = torch.rand(1, 2**21, 1, device="cuda"), torch.tensor([0, 5, 2**21], device="cuda")

    def scans():
        return cumsum(x, backend=backend), normed_cumsum(x, 1, backend=backend), packed_sums(x, offsets, backend)

    scans()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        sums, shares, packed = scans()
    for cut in (70000, 9, 2**20):
        x.uniform_()
        offsets[1] = cut
        graph.replay()
        assert_sums(sums, x, 1)
        assert_distribution(shares, x, 1)
        assert_sums(packed[:, cut:], x[:, cut:], 1)


def test_no_host_sync(backend):
    x = torch.rand(1, 2**18, 1, device="cuda", requires_grad=True)
    offsets = torch.tensor([0, 5, 2**18], device="cuda")
    with no_waiting_for_the_gpu():
        sums = cumsum(x, backend=backend)
        (sums + normed_cumsum(x, 1, backend=backend) + packed_sums(x, offsets, backend)).sum().backward()
    assert_sums(sums, x, 1)


@pytest.mark.parametrize("reverse", [False, True])
def test_bad_boundaries_do_not_hang(unchecked_tables, reverse):
    x = torch.randn(1, 2**18, 32, device="cuda")
    for _ in range(20):
        packed_sums(x, torch.randint(-(2**17), 2**19, (500,), device="cuda"), reverse=reverse)
    assert_sums(packed_sums(x, torch.tensor([0, 2**18], device="cuda"), reverse=reverse), x, 1, reverse)


def test_new_lengths_compile_nothing(monkeypatch):
    import triton

    def run(length):
        x = torch.rand(2, length, 64, device="cuda")
        cumsum(x), normed_cumsum(x, 1)

    run(100), run(5000)  # one for each kernel
    compiled = []
    monkeypatch.setattr(triton.knobs.runtime, "jit_post_compile_hook", lambda **info: compiled.append(info["repr"]))
    for length in [128, 4096, *range(65, 9000, 199)]:
        run(length)
    assert compiled == []
    cumsum(torch.ones(1, 9, 33, device="cuda", dtype=torch.int16), dtype=torch.float64)  # as no other test does
    assert compiled, "the hook must see a kernel that is new"
