"""Errors, autocast, torch.compile and the registered ops."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from fla_layers.ops import chunk_gla, fused_recurrent_gla
from tests.helpers import DEVICE
from tests.ops.recurrences import assert_matches, assert_same_bits, random_problem

both_forms = pytest.mark.parametrize("op", [chunk_gla, fused_recurrent_gla])


@both_forms
@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (
            {"q": torch.zeros(16, 2, 4)},
            ValueError,
            r"q has shape \[16, 2, 4\], expected \[batch, time, heads, key_size",
        ),
        ({"k": torch.zeros(1, 16, 1, 4)}, ValueError, "k has shape .* heads=2"),
        ({"v": torch.zeros(1, 15, 2, 6)}, ValueError, "v has shape .* time=16"),
        ({"v": torch.zeros(1, 16, 2, 513)}, ValueError, "v has head size 513, expected at most 512"),
        ({"v": torch.zeros(1, 16, 2, 6).half()}, TypeError, "q, k and v have dtypes"),
        ({"v": torch.zeros(1, 16, 2, 6, device="meta")}, ValueError, "v is on meta, expected cpu"),
        ({"v": [1.0]}, TypeError, "v must be a tensor, got list"),
        ({"g": torch.zeros(1, 16, 2, 6)}, ValueError, "g has shape .* key_size=4"),
        ({"g": torch.zeros(1, 2, 16)}, ValueError, "g has shape .* time=16"),
        ({"g": torch.zeros(1, 16, 2).long()}, TypeError, "g has dtype torch.int64"),
        ({"initial_state": torch.zeros(1, 2, 6, 4)}, ValueError, "initial_state has shape .* key_size=4, value_size=6"),
        ({"scale": torch.ones(())}, TypeError, "scale must be a number"),
        ({"backend": "cuda"}, ValueError, "backend is 'cuda'"),
        ({"cu_seqlens": torch.tensor([0, 12, 8, 16])}, ValueError, "cu_seqlens falls from 12 to 8"),
        ({"cu_seqlens": torch.tensor([0, 12])}, ValueError, "cu_seqlens runs from 0 to 12"),
        ({"cu_seqlens": torch.tensor([1, 16])}, ValueError, "cu_seqlens runs from 1 to 16"),
        ({"cu_seqlens": torch.tensor([0])}, ValueError, "cu_seqlens has 1 entries"),
        ({"cu_seqlens": torch.tensor([0.0, 16])}, TypeError, "cu_seqlens has dtype"),
    ],
)
def test_bad_arguments_are_named(op, change, error, message):
    keys = torch.zeros(1, 16, 2, 4)
    with pytest.raises(error, match=message):
        op(**{"q": keys, "k": keys, "v": torch.zeros(1, 16, 2, 6), "g": None} | change)


def test_packing_needs_batch_size_one():
    x = torch.zeros(2, 4, 1, 4)
    with pytest.raises(ValueError, match="batch size 1, got batch size 2"):
        chunk_gla(x, x, x, None, cu_seqlens=torch.tensor([0, 4]))


def test_triton_refuses_float64():
    with pytest.raises(TypeError, match=r"got torch\.float64"):
        random_problem(dtype=torch.float64).solve(backend="triton")


@pytest.mark.parametrize(
    ("setup", "interpret", "message"),
    [
        ("sys.modules['triton'] = None", "0", "Triton is not installed"),
        ("", "0", "the input is on cpu"),
        ("", "1", "interpreter (TRITON_INTERPRET=1) takes float16 or float32"),
    ],
)
def test_auto_runs_on_the_cpu_where_explicit_triton_is_refused(setup, interpret, message):
    program = f"""
import sys
{setup}
import torch
from fla_layers.ops import chunk_gla
x = torch.ones(1, 3, 1, 4, dtype=torch.bfloat16)
print(chunk_gla(x, x, x, None)[0][0, :, 0, 0].tolist())
chunk_gla(x, x, x, None, backend="triton")
"""
    environment = os.environ | {"TRITON_INTERPRET": interpret}
    root = Path(__file__).parents[3]
    done = subprocess.run([sys.executable, "-c", program], env=environment, cwd=root, capture_output=True, text=True)
    assert done.stdout.strip() == "[2.0, 4.0, 6.0]", done.stderr
    assert message in done.stderr


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_autocast_sets_the_dtype_but_not_the_accumulators(dtype):
    problem = random_problem().map(lambda x: x.to(dtype).float())
    with torch.autocast(DEVICE, dtype):
        results = problem.solve()
    assert (results["output"].dtype, results["state"].dtype, results["dq"].dtype) == (
        dtype,
        torch.float32,
        torch.float32,
    )
    assert_matches(results, problem.truth(), dtype)


@both_forms
@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.slow_if(lambda backend, op, packed: ((op is chunk_gla) == packed) != (backend == "triton"))
def test_compiled_equals_eager_at_changing_lengths(backend, op, packed):
    torch.compiler.reset()
    compiled = torch.compile(op, fullgraph=True)
    for index, time in enumerate((70, 131, 200) if op is chunk_gla else (5, 6, 7)):
        problem = random_problem((2, time, 2, 24, 40), boundaries=[0, 3, time] if packed else None)
        with torch.compiler.set_stance("fail_on_recompile" if index == 2 else "default"):
            assert_same_bits(problem.solve(compiled, backend=backend), problem.solve(op, backend=backend))


@both_forms
@pytest.mark.parametrize("time", [1, 64])
def test_results_may_be_changed_in_place(backend, op, time):
    def doubled(**arguments):
        output, state = op(**arguments, backend=backend)
        return output.mul_(2), state.mul_(2)

    problem = random_problem((1, time, 2, 24, 40))
    assert_matches(problem.solve(doubled), {name: 2 * x for name, x in problem.truth().items()}, torch.float32)


@pytest.mark.parametrize("op", ["chunk_gla", "recurrent_gla"])
@pytest.mark.parametrize("states", [False, True])
@pytest.mark.slow_if(lambda backend, op, states: ((op == "chunk_gla") == states) != (backend == "triton"))
def test_registration(backend, op, states):
    problem = random_problem((1, 5, 2, 24, 40), torch.float16, states=states).map(torch.Tensor.requires_grad_)
    tensors = problem.q, problem.k, problem.v, problem.g, None, problem.initial_state
    arguments = (*tensors, None, 0.5, False, backend, states)
    torch.library.opcheck(getattr(torch.ops.fla_layers, op), (*arguments, op == "chunk_gla"))
