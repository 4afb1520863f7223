import copy
import pickle

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.attention import SDPBackend, sdpa_kernel

from fla_layers import CascadeAttention
from fla_layers.layers import RecurrentCache
from fla_layers.layers.parts.rotary import Rotation
from tests.helpers import DEVICE, TOLERANCE, assert_close, no_waiting_for_the_gpu
from tests.layers.oracle import rotate
from tests.layers.support import (
    assert_matches_oracle,
    feed,
    layer_tolerance,
    make_cascade,
    make_case,
    make_input,
    make_mask,
    with_varied_vectors,
)
from tests.layers.test_context_parallel import LAYERS, assert_slices_match_oracle

EXACT = TOLERANCE[torch.float64]
CASES = ["dense", "masked", "packed", "masked and packed"]
# With the whole head turning, a key's bias has a gradient; without rotation the true one is zero.
GROUPED = {"num_kv_heads": 2, "qkv_bias": True, "o_bias": True}
WINDOW = {"window": 5, "rotary_dim": 8}
# At these lengths, some pairs keep their rate, some are slowed in part and some in full.
LLAMA3 = dict(rope_type="llama3", factor=8, original_max_position_embeddings=32, low_freq_factor=1, high_freq_factor=4)
YARN = {"rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 64}
SCALED = {"num_kv_heads": 2, "qk_norm": True, "norm_eps": 0.1, "rope_scaling": YARN}


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"num_heads": 1},
        {"num_kv_heads": 1},
        {"num_heads": 3, "head_dim": 10},
        {"head_dim": 5, "rotary_dim": 0},
        {"head_dim": 256, "num_heads": 1},
        {"rope_theta": 3},
        {"rotary_dim": 2},
        {"window": 2},
        {"window": 99},
        GROUPED,
        {"qk_norm": True, "rotary_dim": 0},
        {"rope_scaling": {"rope_type": "linear", "factor": 2.5}},
        {"rope_scaling": LLAMA3},
        {"rope_scaling": YARN | {"beta_fast": 4, "beta_slow": 0.5, "truncate": False, "attention_factor": 0.8}},
        SCALED | {"rotary_dim": 8},
    ],
    ids=str,
)
@pytest.mark.parametrize("backend", ["auto", "torch"])
def test_each_option_matches_the_oracle(options, backend):
    layer, x = with_varied_vectors(make_cascade(backend=backend, **options)), make_input(2, 11)
    assert_matches_oracle(layer, x, layer(x), options, EXACT)


def test_options_set_the_parameters_and_there_are_no_buffers():
    layer = make_cascade(head_dim=10, **GROUPED)
    assert not list(layer.buffers())
    assert {name: list(p.shape) for name, p in layer.state_dict().items()} == {
        "q_proj.weight": [40, 64],
        "q_proj.bias": [40],
        "k_proj.weight": [20, 64],
        "k_proj.bias": [20],
        "v_proj.weight": [20, 64],
        "v_proj.bias": [20],
        "o_proj.weight": [64, 40],
        "o_proj.bias": [64],
    }


@pytest.mark.parametrize("options", [GROUPED, WINDOW, SCALED], ids=["grouped", "window", "scaled"])
@pytest.mark.parametrize("case", CASES)
def test_masks_and_packing_equal_separate_documents(case, options):
    batch, call = make_case(case, 30)
    layer, x = with_varied_vectors(make_cascade(**options)), make_input(batch, 30)
    if "attention_mask" in call:
        x.data[call["attention_mask"] == 0] = torch.nan
    assert_matches_oracle(layer, x, layer(x, **call), options, EXACT, **call)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, pytest.param(torch.bfloat16, marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("case", "options"), [("dense", GROUPED), ("masked and packed", WINDOW)])
def test_triton_matches_the_oracle(case, options, dtype):
    _, call = make_case(case, 30)
    layer, x = make_cascade(dtype, backend="triton", **options), make_input(1, 30, dtype)
    assert_matches_oracle(layer, x, layer(x, **call), options, layer_tolerance(dtype), **call)


@pytest.mark.parametrize("cached", [False, True])
def test_an_explicit_backend_does_not_fall_back(cached):
    layer = make_cascade(backend="triton")
    with pytest.raises(TypeError, match="backend='triton'"):
        layer(make_input(1, 5), cache=layer.new_cache() if cached else None)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("head_dim", [12, 16, 192, 208, 256])
def test_plain_attention_needs_no_score_matrix(head_dim, dtype, monkeypatch):
    options = {"num_kv_heads": 2, "head_dim": head_dim}
    layer, x = make_cascade(dtype, **options), make_input(2, 20, dtype)
    if head_dim % 8 == 0:
        monkeypatch.delattr("fla_layers.layers.parts.sdpa.attention")
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.CUDNN_ATTENTION]):
        output = layer(x)
    assert_matches_oracle(layer, x, output, options, layer_tolerance(dtype))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("case", ["dense", "masked and packed", "cached"])
def test_autocast_with_backward_outside(case, dtype):
    batch, call = make_case("masked" if case == "cached" else case, 30)
    layer, x = make_cascade(torch.float32, **GROUPED), make_input(batch, 30, torch.float32)
    with torch.autocast(DEVICE, dtype):
        output = feed(layer, layer.new_cache(), x, [20, 1, 9], **call) if case == "cached" else layer(x, **call)
    assert output.dtype == dtype
    assert_matches_oracle(layer, x, output, GROUPED, layer_tolerance(dtype), **call)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_normed_heads_stay_in_half_precision_under_autocast(dtype):
    layer, x = with_varied_vectors(make_cascade(torch.float32, **SCALED)), make_input(2, 30, torch.float32)
    cache, unnormed = layer.new_cache(), make_cascade(torch.float32, num_kv_heads=2)
    with torch.autocast(DEVICE, dtype):
        output = feed(layer, cache, x, [20, 1, 9])
        feed(unnormed, plain_cache := unnormed.new_cache(), x, [20, 1, 9])
    assert cache.nbytes == plain_cache.nbytes
    assert_matches_oracle(layer, x, output, SCALED, layer_tolerance(dtype))


@pytest.mark.parametrize("case", ["dense", "masked and packed"])
@pytest.mark.slow_if(lambda case: case == "dense")
def test_scaled_positions_continue_across_ranks(pool, case, monkeypatch):
    monkeypatch.setitem(LAYERS, "scaled", (lambda *x, **y: with_varied_vectors(make_cascade(*x, **y)), SCALED))
    assert_slices_match_oracle(pool, "scaled", [23, 7], *make_case(case, 30))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_angles_are_accurate_far_into_a_sequence(dtype):
    x, first = torch.randn(1, 4, 2, 64).to(DEVICE, dtype), 50_000_001
    with torch.autocast(DEVICE, torch.bfloat16):
        turned = Rotation.at(first + torch.arange(4, device=DEVICE)[None], 48, 1e4, dtype).apply(x)
    assert turned.dtype == dtype
    assert_close(turned[0], rotate(x[0].double().cpu(), 48, 1e4, first), torch.finfo(dtype).eps)


@pytest.mark.parametrize(
    ("case", "compiler"),
    [
        *((case, "aot_eager") for case in ("masked", "packed")),
        *(pytest.param(case, "inductor", marks=pytest.mark.gpu) for case in CASES),
    ],
)
@pytest.mark.slow_if(lambda case: case == "masked")  # the model's tests compile it
def test_trains_as_one_compiled_graph(case, compiler):
    torch.compiler.reset()
    options = GROUPED | SCALED | {"rope_scaling": YARN if "packed" in case else LLAMA3} if case != "dense" else GROUPED
    layer = with_varied_vectors(make_cascade(torch.float32, **options))
    compiled = torch.compile(layer, fullgraph=True, backend=compiler)
    # The second length makes the time axis symbolic.
    for time in (20, 33):
        batch, call = make_case(case, time)
        x = make_input(batch, time, torch.float32)
        assert_matches_oracle(layer, x, compiled(x, **call), options, TOLERANCE[torch.float32], **call)


@pytest.mark.parametrize("options", [GROUPED, WINDOW], ids=["grouped", "window"])
@torch.no_grad()
def test_decoding_in_place_equals_one_pass(options):
    layer, x, mask = make_cascade(**options), make_input(5, 90), make_mask(90)
    assert_close(feed(layer, layer.new_cache(), x, [3] + [1] * 87, mask), layer(x, mask), EXACT)


def as_traced_graph(step):
    """Like a CUDA graph, it holds the same tensors and runs no Python of the cache."""
    return make_fx(lambda: step())()


def as_cuda_graph(step):
    step()  # compiles the kernels
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = step()
    return lambda: (graph.replay(), output)[1]


@pytest.mark.parametrize("record", [as_traced_graph, pytest.param(as_cuda_graph, marks=pytest.mark.gpu)])
@pytest.mark.parametrize("options", [GROUPED, WINDOW, SCALED], ids=["grouped", "window", "scaled"])
@torch.no_grad()
def test_a_reserved_step_can_be_replayed(options, record):
    layer, rows = make_cascade(torch.float32, **options), [1, 0, 1, 1, 0]
    prompt, x, mask = make_input(2, 40, torch.float32), make_input(5, 20, torch.float32), make_mask(20).bool()
    whole_mask = torch.cat([mask.new_ones(5, 40), mask], 1)
    expected = layer(torch.cat([prompt[rows], x], 1), whole_mask)[:, 40:]
    cache = layer.new_cache()
    layer(prompt, cache=cache)
    cache = cache.fork(rows)
    layer(x[:, :2], mask[:, :2], cache=cache)
    cache.reserve(17)

    token, real = x[:, 2:3].clone(), mask[:, 2:3].clone()
    replay = record(lambda: layer(token, real, cache=cache))  # either way, token 2 is fed once
    for t in range(3, 19):
        token.copy_(x[:, t : t + 1])
        real.copy_(mask[:, t : t + 1])
        assert_close(replay(), expected[:, t : t + 1], TOLERANCE[torch.float32])
    # Only a capture tells the cache that its own count of the steps is stale; a fork never trusts that count.
    cache = cache if record is as_cuda_graph else cache.fork(range(5))
    assert_close(layer(x[:, 19:], mask[:, 19:], cache=cache), expected[:, 19:], TOLERANCE[torch.float32])


@pytest.mark.gpu
@pytest.mark.parametrize("options", [GROUPED, WINDOW, SCALED], ids=["grouped", "window", "scaled"])
@pytest.mark.parametrize("case", CASES)
def test_never_waits_for_the_gpu(case, options):
    batch, call = make_case(case)
    layer, x = make_cascade(torch.float32, **options), make_input(batch, 70, torch.float32)
    layer(x, **call).sum().backward()
    with no_waiting_for_the_gpu():
        layer(x, **call).sum().backward()


@pytest.mark.gpu
@torch.no_grad()
def test_a_padded_prompt_and_its_decoding_never_wait_for_the_gpu():
    layer, x, mask = make_cascade(torch.float32, **GROUPED), make_input(5, 90, torch.float32), make_mask(90)
    feed(layer, layer.new_cache(), x, [20] + [1] * 70, mask)
    with no_waiting_for_the_gpu():
        feed(layer, layer.new_cache(), x, [20] + [1] * 70, mask)


@pytest.mark.parametrize(("batch", "time"), [(0, 5), (2, 0)])
@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("cached", [False, True])
def test_empty_input(batch, time, masked, cached):
    layer, x = make_cascade(**GROUPED), make_input(batch, time)
    mask = torch.ones(batch, time, device=DEVICE) if masked else None
    output = layer(x, mask, cache=layer.new_cache() if cached else None)
    output.sum().backward()
    assert output.shape == x.grad.shape == x.shape


def test_fits_in_sequential_and_survives_copying():
    layer, x = make_cascade(**WINDOW), make_input(2, 9)
    stack = nn.Sequential(copy.deepcopy(layer), pickle.loads(pickle.dumps(layer)))
    assert_close(stack(x), layer(layer(x)), EXACT)


def test_calls_every_projection_as_a_module():
    """Adapters and quantisers replace or hook the modules."""
    layer, called = make_cascade(qk_norm=True), set()
    for module in layer.children():
        module.register_forward_hook(lambda module, *_: called.add(module))
    layer(make_input(1, 5))
    assert len(called) == 6


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"hidden_size": 0}, ValueError),
        ({"hidden_size": 2048}, ValueError),
        ({"num_heads": 3}, ValueError),
        ({"num_kv_heads": 3}, ValueError),
        ({"head_dim": 258}, ValueError),
        ({"head_dim": 7}, ValueError),
        ({"head_dim": 8.0}, TypeError),
        ({"rope_theta": 0}, ValueError),
        ({"rotary_dim": 3}, ValueError),
        ({"rotary_dim": 18}, ValueError),
        ({"rotary_dim": 0.5}, TypeError),
        ({"rope_scaling": "yarn"}, TypeError),
        ({"rope_scaling": {"factor": 2}}, ValueError),
        ({"rope_scaling": {"rope_type": "dynamic", "factor": 2}}, ValueError),
        ({"rope_scaling": {"rope_type": "llama3", "factor": 2}}, ValueError),
        ({"rope_scaling": LLAMA3 | {"low_freq_factor": 4}}, ValueError),
        ({"rope_scaling": YARN | {"mscale": 1}}, ValueError),
        ({"rope_scaling": YARN | {"factor": 0}}, ValueError),
        ({"rope_scaling": YARN | {"beta_slow": 40}}, ValueError),
        ({"rope_scaling": YARN | {"truncate": 0}}, TypeError),
        ({"rope_theta": 1, "rope_scaling": YARN}, ValueError),
        ({"qk_norm": 1}, TypeError),
        ({"norm_eps": 0}, ValueError),
        ({"window": 0}, ValueError),
        ({"qkv_bias": "false"}, TypeError),
        ({"backend": "cuda"}, ValueError),
    ],
    ids=str,
)
def test_bad_options_are_refused_by_name(options, error):
    with pytest.raises(error, match=next(iter(options))):
        CascadeAttention(**{"hidden_size": 64, "num_heads": 4, **options})


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        ({"x": torch.zeros(1, 16, 32)}, ValueError, "hidden_size=64"),
        ({"attention_mask": torch.ones(1, 17)}, ValueError, "attention_mask has shape"),
        ({"cu_seqlens": torch.tensor([0, 12, 8, 16])}, ValueError, "cu_seqlens"),
        ({"cu_seqlens": torch.tensor([99, 100]), "attention_mask": torch.ones(1, 16)}, ValueError, "cu_seqlens"),
        ({"cache": RecurrentCache()}, TypeError, "cache is a RecurrentCache"),
    ],
)
def test_bad_calls_are_refused_by_name(call, error, message):
    with pytest.raises(error, match=message):
        CascadeAttention(64, num_heads=4)(**{"x": torch.zeros(1, 16, 64), **call})
