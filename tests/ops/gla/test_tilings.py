"""Every tiling that ships, at the head sizes that it serves. Triton has built wrong code without an error."""

import pytest
import torch

from fla_layers.ops import chunk_gla, fused_recurrent_gla
from fla_layers.ops.gla import tiles
from fla_layers.ops.gla.kernels import launches
from fla_layers.ops.recurrence import segments
from fla_layers.runtime import gpu
from fla_layers.runtime.sequences import Sequences
from tests.helpers import DEVICE, TOLERANCE, assert_close
from tests.ops.recurrences import (
    DTYPES,
    STEEPNESS,
    assert_every_chunk_matches,
    assert_matches,
    assert_same_bits,
    check,
    random_problem,
)

SMALL_CARD = gpu.GpuInfo(multiprocessors=132, shared_memory=99 * 1024)
HEAD_SIZES = [(8, 16), (24, 40), (64, 64), (100, 72), (128, 128), (128, 256), (192, 96), (256, 512), (512, 512)]
# The interpreter takes the tiles of bfloat16, but not its arithmetic.
HOPPER_DTYPE = torch.bfloat16 if DEVICE == "cuda" else torch.float32
FORMS = {"dense": {"states": False}, "packed": {"boundaries": [0, 50, 50, 330, 400]}}


@pytest.fixture
def short_segments(monkeypatch):
    monkeypatch.setattr(segments, "MIN_SEGMENT", 128)


@pytest.fixture
def bfloat16_tiles(monkeypatch):
    monkeypatch.setattr(launches, "choose_tiles", lambda size, _, card: tiles.choose_tiles(size, torch.bfloat16, card))


def infer(problem):
    arguments = problem.q, problem.k, problem.v, problem.g, None, problem.initial_state, problem.d_state is not None
    return chunk_gla(*arguments, cu_seqlens=problem.cu_seqlens, backend="triton")


def check_tiling(dtype, key_size, value_size, form, gates=STEEPNESS):
    for steepness in gates:
        problem = random_problem((2, 200, 2, key_size, value_size), dtype, steepness, **FORMS[form])
        results = problem.solve(backend="triton")
        assert_every_chunk_matches(results, problem.truth(), dtype)
        for _ in range(3 if DEVICE == "cuda" else 0):
            assert_same_bits(results, problem.solve(backend="triton"))


@pytest.mark.gpu
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("key_size", "value_size"), HEAD_SIZES)
@pytest.mark.parametrize("dtype", DTYPES)
def test_this_cards_tilings(short_segments, dtype, key_size, value_size, form):
    check_tiling(dtype, key_size, value_size, form)


@pytest.mark.gpu
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("key_size", "value_size"), HEAD_SIZES)
def test_tilings_of_cards_with_less_shared_memory(monkeypatch, short_segments, key_size, value_size, form):
    monkeypatch.setattr(gpu, "_query", lambda _: SMALL_CARD)
    check_tiling(torch.bfloat16, key_size, value_size, form)


@pytest.mark.gpu
@pytest.mark.parametrize(("key_size", "value_size"), [(64, 64), (128, 256)])
@pytest.mark.parametrize("gate", ["head", "float32", None])
def test_other_gates_at_common_head_sizes(gate, key_size, value_size):
    for steepness in STEEPNESS:
        shape = (2, 200, 2, key_size, value_size)
        problem = random_problem(shape, torch.bfloat16, steepness, "channel" if gate == "float32" else gate, False)
        if gate == "float32":
            problem.g = problem.g.float() * 1.001
        check(problem, backend="triton")


@pytest.mark.parametrize(("key_size", "value_size"), [(1, 3), (64, 64), (100, 72), (256, 512), (512, 512)])
@pytest.mark.parametrize("dtype", DTYPES)
def test_recurrent_tilings(dtype, key_size, value_size):
    problem = random_problem((1, 2, 2, key_size, value_size), dtype)
    results = fused_recurrent_gla(
        problem.q, problem.k, problem.v, problem.g, None, problem.initial_state, True, backend="triton"
    )
    truth = problem.truth()
    assert_matches(
        dict(zip(("output", "state"), results, strict=True)), {name: truth[name] for name in ("output", "state")}, dtype
    )


@pytest.mark.parametrize("dtype", DTYPES[:2])
def test_several_key_and_value_tiles_with_segments(short_segments, dtype):
    check_tiling(dtype, 100, 72, "packed", gates=["mild"])


def test_mild_and_steep_tiles_in_one_call():
    problem = random_problem((1, 192, 2, 100, 72))
    problem.g[:, 64:128, 0, 70] = -3
    check(problem, backend="triton")


def test_a_program_finds_each_steep_tile_among_its_own(monkeypatch):
    monkeypatch.setattr(gpu, "_query", lambda _: gpu.GpuInfo(multiprocessors=1, shared_memory=99 * 1024))
    problem = random_problem((1, 2, 7, 8, 8))
    problem.g[:, :, [0, 5, 6]] = -100
    check(problem, backend="triton")


@pytest.mark.parametrize("key_size", [128, 256])
def test_descriptors_keep_documents_apart(bfloat16_tiles, key_size):
    problem = random_problem((1, 0, 2, key_size, 128), HOPPER_DTYPE, boundaries=[0, 70, 75, 75, 90])
    truth = problem.truth()
    for x in (problem.q, problem.k, problem.v, problem.g, problem.d_output):
        x[:, 70:75] = torch.nan
    for name, x in problem.solve(backend="triton").items():
        clean = [0, 2, 3] if "state" in name else (slice(None), [*range(70), *range(75, 90)])
        assert_close(x[clean], truth[name][clean], TOLERANCE[HOPPER_DTYPE], name)


@pytest.mark.gpu
@pytest.mark.parametrize(("key_size", "value_size", "shift"), [(256, 512, 1), (250, 100, 0)])
def test_wide_heads_that_no_descriptor_takes(key_size, value_size, shift):
    problem = random_problem((2, 200, 2, key_size, value_size), torch.bfloat16, states=False)
    check(problem.map(lambda x: torch.cat([x.new_zeros(shift), x.flatten()])[shift:].view_as(x)), backend="triton")


def test_largest_heads():
    check(random_problem((1, 65, 1, 512, 512)), backend="triton")


@pytest.mark.parametrize(("documents", "size"), [(1, 2048), (3, 2048), (4, 4096), (100, 4096)])
def test_short_documents_get_longer_segments(documents, size):
    sequences = Sequences(1, 16384, torch.zeros(documents + 1))
    assert segments.choose_segment_size(sequences, 16, gpu.H100) == size


@pytest.mark.parametrize("boundaries", [None, [0, 0, 384, 390, 700]])
def test_segments_hand_on_a_state_that_lasts(short_segments, boundaries):
    problem = random_problem((2, 450, 2, 24, 40), boundaries=boundaries)
    problem.g /= 32
    assert segments.choose_segment_size(Sequences.of(problem.q, problem.cu_seqlens), 2, gpu.gpu_info(problem.q.device))
    check(problem, backend="triton")


@pytest.mark.gpu
@pytest.mark.parametrize(
    "shape",
    [
        (8, 2048, 4, 256, 512),
        (8, 2048, 4, 128, 256),
        (4, 4096, 16, 128, 128),
        (8, 4083, 16, 64, 64),
        (1, 65536, 4, 128, 256),
    ],
)
def test_with_the_card_full(shape):
    """Races need load. The float64 PyTorch path, checked against the recurrence elsewhere, is quick enough here."""
    for steepness in ("mild", "steep"):
        problem = random_problem(shape, torch.bfloat16, steepness, states=False)
        results = problem.solve(chunk_gla, backend="triton")
        assert_same_bits(results, problem.solve(chunk_gla, backend="triton"))
        inferred = infer(problem)[0]
        assert torch.equal(inferred, infer(problem)[0])
        for head in (0, shape[2] - 1):
            truth = problem.map(lambda x, head=head: x[:, :, head, None].double()).solve(backend="torch")
            for found in (results, results | {"output": inferred}):
                assert_every_chunk_matches(
                    {name: x[:, :, head, None] for name, x in found.items()}, truth, torch.bfloat16
                )
