"""Every tiling that ships, at the head sizes that it serves. Triton has built wrong code without an error."""

from dataclasses import replace

import pytest
import torch

from fla_layers.ops.delta import tiles
from fla_layers.ops.recurrence import segments
from fla_layers.runtime import gpu
from tests.helpers import DEVICE
from tests.ops.delta.support import each_kind, usual_problem
from tests.ops.recurrences import assert_every_chunk_matches, assert_same_bits, check, random_problem

SMALL_CARD = gpu.GpuInfo(multiprocessors=132, shared_memory=99 * 1024)
PACKED = {"boundaries": [0, 50, 50, 460, 600]}


@pytest.fixture
def short_segments(monkeypatch):
    monkeypatch.setattr(segments, "MIN_SEGMENT", 64)


def lasting(problem):
    """So that a state counts for several segments."""
    return replace(problem, g=problem.g / 8, beta=None if problem.beta is None else problem.beta / 4)


def with_squared_loss(problem):
    """Random output gradients make a chunk's dg little more than one random number, which may fall near zero."""
    results = problem.map(torch.Tensor.double).infer(backend="torch")
    d_state = results["state"].float() if "state" in results else None
    return replace(problem, d_output=results["output"].to(problem.v.dtype), d_state=d_state)


def check_tiling(problem):
    """The sums over channels, dg and dbeta, are judged under the squared loss, and all else under a random one."""
    for posed, of_sums in ((problem, False), (with_squared_loss(problem), True)):
        results = posed.solve(backend="triton")
        judged = [
            {name: x for name, x in side.items() if (name in ("dg", "dbeta")) == of_sums}
            for side in (results, posed.truth())
        ]
        assert_every_chunk_matches(*judged, posed.v.dtype, posed.tolerances)
        for _ in range(2 if DEVICE == "cuda" else 0):
            assert_same_bits(results, posed.solve(backend="triton"))


@pytest.mark.gpu
@pytest.mark.parametrize("sizes", [(64, 64), (128, 128), (96, 192), (100, 72), (256, 512)], ids=str)
@each_kind
def test_this_cards_tilings(short_segments, kind, sizes):
    """No descriptor takes keys of 100."""
    problem = usual_problem(kind, dtype=torch.bfloat16, sizes=sizes, **PACKED)
    check_tiling(problem)
    check_tiling(lasting(problem))


@pytest.mark.gpu
@pytest.mark.parametrize("sizes", [(64, 64), (128, 128), (256, 72)], ids=str)
@each_kind
def test_tilings_of_cards_with_less_shared_memory(monkeypatch, short_segments, kind, sizes):
    monkeypatch.setattr(gpu, "_query", lambda _: SMALL_CARD)
    check_tiling(usual_problem(kind, dtype=torch.bfloat16, sizes=sizes, **PACKED))


@pytest.mark.gpu
@pytest.mark.parametrize("normalize", [True, False])
@each_kind
def test_dense_rows_of_whole_chunks(kind, normalize):
    check_tiling(random_problem((2, 256, 4, 128, 64), torch.bfloat16, kind=kind, states=False, normalize=normalize))


@pytest.mark.parametrize(
    ("kind", "boundaries"), [("gated_delta", [0, 0, 10, 210]), ("kda", None), ("mamba2", [0, 140, 140, 210])]
)
def test_segments_with_the_tiles_of_bfloat16(monkeypatch, short_segments, kind, boundaries):
    """The interpreter takes those tiles and their descriptors, but not their arithmetic."""
    if DEVICE == "cpu":
        monkeypatch.setattr(tiles, "operand_dtype", lambda _: torch.bfloat16)
    dtype = torch.float32 if DEVICE == "cpu" else torch.bfloat16
    check(lasting(random_problem((1, 200, 1, 72, 40), dtype, kind=kind, boundaries=boundaries)), backend="triton")
