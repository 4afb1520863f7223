"""GatedDeltaNet, KimiDeltaAttention and Mamba2. The tests of caches, ranks and transforms cover them too."""

import copy
import math
import pickle

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from fla_layers import GatedDeltaNet, KimiDeltaAttention, Mamba2
from fla_layers.layers.parts.norms import RMSNorm
from tests.helpers import DEVICE, TOLERANCE, assert_close, no_waiting_for_the_gpu
from tests.layers.support import (
    HIDDEN_SIZE,
    STEPPED,
    assert_matches_oracle,
    feed,
    layer_tolerance,
    make_case,
    make_input,
    make_mask,
    make_stepped,
)

EXACT = TOLERANCE[torch.float64]
CASES = ["dense", "masked", "packed", "masked and packed"]
every_layer = pytest.mark.parametrize("name", STEPPED)


def assert_right(name, layer, x, output, tolerance, options=None, **call):
    assert_matches_oracle(layer, x, output, STEPPED[name][1] | (options or {}), tolerance, **call)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("gated_delta", {"num_v_heads": None, "head_dim": 6, "expand_v": 1.5, "norm_eps": 0.1}),
        ("gated_delta", {"conv_size": 1, "conv_bias": True, "allow_neg_eigval": True}),
        ("gated_delta", {"use_short_conv": False, "use_gate": False}),
        ("gated_delta", {"output_gate_activation": "sigmoid"}),
        ("gated_delta", {"expand_v": 32}),
        ("kda", {"num_heads": 1, "head_dim": 6, "expand_v": 0.5, "conv_size": 7, "conv_bias": True}),
        ("kda", {"use_short_conv": False, "allow_neg_eigval": True, "lower_bound": -2}),
        ("kda", {"head_dim": 2, "expand_v": 129}),
        ("mamba2", {"n_groups": 1, "expand": 1.5, "state_size": 5, "conv_kernel": 2, "use_conv_bias": False}),
        ("mamba2", {"n_groups": 1, "norm_before_gate": True}),
        ("mamba2", {"n_groups": 4, "norm_before_gate": True, "use_bias": True, "D_has_hdim": True}),
        ("mamba2", {"rmsnorm": False, "dt_limit": (0.2, 0.4)}),
        ("mamba2", {"rmsnorm": False, "norm_before_gate": True}),
    ],
    ids=str,
)
def test_each_option_matches_the_oracle_in_one_pass_and_in_steps(name, options):
    layer, x = make_stepped(name, **options), make_input(2, 11)
    assert_right(name, layer, x, layer(x), EXACT, options)
    with torch.no_grad():
        (cache := layer.new_cache()).reserve(11)
        assert_close(feed(layer, cache, x, [8, 1, 1, 1]), layer(x), EXACT)


@pytest.mark.parametrize(
    ("options", "heads"),
    [
        ({}, (2, 64)),
        ({"num_heads": 8}, (8, 16)),
        ({"head_dim": 8}, (16, 8)),
        ({"num_heads": 4, "head_dim": 32}, (4, 32)),
    ],
)
def test_mamba2s_number_and_size_of_heads_follow_from_each_other(options, heads):
    layer = Mamba2(HIDDEN_SIZE, **options)
    assert (layer.num_heads, layer.head_dim) == heads


def test_mamba2s_options_set_the_parameters():
    layer = make_stepped("mamba2", conv_kernel=2, use_conv_bias=False, use_bias=True, D_has_hdim=True, rmsnorm=False)
    assert {name: list(x.shape) for name, x in layer.state_dict().items()} == {
        "in_proj.weight": [196, 64],
        "in_proj.bias": [196],
        "conv1d.weight": [128, 1, 2],
        "A_log": [4],
        "dt_bias": [4],
        "D": [64],
        "out_proj.weight": [64, 64],
        "out_proj.bias": [64],
    }


@every_layer
@pytest.mark.parametrize("case", CASES)
def test_masks_and_packing_equal_separate_documents(name, case):
    batch, call = make_case(case, 70 if case == "masked and packed" else 20)
    layer, x = make_stepped(name), make_input(batch, 70 if case == "masked and packed" else 20)
    if "attention_mask" in call:
        x.data[call["attention_mask"] == 0] = torch.nan
    assert_right(name, layer, x, layer(x, **call), EXACT, **call)


@pytest.mark.gpu
@every_layer
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("case", ["dense", "masked and packed"])
def test_triton_matches_the_oracle(name, case, dtype):
    _, call = make_case(case)
    layer, x = make_stepped(name, dtype, backend="triton"), make_input(1, 70, dtype)
    assert_right(name, layer, x, layer(x, **call), layer_tolerance(dtype), **call)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", [GatedDeltaNet, KimiDeltaAttention, Mamba2])
def test_triton_at_the_default_sizes_in_one_pass_and_in_steps(kind):
    layer, x, mask = kind(HIDDEN_SIZE).to(DEVICE), make_input(5, 70, torch.float32), make_mask(70)
    exact, exact_x = copy.deepcopy(layer).double(), x.detach().double().requires_grad_()
    layer.backend, exact.backend = "triton", "torch"
    output, expected, cotangent = layer(x, mask), exact(exact_x, mask), torch.randn_like(x)
    assert_close(output, expected, TOLERANCE[torch.float32])
    gradients = torch.autograd.grad(output, x, cotangent) + torch.autograd.grad(expected, exact_x, cotangent.double())
    assert_close(*gradients, TOLERANCE[torch.float32])
    with torch.no_grad():
        (cache := layer.new_cache()).reserve(70)
        assert_close(feed(layer, cache, x, [62, *[1] * 8], mask), expected, TOLERANCE[torch.float32])


@pytest.mark.gpu
@every_layer
@pytest.mark.parametrize("case", CASES)
def test_never_waits_for_the_gpu(name, case):
    batch, call = make_case(case)
    layer, x = make_stepped(name, torch.float32), make_input(batch, 70, torch.float32)
    layer(x, **call).sum().backward()
    with no_waiting_for_the_gpu():
        layer(x, **call).sum().backward()


@every_layer
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.filterwarnings("error::UserWarning:torch.nn")
def test_autocast_with_backward_outside(name, dtype):
    _, call = make_case("masked and packed")
    layer, x = make_stepped(name, torch.float32), make_input(1, 70, torch.float32)
    with torch.autocast(DEVICE, dtype):
        output = layer(x, **call)
    assert output.dtype == dtype
    assert_right(name, layer, x, output, layer_tolerance(dtype), **call)


@every_layer
@pytest.mark.parametrize("compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.gpu)])
def test_trains_as_one_compiled_graph(name, compiler):
    torch.compiler.reset()
    layer = make_stepped(name, torch.float32)
    compiled = torch.compile(layer, fullgraph=True, backend=compiler)
    for time in (20, 33) if compiler == "inductor" else (20,):  # a second length makes the time axis symbolic
        x, (_, call) = make_input(1, time, torch.float32), make_case("masked and packed", time)
        assert_right(name, layer, x, compiled(x, **call), TOLERANCE[torch.float32], **call)


@every_layer
@pytest.mark.parametrize("kind", [RMSNorm, nn.LayerNorm])
def test_a_norm_comes_first(name, kind):
    layer, x, mask = make_stepped(name), make_input(5, 20), make_mask(20)
    norm = kind(HIDDEN_SIZE, 0.1).to(x)
    nn.init.normal_(norm.weight)
    assert_close(layer(x, mask, norm=norm), layer(norm(x), mask), EXACT)


@every_layer
def test_hooks_on_every_part_are_called_and_change_nothing(name):
    layer, x, norm, called = make_stepped(name), make_input(1, 5), RMSNorm(HIDDEN_SIZE, 0.1).to(DEVICE), set()
    expected, parts = layer(x, norm=norm), set(layer.modules())
    for module in parts:
        module.register_forward_hook(lambda module, *_: called.add(module))
    assert_close(layer(x, norm=norm), expected, EXACT)
    assert called == parts


@every_layer
def test_empty_input_and_copies(name):
    layer = make_stepped(name)
    for x in (make_input(0, 5), make_input(2, 0)):
        assert layer(x).shape == layer(x, x.new_ones(x.shape[:2])).shape == x.shape
    x = make_input(2, 9)
    assert_close(nn.Sequential(copy.deepcopy(layer), pickle.loads(pickle.dumps(layer)))(x), layer(layer(x)), EXACT)


@every_layer
def test_the_steepest_published_rates_and_repeated_tokens(name):
    layer, x = make_stepped(name, torch.float32), make_input(1, 1, torch.float32).expand(1, 70, -1)
    layer.A_log.data[0], layer.dt_bias.data[0] = 4.9, 20
    with torch.no_grad():
        assert_close(layer(x), copy.deepcopy(layer).double()(x.double()), TOLERANCE[torch.float32])
    assert all(gradient.isfinite().all() for gradient in torch.autograd.grad(layer(x).sum(), layer.parameters()))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("kind", "options", "rates", "steps"),
    [
        (GatedDeltaNet, {}, (0, 16), (0.001, 0.1)),
        (KimiDeltaAttention, {}, (1, 16), (0.001, 0.1)),
        (KimiDeltaAttention, {"lower_bound": -5}, (1, 1), (0.001, 0.1)),
        (Mamba2, {"expand": 1000}, (1, 16), (0.001, 0.1)),
        (Mamba2, {"expand": 1000, "A_init_range": [2, 3], "dt_min": 0.01, "dt_max": 1}, (2, 3), (0.01, 1)),
        (Mamba2, {"expand": 1000, "dt_init_floor": 0.5}, (1, 16), (0.5, 0.5)),
    ],
)
def test_rates_start_uniform_and_steps_log_uniform(kind, options, rates, steps, dtype):
    new = kind(2, num_heads=2000, head_dim=1, **options).to(dtype)
    with torch.device("meta"):
        reset = kind(2, num_heads=2000, head_dim=1, **options).to(dtype)
    for weight in reset.to_empty(device="cpu").parameters():
        weight.data.fill_(torch.nan)
    reset.reset_parameters()
    quarters = torch.linspace(0, 1, 5)
    for layer in (new, reset):
        assert all(weight.isfinite().all() for weight in layer.parameters())
        assert kind is not Mamba2 or (layer.D == 1).all()
        drawn = layer.A_log.float().exp(), F.softplus(layer.dt_bias.float()).log()
        for values, (low, high) in zip(drawn, (rates, map(math.log, steps)), strict=True):
            allowed = 0.04 * (high - low) + 0.01
            torch.testing.assert_close(values.quantile(quarters), low + (high - low) * quarters, rtol=0, atol=allowed)


@pytest.mark.parametrize(
    ("name", "options", "error"),
    [
        ("gated_delta", {"num_heads": 0}, ValueError),
        ("gated_delta", {"num_v_heads": 3}, ValueError),
        ("gated_delta", {"num_v_heads": 1}, ValueError),
        ("gated_delta", {"head_dim": 257}, ValueError),
        ("gated_delta", {"head_dim": 16.0}, TypeError),
        ("gated_delta", {"expand_v": 0.3}, ValueError),
        ("gated_delta", {"expand_v": 33}, ValueError),
        ("gated_delta", {"expand_v": 513, "head_dim": 1}, ValueError),
        ("gated_delta", {"use_gate": "false"}, TypeError),
        ("gated_delta", {"output_gate_activation": "tanh"}, ValueError),
        ("gated_delta", {"norm_eps": 0}, ValueError),
        ("kda", {"allow_neg_eigval": 1}, TypeError),
        ("kda", {"conv_size": 0}, ValueError),
        ("kda", {"lower_bound": 5}, ValueError),
        ("kda", {"lower_bound": -math.inf}, ValueError),
        ("mamba2", {"num_heads": 3}, ValueError),
        ("mamba2", {"num_heads": 128}, ValueError),
        ("mamba2", {"head_dim": 8}, ValueError),
        ("mamba2", {"expand": 0.3}, ValueError),
        ("mamba2", {"expand": 64}, ValueError),
        ("mamba2", {"n_groups": 3}, ValueError),
        ("mamba2", {"state_size": 513}, ValueError),
        ("mamba2", {"rmsnorm": None}, TypeError),
        ("mamba2", {"dt_limit": 1.0}, TypeError),
        ("mamba2", {"dt_limit": (1, 0.5)}, ValueError),
        ("mamba2", {"A_init_range": (1, math.inf)}, ValueError),
        ("mamba2", {"dt_min": 0.5}, ValueError),
    ],
    ids=str,
)
def test_bad_options_are_refused_by_name(name, options, error):
    with pytest.raises(error, match=next(iter(options))):
        make_stepped(name, **options)


@pytest.mark.parametrize("n_groups", [1, 2])
@pytest.mark.parametrize("autocast", [False, True])
def test_mamba2_in_float16_normalises_a_gated_output_beyond_its_range(n_groups, autocast):
    layer = make_stepped("mamba2", torch.float32 if autocast else torch.float16, n_groups=n_groups)
    heads, gate = ((300 * make_input(2, 5)).detach().half().requires_grad_() for _ in range(2))
    with torch.autocast(heads.device.type, torch.float16, enabled=autocast):
        output = layer.read_out(heads, gate)
    expected = copy.deepcopy(layer).double().read_out(heads.double(), gate.double())
    assert output.dtype == torch.float16
    results = [(y, *torch.autograd.grad(y.sum(), (heads, gate))) for y in (output, expected)]
    for result, truth in zip(*results, strict=True):
        assert_close(result, truth.double(), TOLERANCE[torch.float16])
