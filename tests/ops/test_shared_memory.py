"""The largest tiling of each kernel, lowered for a small card and a large one. `make compile-all` has the rest."""

import subprocess
import sys

import pytest

from tests.ops import compile_all
from tests.ops.barriers import overlaid_barriers
from tests.ops.shared_memory import CHECKOUT, LARGEST, all_kernels, kernel_of, memory_use, too_large


@pytest.mark.parametrize("card_name", ["sm_86", pytest.param("sm_90", marks=pytest.mark.slow)])
def test_the_largest_tiles_fit_shared_memory(card_name):
    built = memory_use(card_name, "--no-binary", *LARGEST[card_name])
    assert list(built) == LARGEST[card_name]
    assert too_large(card_name, built) == {}


def test_the_kernels_in_gluon_build():
    """They have no interpreter, so this is all that checks them without a GPU. A build also checks their barriers."""
    builds = [build for build in LARGEST["sm_90"] if kernel_of(build).startswith("hopper_")]
    built = memory_use("sm_90", "--no-binary", *builds)
    assert list(built) == builds != []
    assert too_large("sm_90", built) == {}


def test_the_sparse_key_gradients_fetch_ahead():
    """Triton stops, without a word, once it cannot tell that the rows of two tensors are aligned."""
    (use,) = memory_use("sm_90", "--no-binary", "sparse:bfloat16:512/sparse_key_gradients_kernel/1").values()
    assert use["shared_memory"] >= 3 * 64 * 512 * 2  # the keys, and two stages of rows


@pytest.mark.parametrize(("offset", "is_overlaid"), [(0, True), (8184, True), (8192, False), (8200, True)])
def test_a_barrier_under_another_buffer_is_found(offset, is_overlaid):
    placed = f"""
        %0 = ttg.local_alloc {{allocation.offset = {offset} : i32}} : () -> !ttg.memdesc<2x1xi64, #a, #smem, mutable>
        %1 = ttg.local_alloc {{allocation.offset = 0 : i32}} : () -> !ttg.memdesc<64x64xbf16, #b, #smem, mutable>
        }}) {{allocation.offset = 8208 : i32, allocation.size = 16 : i32}} : (tensor<64xi32, #c>) -> i32
    """
    assert overlaid_barriers(placed) == [offset] * is_overlaid


def test_a_build_fails_on_barriers_that_are_never_used():
    with_readers = (
        "from tests.ops.build_for_card import main\n"
        "from fla_layers.ops.recurrence.gluon import memory\n"
        "source = memory.new_ring.src.replace('READERS > 0', 'True').replace(', READERS)', ', 1)')\n"
        "memory.new_ring._unsafe_update_src(source)\n"
        "main()"
    )
    command = [
        sys.executable,
        "-c",
        with_readers,
        "sm_90",
        "--no-binary",
        "gla:bfloat16:64:64/hopper_gla_prepare_kernel/1",
    ]
    done = subprocess.run(command, cwd=CHECKOUT, capture_output=True, text=True)
    assert "hopper_gla_prepare_kernel has barriers under other buffers, at [0]" in done.stderr


@pytest.mark.parametrize("card_name", LARGEST)
def test_no_kernel_is_left_out(card_name):
    assert sorted(map(kernel_of, LARGEST[card_name])) == all_kernels(card_name)


@pytest.mark.parametrize(
    ("card_name", "change", "problem"),
    [
        ("gfx942", {"shared_memory": 64 * 1024 + 1}, "does not fit"),
        ("sm_100", {"tensor_memory": 513}, "does not fit"),
        ("sm_86", {"shared_memory": 9}, "put it into LARGEST"),
    ],
)
def test_compile_all_notices(monkeypatch, card_name, change, problem):
    monkeypatch.setattr(compile_all, "LARGEST", {"sm_86": ["case/a_kernel/1", "case/b_kernel/1"]})
    monkeypatch.setattr(compile_all, "all_kernels", lambda _: ["a_kernel", "b_kernel"])
    use = {"shared_memory": 8, "tensor_memory": 0}
    built = {"case/a_kernel/1": use, "case/b_kernel/1": use}
    assert compile_all.problems_of(card_name, built, complete=True) == []
    (found,) = compile_all.problems_of(card_name, built | {"case/a_kernel/2": use | change}, complete=True)
    assert problem in found
    assert f"{card_name}: b_kernel was not built" in compile_all.problems_of(card_name, {"case/a_kernel/1": use}, True)
