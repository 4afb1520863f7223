import copy
import pickle

import pytest
import torch
from torch import nn

from fla_layers import GatedLinearAttention
from tests.helpers import DEVICE, TOLERANCE, assert_close, no_waiting_for_the_gpu
from tests.layers.oracle import FEATURE_MAPS
from tests.layers.support import (
    CONVOLUTION,
    assert_matches_oracle,
    feed,
    layer_tolerance,
    make_case,
    make_input,
    make_layer,
    make_mask,
)

EXACT = TOLERANCE[torch.float64]
CASES = ["dense", "masked", "packed", "masked and packed"]
# A first token's output is (q . k) v, which the norm turns into nearly the sign of q . k. With the default epsilon,
# rounding the inputs to bfloat16 can alone move the exact gradients by 3%.
WELL_CONDITIONED = {"norm_eps": 1e-2}
SHARED_CONVOLUTION = CONVOLUTION | {"share_conv_kernel": True}


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"expand_k": 0.75, "expand_v": 2, "num_heads": 2},
        {"num_kv_heads": 1},
        {"num_kv_heads": 2},
        {"use_short_conv": True},
        {"use_short_conv": True, "conv_size": 1},
        {"use_short_conv": True, "conv_size": 7, "conv_bias": True},
        {"share_conv_kernel": True},
        {"use_short_conv": True, "share_conv_kernel": True, "conv_size": 1},
        {"use_short_conv": True, "share_conv_kernel": True, "use_output_gate": False},
        {"use_output_gate": False},
        {"elementwise_affine": False, "norm_eps": 0.1},
        {"gate_logit_normalizer": 0.5, "gate_low_rank_dim": 3},
        {"clamp_min": -0.04},
        *({"feature_map": name} for name in FEATURE_MAPS if name),
    ],
    ids=str,
)
def test_each_option_matches_the_oracle(options):
    layer, x = make_layer(**options), make_input(2, 11)
    assert_matches_oracle(layer, x, layer(x), options, EXACT)


def test_options_set_the_parameters():
    options = {"expand_v": 2, "conv_size": 3, "gate_low_rank_dim": 5, "elementwise_affine": False}
    layer = make_layer(**CONVOLUTION, **options)
    assert {name: list(p.shape) for name, p in layer.state_dict().items()} == {
        "q_proj.weight": [32, 64],
        "k_proj.weight": [16, 64],
        "v_proj.weight": [64, 64],
        "gk_proj.0.weight": [5, 64],
        "gk_proj.1.weight": [16, 5],
        "gk_proj.1.bias": [16],
        "q_conv1d.weight": [32, 1, 3],
        "q_conv1d.bias": [32],
        "k_conv1d.weight": [16, 1, 3],
        "k_conv1d.bias": [16],
        "v_conv1d.weight": [64, 1, 3],
        "v_conv1d.bias": [64],
        "g_proj.weight": [128, 64],
        "o_proj.weight": [64, 128],
    }


@pytest.mark.parametrize("options", [{}, CONVOLUTION, SHARED_CONVOLUTION], ids=["plain", "convolution", "shared"])
@pytest.mark.parametrize("case", CASES)
def test_masks_and_packing_equal_separate_documents(case, options):
    batch, call = make_case(case)
    layer, x = make_layer(**options), make_input(batch, 70)
    if "attention_mask" in call:
        x.data[call["attention_mask"] == 0] = torch.nan
    assert_matches_oracle(layer, x, layer(x, **call), options, EXACT, **call)


@pytest.mark.parametrize("rollback", [0, 3])
@pytest.mark.parametrize("masked", [False, True])
def test_shared_convolution_through_a_cache(masked, rollback):
    layer, x = make_layer(**SHARED_CONVOLUTION), make_input(5, 24)
    call = {"attention_mask": make_mask(24)} if masked else {}
    output = feed(layer, layer.new_cache(rollback), x, [2, 7, 1, 0, 1, 10, 3], **call)
    assert_matches_oracle(layer, x, output, SHARED_CONVOLUTION, EXACT, **call)


def test_shared_convolution_forks_and_rolls_back():
    layer, x, rows = make_layer(**SHARED_CONVOLUTION), make_input(2, 12), [1, 0, 1]
    cache = layer.new_cache(rollback=3)
    feed(layer, cache, torch.cat([x[:, :9], make_input(2, 3)], 1), [8, 4])
    cache.drop(3)
    assert_close(layer(x[rows, 9:], cache=cache.fork(rows)), layer(x)[rows, 9:], EXACT)


def test_shared_convolution_continues_packed_sequences():
    layer, x = make_layer(**SHARED_CONVOLUTION), make_input(3, 12)
    cache, lengths = layer.new_cache(), [2, 0, 7]
    packed = torch.cat([row[:length] for row, length in zip(x, lengths, strict=True)])
    layer(packed[None], cu_seqlens=torch.tensor([0, 2, 2, 9], device=DEVICE), cache=cache)
    following = torch.arange(3)[:, None], torch.tensor(lengths)[:, None] + torch.arange(5)
    assert_close(layer(x[following], cache=cache), layer(x)[following], EXACT)


def test_shared_convolution_trains_compiled_under_autocast():
    torch.compiler.reset()
    options = {"use_short_conv": True, "share_conv_kernel": True, **WELL_CONDITIONED}
    layer, x = make_layer(torch.float32, **options), make_input(1, 70, torch.float32)
    _, call = make_case("masked and packed")
    with torch.autocast(DEVICE, torch.float16):
        output = torch.compile(layer, fullgraph=True, backend="aot_eager")(x, **call)
    assert_matches_oracle(layer, x, output, options, layer_tolerance(torch.float16), **call)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, pytest.param(torch.bfloat16, marks=pytest.mark.gpu)])
@pytest.mark.parametrize("case", ["dense", "masked and packed"])
def test_triton_matches_the_oracle(case, dtype):
    _, call = make_case(case)
    options = {"use_short_conv": case != "dense", **WELL_CONDITIONED}
    layer, x = make_layer(dtype, backend="triton", **options), make_input(1, 70, dtype)
    assert_matches_oracle(layer, x, layer(x, **call), options, layer_tolerance(dtype), **call)


@torch.no_grad()
def test_triton_decodes_after_a_masked_prompt():
    layer, x = make_layer(torch.float32, use_short_conv=True, **WELL_CONDITIONED), make_input(2, 7, torch.float32)
    mask = torch.tensor([[0, 1, 0, 1, 1, 0, 1], [1, 1, 1, 1, 0, 1, 1]], device=DEVICE)
    expected = copy.deepcopy(layer).double()(x.double(), mask)
    layer.backend = "triton"
    assert_close(feed(layer, layer.new_cache(), x, [5, 1, 1], attention_mask=mask), expected, TOLERANCE[torch.float32])


@pytest.mark.parametrize("options", [{}, SHARED_CONVOLUTION], ids=["plain", "shared"])
def test_a_norm_comes_first(options):
    layer, x, mask = make_layer(**options), make_input(5, 20), make_mask(20)
    norm = nn.LayerNorm(64).to(x)
    nn.init.normal_(norm.bias)
    assert_close(layer(x, mask, norm=norm), layer(norm(x), mask), EXACT)


@pytest.mark.parametrize("time", [1, 5])
def test_an_explicit_backend_does_not_fall_back(time):
    with pytest.raises(TypeError, match="backend='triton'"):
        make_layer(backend="triton")(make_input(1, time))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("case", ["dense", "masked and packed"])
@pytest.mark.filterwarnings("error::UserWarning:torch.nn")
def test_autocast_with_backward_outside(case, dtype):
    batch, call = make_case(case)
    options = {"use_short_conv": case != "dense", **WELL_CONDITIONED}
    layer, x = make_layer(torch.float32, **options), make_input(batch, 70, torch.float32)
    with torch.autocast(DEVICE, dtype):
        output = layer(x, **call)
    assert output.dtype == dtype
    assert_matches_oracle(layer, x, output, options, layer_tolerance(dtype), **call)


@pytest.mark.parametrize(
    ("case", "compiler"),
    [
        ("masked", "aot_eager"),  # the model's tests compile the next two
        *(pytest.param(case, "aot_eager", marks=pytest.mark.slow) for case in ("dense", "packed")),
        *(pytest.param(case, "inductor", marks=pytest.mark.gpu) for case in ("dense", "masked and packed")),
    ],
)
def test_trains_as_one_compiled_graph(case, compiler):
    torch.compiler.reset()
    options = {"use_short_conv": True, "conv_bias": True, "num_kv_heads": 2}
    layer = make_layer(torch.float32, **options)
    compiled = torch.compile(layer, fullgraph=True, backend=compiler)
    # The second length makes the time axis symbolic.
    for time in (20, 33):
        batch, call = make_case(case, time)
        x = make_input(batch, time, torch.float32)
        assert_matches_oracle(layer, x, compiled(x, **call), options, TOLERANCE[torch.float32], **call)


@pytest.mark.gpu
@pytest.mark.parametrize("case", CASES)
def test_never_waits_for_the_gpu(case):
    batch, call = make_case(case)
    layer, x = make_layer(torch.float32, **CONVOLUTION), make_input(batch, 70, torch.float32)
    layer(x, **call).sum().backward()
    with no_waiting_for_the_gpu():
        layer(x, **call).sum().backward()


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int32, torch.float32])
def test_mask_dtypes_agree(dtype):
    layer, x, mask = make_layer(), make_input(5, 20), make_mask(20)
    assert torch.equal(layer(x, mask.to(dtype)), layer(x, mask))


@pytest.mark.parametrize(("batch", "time"), [(0, 5), (2, 0)])
@pytest.mark.parametrize("masked", [False, True])
def test_empty_input(batch, time, masked):
    x = make_input(batch, time)
    mask = torch.ones(batch, time, device=DEVICE) if masked else None
    assert make_layer(**CONVOLUTION)(x, mask).shape == x.shape


def test_fits_in_sequential_and_survives_copying():
    layer, x = make_layer(**CONVOLUTION), make_input(2, 9)
    stack = nn.Sequential(copy.deepcopy(layer), pickle.loads(pickle.dumps(layer)))
    assert_close(stack(x), layer(layer(x)), EXACT)


def test_calls_every_projection_as_a_module():
    """Adapters and quantisers replace or hook the modules."""
    layer, called = make_layer(**CONVOLUTION), set()
    leaves = {module for module in layer.modules() if not list(module.children())}
    for module in leaves:
        module.register_forward_hook(lambda module, *_: called.add(module))
    layer(make_input(1, 5))
    assert called == leaves


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"hidden_size": 0}, ValueError),
        ({"hidden_size": 64.0}, TypeError),
        ({"num_heads": 3}, ValueError),
        ({"num_kv_heads": 3}, ValueError),
        ({"expand_k": 0.3}, ValueError),
        ({"expand_v": -1}, ValueError),
        ({"expand_v": 64}, ValueError),
        ({"feature_map": "elu"}, ValueError),
        ({"use_short_conv": "false"}, TypeError),
        ({"share_conv_kernel": "false"}, TypeError),
        ({"conv_size": 0}, ValueError),
        ({"norm_eps": None}, TypeError),
        ({"gate_logit_normalizer": 0}, ValueError),
        ({"clamp_min": 1}, ValueError),
        ({"backend": "cuda"}, ValueError),
    ],
    ids=str,
)
def test_bad_options_are_refused_by_name(options, error):
    with pytest.raises(error, match=next(iter(options))):
        GatedLinearAttention(**{"hidden_size": 64, **options})


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        ({"x": torch.zeros(16, 64)}, ValueError, "x has shape"),
        ({"x": torch.zeros(1, 16, 32)}, ValueError, "hidden_size=64"),
        ({"x": torch.zeros(1, 16, 64, dtype=torch.int64)}, TypeError, "x has dtype"),
        ({"attention_mask": torch.ones(1, 17)}, ValueError, "attention_mask has shape"),
        ({"attention_mask": torch.ones(1, 1, 16, 16)}, ValueError, "attention_mask has shape"),
        ({"attention_mask": torch.full((1, 16), -torch.inf)}, ValueError, "attention_mask holds -inf"),
        ({"attention_mask": [[1] * 16]}, TypeError, "attention_mask must be a tensor"),
        ({"cu_seqlens": torch.tensor([0, 12, 8, 16])}, ValueError, "cu_seqlens"),
        ({"cu_seqlens": torch.tensor([0, 8, 99])}, ValueError, "cu_seqlens"),
        ({"cu_seqlens": torch.tensor([0.0, 16.0])}, TypeError, "cu_seqlens"),
        ({"x": torch.zeros(2, 16, 64), "cu_seqlens": torch.tensor([0, 16])}, ValueError, "batch size 1"),
        ({"cache": {}}, TypeError, "cache is a dict"),
    ],
)
def test_bad_calls_are_refused_by_name(call, error, message):
    layer = GatedLinearAttention(hidden_size=64, use_short_conv=True)
    with pytest.raises(error, match=message):
        layer(**{"x": torch.zeros(1, 16, 64), **call})
