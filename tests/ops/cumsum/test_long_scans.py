"""Scans that span many programs.

The interpreter runs one program at a time, to its end. So a wait for a later one would hang these tests.
"""

import random
from itertools import accumulate

import pytest
import torch

from fla_layers.ops import chunk_global_cumsum, cumsum, normed_cumsum
from fla_layers.ops.cumsum import kernels
from fla_layers.ops.cumsum.pytorch import scan_in_blocks
from fla_layers.ops.cumsum.tiles import Tile, Tiling, choose_tiling
from fla_layers.runtime import sequences
from fla_layers.runtime.gpu import H100, ceil_div
from tests.helpers import DEVICE, assert_close
from tests.ops.covering import covering
from tests.ops.cumsum.harness import assert_distribution, assert_sums, random_values, weights
from tests.oracles import running_sums

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's, on overflow and NaN
LAGS = [0, 3, 1000]


@pytest.fixture
def tiny_lookback(monkeypatch, lag):
    """Tiles of 4 rows in windows of 4, so that a short input has many of both."""

    def tiny_tiling(task, _):
        _, length, inner = task.x.shape
        row = ceil_div(length, 4) * ceil_div(inner, 8) if task.normed else 0
        return Tiling(Tile(2, 2, 8, warps=1, window=4), lag + row)

    monkeypatch.setattr(kernels, "choose_tiling", tiny_tiling)


@covering(4, dtype=[torch.float32, torch.float64, torch.int64], lag=LAGS, reverse=[False, True])
def test_totals_cross_windows_but_not_rows(tiny_lookback, dtype, reverse):
    x = random_values((2, 37, 10), dtype)
    assert_sums(cumsum(x, reverse=reverse, backend="triton"), x, 1, reverse)


@pytest.mark.parametrize("lag", LAGS[:2])
def test_normed(tiny_lookback):
    x = weights((2, 37, 10))
    assert_distribution(normed_cumsum(x, 1, backend="triton"), x, 1)


@covering(4, seed=range(4), lag=LAGS)
def test_packed(tiny_lookback, seed):
    rng = random.Random(seed)
    lengths = rng.sample([0, 0, 1, 4, 16, rng.randint(2, 15), rng.randint(33, 45)], 7)
    x, boundaries = torch.randn(1, sum(lengths), 5, device=DEVICE), [0, *accumulate(lengths)]
    actual = chunk_global_cumsum(x, None, seed % 2 == 1, torch.tensor(boundaries), False, backend="triton")
    assert_close(actual, running_sums(x, None, seed % 2 == 1, boundaries), 1e-6)


@covering(4, dtype=[torch.int32, torch.int64, torch.float32, torch.float64], lag=LAGS)
def test_totals_that_look_like_a_blank_slot(tiny_lookback, dtype):
    x = torch.zeros(1, 21, 5, dtype=dtype, device=DEVICE)
    x.view(torch.int32 if dtype.itemsize == 4 else torch.int64)[0, 1] = -1
    actual = cumsum(x, dtype=dtype, backend="triton")
    torch.testing.assert_close(actual, x.cumsum(1, dtype=dtype), rtol=0, atol=0, equal_nan=True)


@covering(
    8,
    boundaries=[[0, 10**12, 40], [-(10**9), 3, 10**9], [40, 20, 0], [0, 30, -5, 9, 90]],
    lag=LAGS,
    reverse=[False, True],
)
def test_bad_boundaries_neither_hang_nor_leave_the_tensors(tiny_lookback, accesses, monkeypatch, boundaries, reverse):
    monkeypatch.setattr(sequences, "check_boundary_values", lambda *_: None)  # as for boundaries on a GPU
    chunk_global_cumsum(torch.randn(1, 40, 5), None, reverse, torch.tensor(boundaries), False, backend="triton")
    assert len(accesses) > 20


@covering(
    14, inner=[1, 2, 3, 8, 13, 20, 64], looks_back=[False, True], dtype=[torch.float16, torch.float32, torch.int64]
)
def test_tiles_as_chosen(monkeypatch, looks_back, dtype, inner):
    tilings = []

    def noting(task, _):
        tilings.append(choose_tiling(task, H100))
        return tilings[-1]

    monkeypatch.setattr(kernels, "choose_tiling", noting)
    length = (33000 if inner > 16 else 17000) // inner + 4 if looks_back else 4000 // inner
    x, reverse = random_values((1, max(length, 130), inner), dtype), inner % 2 == 0
    assert_sums(cumsum(x, reverse=reverse, backend="triton"), x, 1, reverse)
    assert (tilings[0].lag is not None) == looks_back


@pytest.mark.parametrize("shape", [(2, 3, 1028), (1, 11, 1025), (40, 1025, 1), (40, 300, 1)], ids=str)
def test_short_tiles_across_a_wide_input_and_along_many_rows(monkeypatch, shape):
    monkeypatch.setattr(kernels, "gpu_info", lambda _: H100._replace(multiprocessors=1))
    x = torch.randn(shape, device=DEVICE)
    assert_sums(cumsum(x, reverse=True, backend="triton"), x, 1, True)


@pytest.mark.parametrize("length", [1, 1024, 1025, 2048, 1024 * 1025 + 1])
def test_blocks_that_the_pytorch_path_takes_on_a_gpu(length):
    x = torch.randn(2, length, 3, device=DEVICE)
    assert_sums(scan_in_blocks(x), x, 1)
    assert torch.equal(scan_in_blocks(x, largest=True), x.cummax(1).values)
