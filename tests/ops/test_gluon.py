"""What is particular to Hopper's kernels in Gluon. There, the recurrences' other tests in bfloat16 run them too."""

import os
import subprocess
import sys

import pytest
import torch

from fla_layers.ops.recurrence import tiles
from fla_layers.runtime import gpu
from fla_layers.runtime.launch import Launch
from tests.helpers import TOLERANCE, assert_close
from tests.ops.delta.test_tilings import check_tiling
from tests.ops.gla.test_tilings import infer
from tests.ops.recurrences import assert_every_chunk_matches, assert_same_bits, check, random_problem

pytestmark = pytest.mark.gpu
each_kind = pytest.mark.parametrize("kind", ["gla", "gated_delta", "kda"])
PACKED = [0, 50, 50, 460, 461, 600]


def problem_of(kind, sizes=(128, 128), group=1, **options):
    return random_problem((1, 300, 2, *sizes), torch.bfloat16, kind=kind, group=group, boundaries=PACKED, **options)


def runs_gluon():
    return tiles.has_known_gluon() and tiles.is_hopper(gpu.gpu_info(torch.device("cuda")))


def check_chunks(problem):
    if problem.kind != "gla":
        return check_tiling(problem)
    results = problem.solve(backend="triton")
    assert_every_chunk_matches(results, problem.truth(), torch.bfloat16)
    assert_same_bits(results, problem.solve(backend="triton"))


@pytest.fixture
def launched(monkeypatch):
    names, call = set(), Launch.__call__
    monkeypatch.setattr(Launch, "__call__", lambda self, *x: (names.add(self._kernel.__name__), call(self, *x))[1])
    return names


@each_kind
@pytest.mark.parametrize("known", [True, False])
def test_other_releases_of_triton_take_the_plain_kernels(monkeypatch, launched, kind, known):
    expected = known and runs_gluon()
    if not known:
        monkeypatch.setattr(tiles, "has_known_gluon", lambda: False)
    check_chunks(problem_of(kind))
    assert sum(name.startswith("hopper_") for name in launched) == expected * (2 if kind == "kda" else 3)


@each_kind
@pytest.mark.parametrize(("sizes", "group"), [((128, 128), 1), ((128, 128), 2), ((64, 64), 3), ((72, 200), 4)], ids=str)
def test_a_program_takes_many_jobs(monkeypatch, kind, sizes, group):
    card = gpu.gpu_info(torch.device("cuda"))._replace(multiprocessors=2)
    monkeypatch.setattr(gpu, "_query", lambda _: card)
    problem = problem_of(kind, sizes, group)
    problem.g[:, 100:300:3, 0] *= 100
    check_chunks(problem)


@pytest.mark.parametrize("kind", ["gla", "kda"])
@pytest.mark.parametrize("cliff", [-50.0, -torch.inf])
def test_mild_gates_keep_their_digits_after_many_cliffs(kind, cliff):
    problem = problem_of(kind, steepness="mild" if kind == "gla" else "trained")
    problem.g[:, 50:460][:, torch.arange(410) % 64 < 48] = cliff
    results = check(problem, backend="triton")
    assert not results["dg"][problem.g == -torch.inf].any()


@pytest.mark.parametrize("group", [1, 2])
@pytest.mark.parametrize("form", [{}, {"states": False}, {"boundaries": [0, 70, 70, 134, 700]}], ids=str)
def test_single_pass(monkeypatch, launched, form, group):
    card = gpu.gpu_info(torch.device("cuda"))._replace(multiprocessors=2)
    monkeypatch.setattr(gpu, "_query", lambda _: card)
    problem = random_problem((2, 600, 4, 64, 64), torch.bfloat16, group=group, **form)
    problem.g[0, 64:100, 0] *= 64
    problem.g[0, 130, 1] = -torch.inf
    problem.g[0, :30, 2, 5] = -10  # steep from the start, while the last head is mild throughout
    truth = problem.truth()
    for name, x in zip(("output", "state"), infer(problem), strict=True):
        if name in truth:
            assert_close(x, truth[name], TOLERANCE[torch.bfloat16], name)
    assert ("hopper_gla_single_pass_kernel" in launched) == runs_gluon()


@each_kind
def test_tensors_at_odd_addresses(kind):
    problem = problem_of(kind)
    shifted = problem.map(lambda x: torch.cat([x.new_zeros(1), x.flatten()])[1:].view_as(x))
    check_chunks(shifted)
    if kind != "kda":  # whose plain prepare loads such tensors through pointers, and rounds otherwise
        assert_same_bits(problem.solve(backend="triton"), shifted.solve(backend="triton"))


@pytest.fixture(scope="module")
def shared_card():
    """Another process keeps it busy, so it is switched between the two in the middle of kernels."""
    work = (
        "import os, torch; x = torch.zeros(2**26, device='cuda'); x += 1; print(flush=True)\n"
        f"while os.getppid() == {os.getpid()}: x += 1"
    )
    with subprocess.Popen([sys.executable, "-c", work], stdout=subprocess.PIPE) as other:
        try:
            assert other.stdout.readline()
            yield
        finally:
            other.kill()


@pytest.mark.parametrize(
    ("kind", "size"), [("gla", 64), ("gla", 128), ("gla", 256), ("gated_delta", 128), ("kda", 128)]
)
def test_the_same_bits_on_a_card_that_another_process_shares(shared_card, kind, size):
    problem = random_problem((8, 4096, 16, size, size), torch.bfloat16, kind=kind, states=False)
    for run in (problem.solve, problem.infer):
        first = run(backend="triton")
        for _ in range(5):
            # All are queued before any is read, so that the card has a whole slice of work.
            for results in [run(backend="triton") for _ in range(8)]:
                assert_same_bits(first, results)
