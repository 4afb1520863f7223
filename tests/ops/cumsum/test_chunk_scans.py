import random
from itertools import accumulate

import pytest
import torch

from fla_layers.ops import chunk_global_cumsum, chunk_local_cumsum
from fla_layers.ops.cumsum import plan
from fla_layers.runtime import sequences
from tests.helpers import DEVICE, TOLERANCE, assert_close
from tests.ops.covering import covering
from tests.oracles import running_sums


def scan(x, chunk_size, **options):
    """Within chunks, or over whole sequences if `chunk_size` is None."""
    options.setdefault("head_first", False)
    return chunk_local_cumsum(x, chunk_size, **options) if chunk_size else chunk_global_cumsum(x, **options)


def check(x, chunk_size, reverse, backend, boundaries=None, head_first=False, op=scan):
    x, exact = x.requires_grad_(), x.detach().double().requires_grad_()
    offsets = None if boundaries is None else torch.tensor(boundaries, device=DEVICE)
    axis = 2 if head_first else 1
    actual = op(x, chunk_size, reverse=reverse, offsets=offsets, head_first=head_first, backend=backend)
    expected = running_sums(exact.transpose(1, axis), chunk_size, reverse, boundaries).transpose(1, axis)
    assert actual.dtype == (torch.promote_types(x.dtype, torch.float32) if chunk_size else x.dtype)
    assert_close(actual, expected, TOLERANCE[actual.dtype])
    seed = torch.randn_like(actual)
    gradients = torch.autograd.grad(actual, x, seed) + torch.autograd.grad(expected, exact, seed.double())
    assert_close(*gradients, TOLERANCE[x.dtype], "gradient")


@covering(4, dim=[(), (70,)], head_first=[False, True], chunk_size=[64, None], reverse=[False, True])
def test_layouts(backend, dim, head_first, chunk_size, reverse):
    x = torch.randn(2, 70, 2, *dim, device=DEVICE)
    check(x.transpose(1, 2) if head_first else x, chunk_size, reverse, backend, head_first=head_first)


@covering(8, columns=[1, 2, 3, 8, 13, 32, 64], chunk_size=[7, None], reverse=[False, True])
def test_every_tile_in_half_precision(backend, columns, chunk_size, reverse):
    dtype = torch.bfloat16 if DEVICE == "cuda" and reverse else torch.float16  # the interpreter has no bfloat16
    length = 20 if chunk_size else 4096 // columns + 50
    check(torch.randn(1, length, columns, device=DEVICE, dtype=dtype), chunk_size, reverse, backend)


@covering(2, boundaries=[None, [0, 9, 40]], chunk_size=[7, None])
def test_pytorch_path_keeps_float64(chunk_size, boundaries):
    check(torch.randn(1, 40, 3, device=DEVICE, dtype=torch.float64), chunk_size, True, "torch", boundaries)


@pytest.mark.parametrize("seed", range(8))
def test_random_packings_and_chunk_sizes(backend, seed):
    rng = random.Random(seed)
    lengths = [rng.choice([0, 1, 64, rng.randint(2, 150)]) for _ in range(rng.randint(0, 4))] + [5]
    rng.shuffle(lengths)
    x = torch.randn(1, sum(lengths), 3, *rng.choice([(), (5,)]), device=DEVICE)
    chunk_size = [None, 1, 3, 16, 64, 100, 10**12, None][seed]
    check(x, chunk_size, seed % 2 == 1, backend, [0, *accumulate(lengths)])


@covering(2, index_dtype=[torch.int32, torch.int64], chunk_size=[4, 100])
def test_ready_made_table(backend, index_dtype, chunk_size):
    x = torch.randn(1, 12, 2, device=DEVICE)
    rows = [[0, 0], [2, 0], [2, 1], [2, 2]] if chunk_size == 4 else [[0, 0], [2, 0]]
    offsets, indices = (torch.tensor(table, dtype=index_dtype, device=DEVICE) for table in ([0, 3, 3, 12], rows))
    actual = scan(x, chunk_size, offsets=offsets, indices=indices, backend=backend)
    assert_close(actual, running_sums(x, chunk_size, boundaries=[0, 3, 3, 12]), 1e-6)


def test_tables_of_one_layout_are_read_and_checked_in_each_call(backend):
    x = torch.randn(1, 12, 2, device=DEVICE)

    def sums(boundaries, chunks):
        return scan(x, 8, offsets=torch.tensor(boundaries), indices=torch.tensor(chunks), backend=backend)

    for boundaries, chunks in ([0, 3, 12], [[0, 0], [1, 0], [1, 1]]), ([0, 10, 12], [[0, 0], [0, 1], [1, 0]]):
        assert_close(sums(boundaries, chunks), running_sums(x, 8, boundaries=boundaries), 1e-6)
    with pytest.raises(ValueError, match="offsets falls from 13 to 12"):
        sums([0, 13, 12], chunks)
    with pytest.raises(ValueError, match="rows that do not match offsets"):
        sums([0, 3, 12], chunks)


@covering(2, chunk_size=[64, None], offsets=[None, torch.tensor([0, 64])])
def test_reverse_is_not_total_minus_prefix(backend, chunk_size, offsets):
    x = torch.tensor([1e8] * 32 + [1.0] * 32, device=DEVICE).view(1, 64, 1)
    assert scan(x, chunk_size, reverse=True, offsets=offsets, backend=backend)[0, 32, 0] == 32


@pytest.mark.filterwarnings("ignore:invalid value")
@covering(4, chunk_size=[16, None], boundaries=[None, [0, 25, 150]], reverse=[False, True])
def test_inf_and_nan_reach_only_later_tokens(backend, chunk_size, boundaries, reverse):
    x = torch.ones(1, 150, 64, device=DEVICE)
    x[0, 20, 0], x[0, 20, 1], x[0, 100, 2], x[0, 104, 2] = torch.nan, -torch.inf, torch.inf, -torch.inf
    offsets = None if boundaries is None else torch.tensor(boundaries)
    actual = scan(x, chunk_size, reverse=reverse, offsets=offsets, backend=backend)
    expected = running_sums(x, chunk_size, reverse, boundaries).float()
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


@covering(3, shape=[(0, 4, 2), (1, 0, 2), (1, 4, 0)], chunk_size=[4, None], head_first=[False, True])
def test_empty(backend, shape, head_first, chunk_size):
    assert scan(torch.ones(shape, device=DEVICE), chunk_size, head_first=head_first, backend=backend).shape == shape


def test_defaults_are_head_first_and_dtype_is_honoured(backend):
    ones = torch.ones(1, 1, 3000, device=DEVICE, dtype=torch.float16)
    assert chunk_local_cumsum(ones[..., :5], 2, backend=backend).tolist() == [[[1, 2, 1, 2, 1]]]
    assert chunk_global_cumsum(ones, torch.float32, backend=backend)[0, 0, -2] == 2999
    assert chunk_global_cumsum(ones.new_tensor([[[2048, 1, -2048]]]), backend=backend)[0, 0, -1] == 1  # in float32


def test_result_may_be_changed_in_place(backend):
    x = torch.ones(1, 1, 3, device=DEVICE, requires_grad=True)
    chunk_global_cumsum(x, backend=backend).mul_(2).sum().backward()
    assert x.grad.tolist() == [[[6, 4, 2]]]


@covering(
    9,
    chunk_size=[4, 100, None],
    table=[None, [[5, 0], [-1, 2], [1, 10**12], [0, -7]]],
    boundaries=[[0, 10**12, 40], [-(10**9), 3, 10**9], [40, 20, 0]],
)
def test_bad_tables_stay_inside_the_tensors(accesses, monkeypatch, boundaries, table, chunk_size):
    monkeypatch.setattr(sequences, "check_boundary_values", lambda *_: None)  # as for tables on a GPU
    monkeypatch.setattr(plan, "check_indices", lambda *_: None)
    options = {"indices": torch.tensor(table)} if table and chunk_size else {}
    scan(torch.randn(1, 40, 3), chunk_size, offsets=torch.tensor(boundaries), backend="triton", **options)
    assert accesses


@covering(2, backend=["torch", "triton"], chunk_size=[None, 16])
def test_compiled(backend, chunk_size):
    torch.compiler.reset()
    compiled = torch.compile(scan, fullgraph=True)
    for length, size in ((40, chunk_size), (55, chunk_size and 8)):
        check(torch.randn(1, length, 3, device=DEVICE), size, True, backend, [0, 9, length], op=compiled)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"g": torch.ones(4, 4)}, ValueError, r"g has shape \[4, 4\], expected \[batch, time, heads\]"),
        ({"g": torch.ones(1, 8, 2).long()}, TypeError, "g has dtype torch.int64"),
        ({"chunk_size": 0}, ValueError, "chunk_size is 0"),
        ({"chunk_size": 2.0}, TypeError, "chunk_size is 2.0, expected an integer"),
        ({"offsets": torch.tensor([0, 8]), "head_first": True}, ValueError, "offsets needs head_first=False"),
        ({"offsets": torch.tensor([0, 9, 8])}, ValueError, "offsets falls from 9 to 8"),
        ({"indices": torch.tensor([[0, 0]])}, ValueError, "needs offsets"),
        ({"offsets": torch.tensor([0, 8]), "indices": torch.tensor([[0, 0]])}, ValueError, "each of the 2 chunks"),
    ],
)
def test_bad_arguments_are_named(change, error, message):
    with pytest.raises(error, match=message):
        chunk_local_cumsum(**{"g": torch.ones(1, 8, 2), "chunk_size": 4, "head_first": False} | change)
