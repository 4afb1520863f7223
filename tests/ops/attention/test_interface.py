"""Errors, autocast and torch.compile."""

import pytest
import torch

from fla_layers.ops import attention
from fla_layers.ops.attention import AttentionLevel, Inputs
from fla_layers.runtime.records import to_arguments
from tests.helpers import DEVICE
from tests.ops.attention.harness import assert_matches, assert_same_bits, random_inputs, solve, table, truth

ENDS = torch.tensor([0, 5, 16])


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"q": torch.zeros(16, 4, 8)}, ValueError, r"q has shape \[16, 4, 8\], expected \[batch, time, heads"),
        ({"q": torch.zeros(1, 16, 3, 8)}, ValueError, "k has 2 heads, expected a divisor of the 3 heads of q"),
        ({"q": torch.zeros(1, 16, 4, 513)}, ValueError, "q has head size 513, expected at most 512"),
        ({"q": torch.zeros(1, 1, 4098, 8)}, ValueError, "q has 4098 heads, expected at most 4096"),
        ({"q": torch.zeros(1, 1, 4, 8).expand(1, 2**29, 4, 8)}, ValueError, "expected at most 536870912 queries"),
        ({"k": torch.zeros(2, 16, 2, 8)}, ValueError, "k has shape .* expected .batch=1"),
        ({"k": torch.zeros(1, 16, 2, 7)}, ValueError, "k has shape .* key_size=8"),
        ({"v": torch.zeros(1, 15, 2, 8)}, ValueError, "v has shape .* expected that of k"),
        ({"v": torch.zeros(1, 16, 2, 8).half()}, TypeError, "q, k and v have dtypes"),
        ({"v": torch.zeros(1, 16, 2, 8, device="meta")}, ValueError, "v is on meta, expected cpu"),
        ({"v": None}, TypeError, "v must be a tensor, got NoneType"),
        ({"causal": "no"}, TypeError, "causal is 'no', expected True or False"),
        ({"window": 4}, ValueError, "window is 4 and causal is False"),
        ({"window": 0, "causal": True}, ValueError, "window is 0, expected at least 1"),
        ({"window": (4, 0), "causal": True}, TypeError, "window must be an integer"),
        ({"scale": torch.ones(())}, TypeError, "scale must be a number"),
        ({"sink": torch.zeros(2)}, ValueError, "sink has shape .*heads=4"),
        ({"softcap": 0}, ValueError, "softcap is 0, expected from"),
        ({"softcap": torch.nan}, ValueError, "softcap is nan"),
        ({"softcap": True}, TypeError, "softcap must be a number or None, got bool"),
        ({"backend": "cuda"}, ValueError, "backend is 'cuda'"),
        ({"cu_seqlens_q": ENDS}, ValueError, "expected both or neither"),
        ({"cu_seqlens_q": ENDS, "cu_seqlens_k": ENDS[::2]}, ValueError, "cu_seqlens_k has shape .*boundaries=3"),
        ({"cu_seqlens_q": ENDS, "cu_seqlens_k": ENDS - 1}, ValueError, "cu_seqlens_k runs from -1 to 15"),
        ({"cu_seqlens_q": torch.tensor([0, 17, 16]), "cu_seqlens_k": ENDS}, ValueError, "cu_seqlens_q falls"),
    ],
)
def test_bad_arguments_are_named(change, error, message):
    keys = torch.zeros(1, 16, 2, 8)
    with pytest.raises(error, match=message):
        attention(**{"q": torch.zeros(1, 16, 4, 8), "k": keys, "v": keys} | change)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_autocast_sets_the_dtype_but_not_the_accumulators(dtype):
    tensors = {name: x.to(dtype).float() for name, x in random_inputs(1, 70, 70, 2, 1, 24, 40).items()}
    with torch.autocast(DEVICE, dtype):
        results = solve(tensors, causal=True)
    assert [results[name].dtype for name in ("output", "lse", "dq")] == [dtype, torch.float32, torch.float32]
    assert_matches(results, truth(tensors, causal=True), dtype)


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.slow_if(lambda backend, packed: packed != (backend == "triton"))
def test_compiled_equals_eager_at_changing_lengths(backend, packed):
    torch.compiler.reset()
    compiled = torch.compile(attention, fullgraph=True)
    for index, time in enumerate((20, 31, 50)):
        tensors = random_inputs(1, time, time, 2, 1, 24, 40)
        options = dict.fromkeys(["cu_seqlens_q", "cu_seqlens_k"], table([0, 3, time]) if packed else None)
        options |= {"causal": True, "backend": backend}
        with torch.compiler.set_stance("fail_on_recompile" if index == 2 else "default"):
            assert_same_bits(solve(tensors, compiled, **options), solve(tensors, **options))


@pytest.mark.parametrize("keys", [9, 600])
def test_results_may_be_changed_in_place(backend, keys):
    tensors = {name: x.requires_grad_() for name, x in random_inputs(1, 1, keys, 2, 1, 24, 40).items()}
    for result in attention(**tensors, backend=backend):
        doubled = 2 * result
        assert torch.equal(result.mul_(2), doubled)


def test_registration():
    q, k, v, sink = (x.requires_grad_() for x in random_inputs(2, 3, 5, 2, 1, 24, 40, sink=True).values())
    arguments = to_arguments(Inputs(q, [AttentionLevel(k, v, causal=True)], sink, 4, None, "auto", softcap=2.0))
    torch.library.opcheck(torch.ops.fla_layers.attention, tuple(arguments))


def test_exports_with_any_length():
    class Causal(torch.nn.Module):
        def forward(self, x):
            return attention(x, x, x, causal=True)[0]

    short, long = (random_inputs(1, time, 0, 2, 1, 24)["q"] for time in (5, 9))
    exported = torch.export.export(Causal(), (short,), dynamic_shapes=[{1: torch.export.Dim("time")}])
    assert torch.equal(exported.module()(long), Causal()(long))
