"""Plain causal attention never falls back to PyTorch's math kernel, which holds the whole score matrix."""

from contextlib import nullcontext

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from fla_layers.layers.parts import sdpa
from tests.helpers import DEVICE, TOLERANCE, assert_close
from tests.oracles import softmax_attention

TIME = 96


class NoScoreMatrix(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        results = op(*args, **kwargs or {})
        assert not any(getattr(x, "shape", ())[-2:] == (TIME, TIME) for x in tree_leaves(results)), op
        return results


def inputs(dtype, value_size=16, step=1, device=DEVICE):
    shapes = (4, 16), (2, 16), (2, value_size)
    return [torch.randn(1, TIME, heads, size * step, device=device, dtype=dtype)[..., ::step] for heads, size in shapes]


def truth(q, k, v, **options):
    return softmax_attention(q[0], k[0], v[0], torch.ones(TIME, TIME, dtype=torch.bool).tril(), **options)[0][None]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize(
    ("options", "allowed"),
    [
        ({}, None),
        ({"value_size": 8}, None),
        ({"value_size": 6}, None),
        ({"step": 2}, None),
        ({}, [SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]),
        ({}, [SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]),
    ],
    ids=["plain", "narrow values", "odd values", "strided channels", "only flash", "no flash"],
)
def test_no_score_matrix(options, allowed, dtype):
    q, k, v = inputs(dtype, **options)
    with sdpa_kernel(allowed) if allowed else nullcontext(), NoScoreMatrix():
        output = sdpa.causal_attention(q, k, v, None)
    assert_close(output, truth(q, k, v), TOLERANCE[dtype])


@pytest.mark.parametrize(
    ("capability", "hip", "has_flash", "dtype", "expected"),
    [
        ((7, 5), None, True, torch.bfloat16, "ours"),
        ((7, 5), None, True, torch.float16, "repeated heads"),
        ((8, 0), None, True, torch.bfloat16, "grouped heads"),
        ((8, 0), None, False, torch.bfloat16, "repeated heads"),
        ((10, 3), "7.0", True, torch.bfloat16, "ours"),
    ],
    ids=["T4 in bfloat16", "T4 in float16", "A100", "Windows", "Radeon"],
)
def test_other_cards(monkeypatch, capability, hip, has_flash, dtype, expected):
    class OnGpu(torch.Tensor):
        is_cuda = True

    def refuse(name):
        raise LookupError(name)

    def sdpa_stand_in(*_, enable_gqa=False, **__):
        refuse("grouped heads" if enable_gqa else "repeated heads")

    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setattr(sdpa, "_HAS_FLASH", has_flash, raising=False)
    monkeypatch.setattr(sdpa, "attention", lambda *_, **__: refuse("ours"))
    monkeypatch.setattr(sdpa.F, "scaled_dot_product_attention", sdpa_stand_in)
    with pytest.raises(LookupError, match=expected):
        sdpa.causal_attention(*(x.as_subclass(OnGpu) for x in inputs(dtype, device="cpu")), None)


@pytest.mark.parametrize("name", ["sink", "softcap"])
def test_what_pytorch_lacks_goes_to_our_kernel(name):
    q, k, v = inputs(torch.float32)
    options = {name: torch.randn(4, device=DEVICE) if name == "sink" else 1.5}
    assert_close(sdpa.causal_attention(q, k, v, None, **options), truth(q, k, v, **options), TOLERANCE[torch.float32])


def test_the_math_kernel_runs_if_it_is_asked_for():
    q, k, v = inputs(torch.float32)
    with sdpa_kernel(SDPBackend.MATH):
        tangent = torch.func.jvp(lambda q: sdpa.causal_attention(q, k, v, None), (q,), (q.cos(),))[1]
    assert_close(tangent, torch.func.jvp(lambda q: truth(q, k, v), (q,), (q.cos(),))[1], 1e-4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_the_choice_compiles(dtype):
    torch.compiler.reset()
    q, k, v = (x.requires_grad_() for x in inputs(dtype))
    compiled = torch.compile(sdpa.causal_attention, fullgraph=True, dynamic=True, backend="aot_eager")
    assert_close(compiled(q, k, v, None), truth(q, k, v), TOLERANCE[dtype])
