"""The merges against a float64 softmax, and against attention that was never split."""

import math
import random
from functools import reduce

import pytest
import torch

from fla_layers.ops import attention, merge_state, merge_state_in_place, merge_states
from fla_layers.runtime import gpu
from tests.helpers import DEVICE, TOLERANCE, assert_close
from tests.ops.attention.harness import assert_matches, differentiate, draw, random_inputs, truth


def oracle(v, s, base=math.e):
    natural = s.double() * math.log(base)
    return (natural.softmax(-2)[..., None] * v.double()).sum(-3), natural.logsumexp(-2) / math.log(base)


def in_pairs(v, s, **options):
    return reduce(lambda a, b: merge_state(*a, *b, **options), zip(v.unbind(-3), s.unbind(-2), strict=True))


def random_states(*shape, dtype=torch.float32):
    return {"v": draw(*shape, dtype=dtype), "s": 3 * draw(*shape[:-1])}


def check(merge, states, backend, base=math.e):
    results = differentiate(lambda v, s: merge(v, s, base=base, backend=backend), states)
    assert_matches(results, differentiate(lambda v, s: oracle(v, s, base), states, wide=True), states["v"].dtype)


both_forms = pytest.mark.parametrize("merge", [merge_states, in_pairs])


@both_forms
@pytest.mark.parametrize(
    ("shape", "base"),
    [((2, 3, 24), 2), ((5, 2, 3, 1), math.e), ((2, 3, 2, 2, 72), 2), ((2, 2, 128, 128), math.e), ((1, 2, 64, 512), 2)],
)
def test_shapes(backend, merge, base, shape):
    check(merge, random_states(*shape), backend, base)


@pytest.mark.parametrize("count", [1, 3, 16, 37])
@pytest.mark.parametrize("multiprocessors", [0, 132], ids=["card full", "card idle"])
def test_numbers_of_states(monkeypatch, backend, count, multiprocessors):
    monkeypatch.setattr(gpu, "_query", lambda _: gpu.H100._replace(multiprocessors=multiprocessors))
    check(merge_states, random_states(3, count, 3, 24), backend)


@both_forms
@pytest.mark.parametrize(
    ("dtype", "backend"),
    [(torch.float16, "triton"), (torch.float16, "torch"), (torch.bfloat16, "auto"), (torch.float64, "auto")],
)
def test_dtypes(merge, dtype, backend):
    states = random_states(9, 2, 3, 24, dtype=dtype)
    wide = torch.float64 if dtype == torch.float64 else torch.float32
    assert [x.dtype for x in merge(**states, backend=backend)] == [dtype, wide]
    check(merge, states | {"s": states["s"].to(wide)}, backend)


@both_forms
@pytest.mark.parametrize("shape", [(70000, 2, 2, 8), (2, 2, 1, 8192)])
def test_large_shapes(merge, shape):
    check(merge, random_states(*shape), "auto")


@both_forms
@pytest.mark.parametrize("shift", [-3000, 3000])
def test_lse_far_from_zero(backend, merge, shift):
    states = random_states(5, 2, 3, 24)
    check(merge, states | {"s": states["s"] + shift}, backend)


@pytest.mark.parametrize("seed", range(6))
def test_any_order_and_grouping_gives_the_same_state(backend, seed):
    generator = random.Random(seed)
    v, s = random_states(4, generator.randint(3, 7), 3, 24).values()
    s[torch.rand_like(s) < 0.3] = -torch.inf
    s[:, 0].clamp_(min=-9)
    parts = list(zip(v.unbind(1), s.unbind(1), strict=True))
    while len(parts) > 1:
        generator.shuffle(parts)
        a, b = parts.pop(), parts.pop()
        parts.append(merge_state(*a, *b, backend=backend))
        for one_way, other_way in zip(parts[-1], merge_state(*b, *a, backend=backend), strict=True):
            torch.testing.assert_close(one_way, other_way, rtol=1e-6, atol=1e-6)
    for merged in (parts[0], merge_states(v, s, backend=backend)):
        for actual, expected in zip(merged, oracle(v, s), strict=True):
            assert_close(actual, expected, 1e-6)


@both_forms
@pytest.mark.parametrize("base", [math.e, 2])
def test_empty_states(backend, merge, base):
    """Token 0 has only its first state, token 1 only its second, and token 2 none."""
    states = random_states(3, 2, 3, 24)
    empty = torch.tensor([[False, True], [True, False], [True, True]], device=DEVICE)
    states["v"][empty], states["s"][empty] = torch.nan, -torch.inf
    results = differentiate(lambda v, s: merge(v, s, base=base, backend=backend), states)
    assert torch.equal(results["output"][:2], states["v"][~empty])
    assert torch.equal(results["lse"][:2], states["s"][~empty])
    assert not results["output"][2].any()
    assert (results["lse"][2] == -torch.inf).all()
    for name in ("dv", "ds"):
        assert results[name].isfinite().all()
        assert results[name][~empty].all()
        assert not results[name][empty].any()


@both_forms
@pytest.mark.parametrize("name", ["v", "s"])
def test_nan_in_a_real_state_shows(backend, merge, name):
    states = random_states(2, 2, 3, 24)
    states[name][0, 1] = torch.nan
    assert merge(**states, backend=backend)[0].isnan().flatten(1).all(1).tolist() == [True, False]


@pytest.mark.parametrize("shape", [(0, 2, 3, 4), (5, 0, 3, 4), (5, 2, 0, 4), (5, 2, 3, 0)])
def test_empty_input(backend, shape):
    states = random_states(*shape)
    results = differentiate(lambda v, s: merge_states(v, s, backend=backend), states)
    for name, expected in zip(("output", "lse"), oracle(**states), strict=True):
        torch.testing.assert_close(results[name], expected.float())
    torch.testing.assert_close(results["ds"], differentiate(oracle, states)["ds"])


@both_forms
@pytest.mark.parametrize("which", [0, 1])
def test_a_loss_on_one_result(backend, merge, which):
    v, s = (x.requires_grad_() for x in random_states(5, 2, 3, 24).values())
    losses = (results[which].square().sum() for results in (merge(v, s, backend=backend), oracle(v, s)))
    torch.testing.assert_close(*(torch.autograd.grad(loss, (v, s), materialize_grads=True) for loss in losses))


def test_split_attention_has_the_gradients_of_the_whole(backend):
    def split(q, k, v):
        first, second = (attention(q, k[:, part], v[:, part], backend=backend) for part in (slice(5), slice(5, 12)))
        return merge_state(*first, *second, backend=backend)

    tensors = random_inputs(2, 3, 12, 2, 1, 24, 40)
    assert_matches(differentiate(split, tensors), truth(tensors), torch.float32)


@both_forms
def test_a_transposed_lse_and_sliced_values(backend, merge):
    check(merge, {"v": draw(5, 2, 3, 40)[..., 7:31], "s": draw(3, 2, 5).transpose(0, 2)}, backend)


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("strided", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_in_place(backend, masked, strided, dtype):
    wide, other = draw(2, 5, 3, 40, dtype=dtype), random_states(2, 5, 3, 24, dtype=dtype).values()
    v, s = wide[..., 7:31], draw(3, 5, 2, dtype=dtype).transpose(0, 2)
    if not strided:
        v, s = v.contiguous(), s.contiguous()
    mask = torch.arange(10, device=DEVICE).view(5, 2).T % 3 > 0 if masked else torch.ones_like(s[..., 0]).bool()
    before, margin = (v.clone(), s.clone()), wide[..., 31:].clone()
    assert merge_state_in_place(v, s, *other, mask if masked else None, base=2, backend=backend) is None
    expected = oracle(*(torch.stack(pair, 2) for pair in zip(before, other, strict=True)), base=2)
    for actual, merged, old in zip((v, s), expected, before, strict=True):
        assert_close(actual[mask], merged[mask], TOLERANCE[dtype])
        assert torch.equal(actual[~mask], old[~mask])
    assert torch.equal(wide[..., 31:], margin)


def test_autograd_sees_a_merge_in_place(backend):
    v, s = random_states(5, 3, 24).values()
    product = (draw(24).requires_grad_() * v).sum()
    merge_state_in_place(v, s, *random_states(5, 3, 24).values(), backend=backend)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.backward()


@pytest.mark.parametrize("rounds", [1, pytest.param(3, marks=pytest.mark.gpu)])
def test_a_remembered_launch_serves_only_its_own_layout(rounds):
    forms = [(5, torch.float32, 0, 2), (5, torch.float32, 1, 2), (5, torch.float16, 0, 2), (5, torch.float32, 0, 3)]
    for tokens, dtype, shift, base in [*forms, (70, torch.float32, 0, 2)] * rounds:
        v, s = draw(shift + 2 * tokens * 96, dtype=dtype)[shift:].view(2, tokens, 3, 32), draw(2, tokens, 3)
        options = {"base": base, "backend": "triton"}
        results = [merge_states(v.view(tokens, 2, 3, 32), s.view(tokens, 2, 3), **options)]
        expected = [oracle(v.view(tokens, 2, 3, 32), s.view(tokens, 2, 3), base)]
        expected += [oracle(v.transpose(0, 1), s.transpose(0, 1), base)] * 2
        results += [merge_state(v[0], s[0], v[1], s[1], **options), (v[0], s[0])]
        merge_state_in_place(v[0], s[0], v[1], s[1], **options)
        for state, true_state in zip(results, expected, strict=True):
            for x, true_x in zip(state, true_state, strict=True):
                assert_close(x, true_x, TOLERANCE[dtype])


V, S = torch.zeros(5, 3, 8), torch.zeros(5, 3)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: merge_state(V, S.T, V, S), ValueError, r"s_a has shape \[3, 5\], expected \[5, 3\]"),
        (lambda: merge_state(V, S, V[:4], S[:4]), ValueError, "v_b has shape .* like v_a"),
        (lambda: merge_state(V, S, V.half(), S), TypeError, "v_b has dtype torch.float16"),
        (lambda: merge_state(V, S, V, S.to("meta")), ValueError, "s_b is on meta"),
        (lambda: merge_state(V, S, V, S, base=1), ValueError, "base is 1"),
        (lambda: merge_state(V, S, V, S, base="e"), TypeError, "base must be a number"),
        (lambda: merge_states(V[0], S[0]), ValueError, r"v has shape \[3, 8\], expected \[..., states, heads, dim\]"),
        (lambda: merge_states(V, S.long()), TypeError, "s has dtype torch.int64"),
        (lambda: merge_states(torch.zeros(5, 3, 8193), S), ValueError, "v has head size 8193"),
        (lambda: merge_state_in_place(V, S, V, S, S[:, 0]), TypeError, "mask has dtype"),
        (lambda: merge_state_in_place(V, S, V, S, S.bool()), ValueError, r"mask has shape \[5, 3\], expected \[5\]"),
        (lambda: merge_state_in_place(V, S, V.clone().requires_grad_(), S), ValueError, "v_other requires a gradient"),
    ],
)
def test_bad_arguments_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call()


@both_forms
@pytest.mark.parametrize("compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
@pytest.mark.slow_if(lambda backend, merge: (merge is in_pairs) != (backend == "triton"))
def test_compiled(backend, merge, compiler):
    torch.compiler.reset()
    compiled = torch.compile(merge, fullgraph=True, backend=compiler)
    for tokens in (4, 5):
        check(compiled, random_states(tokens, 2, 3, 24), backend, base=2)


def test_compiled_in_place(backend):
    state, other = (tuple(random_states(5, 3, 24).values()) for _ in range(2))
    expected = merge_state(*state, *other, backend=backend)
    torch.compile(merge_state_in_place, fullgraph=True)(*state, *other, backend=backend)
    assert all(map(torch.equal, state, expected))


def test_registration(backend):
    a, b = ([x.requires_grad_() for x in random_states(2, 2, 3, 24).values()] for _ in range(2))
    torch.library.opcheck(torch.ops.fla_layers.merge_stack, (*a, 2.0, backend))
    torch.library.opcheck(torch.ops.fla_layers.merge_pair, (*a, *b, 2.0, backend))
    torch.library.opcheck(torch.ops.fla_layers.merge_in_place, (*(x.detach() for x in a + b), None, 2.0, backend))
