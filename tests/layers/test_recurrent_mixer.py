"""What the base classes add to a recurrence that knows only whole sequences."""

import pytest
import torch
from torch.nn import functional as F

from fla_layers import GatedLinearAttention, GatedRMSNorm, Mixer, RecurrentMixer, ShortConvolution
from tests.helpers import DEVICE, TOLERANCE, assert_close
from tests.layers.own_mixers import Average, average_of_batch
from tests.layers.support import make_case, make_input
from tests.layers.test_context_parallel import CASES, run_slice

EXACT = TOLERANCE[torch.float64]


def make(kind=Average):
    return kind(64).to(DEVICE, torch.float64)


def with_gradients(layer, x, output, cotangent):
    return output, *torch.autograd.grad(output, [x, *layer.parameters()], cotangent)


def assert_equals_oracle(layer, x, output, **call):
    cotangent, expected = torch.randn_like(x), average_of_batch(layer, x, **call)
    for actual, exact in zip(*(with_gradients(layer, x, y, cotangent) for y in (output, expected)), strict=True):
        assert_close(actual, exact, EXACT)


@pytest.mark.parametrize("case", CASES)
def test_masks_and_packing(case):
    batch, call = make_case(case, 30)
    layer, x = make(), make_input(batch, 30)
    assert_equals_oracle(layer, x, layer(x, **call), **call)


@pytest.mark.parametrize("rollback", [0, 3])
def test_a_masked_token_leaves_the_cache_as_it_is(rollback):
    layer, x, mask = make(), make_input(3, 12), torch.rand(3, 12, device=DEVICE) < 0.6
    mask[0, :7], mask[:, -1] = False, True
    cache, sizes = layer.new_cache(rollback), [1, 4, 0, 1, 6]
    outputs = [layer(*piece, cache=cache) for piece in zip(x.split(sizes, 1), mask.split(sizes, 1), strict=True)]
    assert_equals_oracle(layer, x, torch.cat(outputs, 1), attention_mask=mask)


def test_packed_documents_continue_their_rows():
    layer, x, mask = make(), make_input(1, 12), torch.arange(12, device=DEVICE)[None] % 5 != 2
    cache, outputs = layer.new_cache(), torch.zeros_like(x)
    for places, boundaries in (([0, 1, 2, 8], [0, 3, 3, 4]), ([3, 4, 5, 6, 7, 9, 10, 11], [0, 1, 5, 8])):
        outputs[:, places] = layer(x[:, places], mask[:, places], torch.tensor(boundaries), cache)
    assert_equals_oracle(layer, x, outputs, attention_mask=mask, cu_seqlens=torch.tensor([0, 4, 8, 12]))


class Delay(RecurrentMixer):
    """Its output and its state are views of the state before and of the input."""

    def project(self, x):
        return (x,), None

    def recur(self, inputs, state):
        tokens = torch.cat([torch.zeros_like(inputs[0][:, :1]) if state is None else state, inputs[0]], 1)
        return state if state is not None and tokens.shape[1] == 2 else tokens[:, :-1], inputs[0][:, -1:]

    def read_out(self, heads, gate):
        return heads


@torch.no_grad()
def test_steps_in_place_overwrite_nothing_that_a_recurrence_returned():
    layer, x = make(Delay), make_input(2, 5).detach()
    cache, given = layer.new_cache(), x.clone()
    cache.reserve(5)
    output = torch.cat([layer(token, cache=cache) for token in given.split(1, 1)], 1)
    assert cache.steps_in_place and torch.equal(given, x)
    assert torch.equal(output, F.pad(x, (0, 0, 1, -1)))


class Overwriting(Delay):
    def recur(self, inputs, state):
        sums = inputs[0].mul_(2).cumsum(1)
        if state is None:
            return sums, sums[:, -1:]
        return sums + state, state.add_(sums[:, -1:])


@torch.no_grad()
@pytest.mark.parametrize("rollback", [1, 3])
def test_a_recurrence_that_overwrites_its_arguments_leaves_the_cache_right(rollback):
    layer, x = make(Overwriting), make_input(2, 7).detach()
    cache = layer.new_cache(rollback)
    output = torch.cat([layer(token.clone(), cache=cache) for token in x.split(1, 1)], 1)
    assert_close(output, 2 * x.cumsum(1), EXACT)


class StartsAtOne(Delay):
    def recur(self, inputs, state):
        sums = inputs[0].cumsum(1) + (1 if state is None else state)
        return sums, sums[:, -1:]


@pytest.mark.parametrize(("time", "rollback"), [(1, 0), (3, 0), (3, 4)])
def test_zeros_never_stand_for_another_first_state(time, rollback):
    layer, mask = make(StartsAtOne), torch.tensor([[False] * time, [True] * time], device=DEVICE)
    with pytest.raises(ValueError, match=r"StartsAtOne\.recur takes None for another state than zeros"):
        layer(make_input(2, time), mask, cache=layer.new_cache(rollback))


@pytest.mark.parametrize("case", CASES)
def test_any_recurrence_runs_across_ranks(pool, case):
    batch, call = make_case(case, 30)
    layer, x = make(), make_input(batch, 30)
    cotangent = torch.randn_like(x)
    wanted = with_gradients(layer, x, average_of_batch(layer, x, **call), cotangent)
    for lengths in ([30], [12, 0, 1, 17]):
        outputs, dx, *parts = zip(*pool.run(len(lengths), run_slice, layer, x, cotangent, lengths, call), strict=True)
        for actual, exact in zip((torch.cat(outputs, 1), torch.cat(dx, 1), *map(sum, parts)), wanted, strict=True):
            assert_close(actual, exact, EXACT)


def test_a_subclass_that_changes_the_computation_must_make_its_claims_again():
    class Doubling:
        def forward(self, x, *arguments, **options):
            return 2 * super().forward(x, *arguments, **options)

    class Silent(Doubling, GatedLinearAttention): ...

    class Sure(Silent):
        context_parallel = True

    class SameComputation(GatedLinearAttention):
        def extra_repr(self):
            return "mine"

    assert [kind.context_parallel for kind in (Silent, Sure, SameComputation)] == [False, True, True]
    assert [kind.runs_on_trees for kind in (Silent, Sure, SameComputation)] == [False, False, True]
    with pytest.raises(ValueError, match=r"the mixer 'Silent', expected .* context_parallel = True"):
        make(Silent)(make_input(1, 3), process_group=object())


@pytest.mark.parametrize(
    ("methods", "error", "message"),
    [
        ({"project": lambda self, x: (x, None)}, TypeError, "project returned inputs of type Tensor"),
        ({"recur": lambda self, inputs, state: (inputs[0], None)}, TypeError, "recur returned a state of type None"),
        ({"recur": lambda self, inputs, state: (inputs[0], inputs[0][0])}, ValueError, r"holds .3, 64.,.* .1, \.\.\."),
        ({"recur": lambda self, inputs, state: (inputs[0], (inputs[0], 7))}, ValueError, "a state that holds 7"),
        ({"recur": lambda self, inputs, state, process_group: 0}, TypeError, "expected mask and cu_seqlens"),
        ({"recur": RecurrentMixer.recur}, NotImplementedError, "Faulty has no recur"),
        ({"read_out": RecurrentMixer.read_out}, NotImplementedError, "Faulty has no o_proj"),
        ({"mix": Mixer.mix}, NotImplementedError, "Faulty has no mix"),
    ],
)
def test_a_faulty_subclass_is_told_its_fault(methods, error, message):
    with pytest.raises(error, match=message):
        layer = make(type("Faulty", (Delay,), methods))
        layer(make_input(1, 3), cache=layer.new_cache())


def test_two_rows_are_not_taken_for_an_output_and_its_loss():
    kind = type("Lossless", (Mixer,), {"has_auxiliary_loss": True, "mix": lambda self, x, *_, **__: x})
    with pytest.raises(TypeError, match=r"mix returned a Tensor, expected \(output, loss\)"):
        make(kind)(make_input(2, 3), return_indexer_loss=True)


def test_the_convolution_and_the_gated_norm_work_by_themselves():
    x, gate, mask = make_input(1, 9), make_input(1, 9), torch.arange(9, device=DEVICE)[None] % 4 != 1
    convolution, norm = make(ShortConvolution), GatedRMSNorm(16).to(x)
    first, history = convolution(x[:, :6], mask=mask[:, :6])
    output = torch.cat([first, convolution(x[:, 6:], history)[0]], 1)
    assert_close(output[mask], F.silu(F.conv1d(F.pad(x[mask].T, (3, 0)), convolution.weight, groups=64)).T, EXACT)
    assert_close(norm(x, gate), F.rms_norm(x.view(1, 9, 4, 16), [16], eps=1e-5).flatten(2) * F.silu(gate), EXACT)
