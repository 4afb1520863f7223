import pytest
import torch
from torch.profiler import ProfilerActivity, profile

from fla_layers.ops.sparse import pytorch
from tests.helpers import DEVICE, TOLERANCE, assert_close, relative_error
from tests.layers.sparse.support import (
    EXACT,
    INDEXED,
    KINDS,
    assert_matches_oracle,
    every_kind,
    gradients,
    indexed_kinds,
    make,
    run,
)
from tests.layers.support import HIDDEN_SIZE, layer_tolerance, make_case, make_input, make_mask

SINGLE = TOLERANCE[torch.float32]
VARIANTS = {kind: (kind, {}) for kind in KINDS} | {
    "na clip": ("na", {"mode": "clip"}),
    "na shift": ("na", {"mode": "shift", "kernel_size": 4}),
    "csa dense": ("csa", {"dense": True}),
    "msa dense": ("msa", {"dense": True}),
}
every_variant = pytest.mark.parametrize(("kind", "options"), VARIANTS.values(), ids=VARIANTS)
PRODUCTION_ROPE = {"head_dim": 64, "rotary_dim": 64, "rope_theta": 160000.0, "yarn_factor": 16.0}


def input_for(case, time, dtype=torch.float64):
    batch, call = make_case(case, time)
    x = make_input(batch, time, dtype)
    if "attention_mask" in call:
        x.data[call["attention_mask"] == 0] = torch.nan
    return x, call


@pytest.mark.parametrize("case", ["dense", "masked", "packed", "masked and packed"])
@every_variant
def test_each_sequence_equals_the_definition_on_its_real_tokens(kind, options, case):
    layer, (x, call) = make(kind, **options), input_for(case, 43)
    assert_matches_oracle(layer, x, *run(layer, x, **call), **call)


@every_variant
def test_triton_equals_the_definition(kind, options):
    layer, x = make(kind, torch.float32, backend="triton", **options), make_input(1, 18, torch.float32)
    assert_matches_oracle(layer, x, *run(layer, x), SINGLE)


@every_kind
def test_triton_with_a_mask_and_packing(kind):
    layer, x = make(kind, torch.float32, backend="triton"), make_input(1, 24, torch.float32)
    mask = (torch.arange(24, device=DEVICE) % 7 != 1)[None]
    call = {"attention_mask": mask, "cu_seqlens": torch.tensor([0, 5, 5, 24], device=DEVICE)}
    x.data[~mask] = torch.nan
    assert_matches_oracle(layer, x, *run(layer, x, **call), SINGLE, **call)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("na", {"kernel_size": 4, "dilation": 1, "mode": "clip", "rotary_dim": 16, "num_kv_heads": 4}),
        ("na", {"kernel_size": 50, "dilation": 3, "rotary_dim": 10, "num_kv_heads": 1}),
        ("hca", {"block_size": 1, "window": 1, "o_groups": 1, "rotary_dim": 0}),
        ("hca", {"block_size": 7, "window": 50, "o_groups": 4, "head_dim": 10}),
        ("hca", PRODUCTION_ROPE),
        ("csa", PRODUCTION_ROPE | {"index_head_dim": 64}),
        ("csa", {"block_size": 3, "window": 1, "index_num_heads": 1, "top_k": 5}),
        ("msa", {"block_size": 1, "top_k": 5, "num_kv_heads": 4, "rotary_dim": 0}),
        ("msa", {"block_size": 7, "top_k": 1, "num_kv_heads": 1, "rotary_dim": 16}),
    ],
    ids=str,
)
def test_other_options(kind, options):
    layer, x = make(kind, **options), make_input(2, 30)
    assert_matches_oracle(layer, x, *run(layer, x))


@pytest.mark.parametrize("time", [1, 3, 4, 5, 8, 9])
@every_kind
def test_short_inputs_and_ragged_tails(kind, time):
    layer, x = make(kind), make_input(2, 20)
    assert_close(run(layer, x[:, :time])[0], layer(x)[:, :time], EXACT)


@indexed_kinds
def test_the_loss_is_zero_with_nothing_to_choose_between(kind):
    layer, x = make(kind), make_input(2, {"csa": 3, "msa": 1}[kind])
    _, loss = run(layer, x)
    assert loss.abs() < EXACT
    assert all(gradient.abs().max() < EXACT for gradient in gradients(loss, list(layer.parameters())))


@pytest.mark.parametrize("shape", [(2, 0), (0, 9), (0, 0)])
@pytest.mark.parametrize("backend", ["torch", "triton"])
@every_kind
def test_empty_input(kind, backend, shape):
    layer, x = make(kind, torch.float32, backend=backend), make_input(*shape, torch.float32)
    for call in ({}, {"attention_mask": torch.ones(shape, device=DEVICE)}, {"cache": layer.new_cache(2)}):
        output, loss = run(layer, x, **call)
        assert output.shape == x.shape and (loss is None or loss == 0)
        total = output.sum() + (0 if loss is None else loss)
        assert not any(gradient.any() for gradient in gradients(total, list(layer.parameters())))


@pytest.mark.parametrize("dense", [False, True])
@indexed_kinds
def test_the_loss_trains_the_indexer_alone_and_nothing_else_trains_it(kind, dense):
    layer, x = make(kind, dense=dense), make_input(2, 24)
    named = {"x": x} | dict(layer.named_parameters())
    reached = [
        {name for name, gradient in zip(named, gradients(value, list(named.values())), strict=True) if gradient.any()}
        for value in (result.sum() for result in run(layer, x))
    ]
    indexer = {name for name in named if "indexer" in name}
    assert indexer and reached == [named.keys() - indexer, indexer]


@pytest.mark.parametrize("case", ["dense", "masked", "masked and packed"])
@indexed_kinds
def test_the_loss_mask_leaves_tokens_out_of_the_mean(kind, case):
    layer, (x, call) = make(kind), input_for(case, 40)
    call["indexer_loss_mask"] = (torch.rand(x.shape[:2]) < 0.6).to(DEVICE)
    assert_matches_oracle(layer, x, *run(layer, x, **call), **call)
    assert run(layer, x, **call | {"indexer_loss_mask": torch.zeros_like(call["indexer_loss_mask"])})[1] == 0


@every_kind
def test_a_later_token_never_changes_an_earlier_output(kind):
    layer, x = make(kind, torch.float32), make_input(2, 26, torch.float32).detach()
    expected = layer(x)
    for start in (1, 3, 4, 15, 16, 17, 25):
        output = layer(torch.cat([x[:, :start], 9 * torch.randn_like(x[:, start:])], 1))
        assert torch.equal(output[:, :start], expected[:, :start]), start
        assert not torch.equal(output[:, start], expected[:, start]), start


@pytest.mark.parametrize(("backend", "dtype"), [("torch", torch.float64), ("triton", torch.float32)])
@indexed_kinds
def test_ties_go_to_the_earliest_blocks(kind, backend, dtype):
    layer, x = make(kind, dtype, backend=backend), make_input(1, 21, dtype)
    torch.nn.init.zeros_(
        layer.get_parameter({"csa": "compressor.indexer.q_b", "msa": "indexer.q"}[kind] + "_proj.weight")
    )
    assert_matches_oracle(layer, x, layer(x), tolerance=TOLERANCE[dtype])


@pytest.mark.parametrize("value", [0.0, 1.0])
@every_kind
def test_constant_input(kind, value):
    layer, x = make(kind, rotary_dim=0), torch.full_like(make_input(1, 22), value).requires_grad_()
    output, loss = run(layer, x)
    weights = {name: weight.cpu() for name, weight in layer.state_dict().items()}
    assert_close(output[0], layer.definition(weights, x[0].detach().cpu())[0], EXACT)
    total = output.sum() + (0 if loss is None else loss)
    assert all(gradient.isfinite().all() for gradient in gradients(total, [x, *layer.parameters()]))


@indexed_kinds
def test_top_k_above_the_number_of_blocks_equals_the_dense_warmup(kind):
    layer, x = make(kind, top_k=9), make_input(2, 30)
    sparse = run(layer, x)
    layer.dense_warmup = True
    for actual, expected in zip(sparse, run(layer, x), strict=True):
        assert_close(actual, expected, EXACT)
    layer.dense_warmup, layer.top_k = False, 2
    assert relative_error(layer(x), sparse[0]) > 0.01


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@every_kind
def test_autocast_with_the_backward_pass_outside(kind, dtype):
    # Rounding may change a selection, so this one takes all blocks.
    layer = make(kind, torch.float32, **{"top_k": 8} if kind in INDEXED else {})
    x, cotangent, results = make_input(2, 24, torch.float32), make_input(2, 24, torch.float32).detach(), []
    for enabled in (True, False):
        with torch.autocast(DEVICE, dtype, enabled):
            output, loss = run(layer, x)
        assert output.dtype == (dtype if enabled else torch.float32)
        assert loss is None or loss.dtype == torch.float32
        found = gradients((output * cotangent).sum() + (0 if loss is None else loss), [x, *layer.parameters()])
        assert all(gradient.dtype == torch.float32 and gradient.any() for gradient in found)
        results.append([output, found[0], torch.cat([gradient.flatten() for gradient in found[1:]])])
    for actual, expected in zip(*results, strict=True):
        assert_close(actual, expected, layer_tolerance(dtype))


@pytest.mark.parametrize("case", ["masked", "packed"])
@every_kind
@pytest.mark.slow_if(lambda kind, case: (kind in ("na", "csa")) == (case == "masked"))
def test_compiles_into_one_graph(kind, case):
    torch.compiler.reset()
    layer, (x, call) = make(kind), input_for(case, 30)
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    with torch._functorch.config.patch(donated_buffer=False):  # the check runs two backward passes
        assert_matches_oracle(layer, x, *run(compiled, x, **call), **call)


def test_default_layers_stack_in_a_sequential():
    layers = [layer_class(hidden_size=HIDDEN_SIZE, num_heads=4) for layer_class, _, _ in KINDS.values()]
    stack, x = torch.nn.Sequential(*layers).to(DEVICE, torch.float64).eval(), make_input(2, 70)
    expected = x
    for layer in layers:
        expected = layer(expected)
    assert expected.shape == x.shape and expected.any() and torch.equal(stack(x), expected)


@every_kind
def test_the_largest_tensor_grows_no_faster_than_the_input(kind):
    def largest_allocation(time):
        x = torch.randn(1, time, HIDDEN_SIZE, requires_grad=True)
        with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as trace:
            output, loss = run(layer, x)
            (output.sum() + (0 if loss is None else loss)).backward()
        return max(event.nbytes() for event in trace.profiler.kineto_results.events())

    # Shorter inputs fit in one piece of the PyTorch path, and a piece is square.
    layer = make(kind, torch.float32).cpu()
    assert 0 < largest_allocation(8192) < 2.5 * largest_allocation(4096)


@indexed_kinds
@pytest.mark.parametrize("case", ["packed", "reserved"])
def test_selection_scores_only_the_keys_in_reach(kind, case, monkeypatch):
    """Not those of other documents or a cache's spare capacity, and into lists no longer than they can fill."""
    layer, sizes, top_k = make(kind, top_k=2**16, backend="torch"), [], pytorch.top_k
    monkeypatch.setattr(pytorch, "top_k", lambda *call: sizes.append((call[0].shape[1], call[2])) or top_k(*call))
    if case == "packed":
        layer(make_input(1, 60), cu_seqlens=torch.tensor([0, 20, 40, 60]))
    else:
        (cache := layer.new_cache()).reserve(1000)
        layer(make_input(1, 20), cache=cache)
    assert sizes == [(5, 16 if kind == "csa" else 15)]


@pytest.mark.parametrize(
    ("kinds", "name", "value", "error"),
    [
        (KINDS, "num_heads", 0, ValueError),
        (KINDS, "head_dim", 1024, ValueError),
        (KINDS, "rotary_dim", 7, ValueError),
        (KINDS, "rotary_dim", 18, ValueError),
        (KINDS, "rope_theta", 0.0, ValueError),
        (KINDS, "backend", "cuda", ValueError),
        (["na", "msa"], "num_kv_heads", 3, ValueError),
        (["na"], "kernel_size", 0, ValueError),
        (["na"], "dilation", 1.5, TypeError),
        (["na"], "mode", "wrap", ValueError),
        (["hca", "csa", "msa"], "block_size", 0, ValueError),
        (["hca", "csa", "msa"], "norm_eps", -1.0, ValueError),
        (["hca", "csa"], "window", 0, ValueError),
        (["hca", "csa"], "o_groups", 3, ValueError),
        (["hca", "csa"], "q_lora_rank", 0, ValueError),
        (["hca", "csa"], "o_lora_rank", 0, ValueError),
        (["hca", "csa"], "yarn_factor", "16", TypeError),
        (INDEXED, "top_k", 0, ValueError),
        (INDEXED, "top_k", True, TypeError),
        (INDEXED, "index_head_dim", 4, ValueError),
        (INDEXED, "index_head_dim", 512, ValueError),
        (["csa"], "index_num_heads", 0, ValueError),
    ],
    ids=lambda value: "" if isinstance(value, dict | list | type) else str(value),
)
def test_a_wrong_option_is_refused_by_name(kinds, name, value, error):
    for kind in kinds:
        with pytest.raises(error, match=name):
            make(kind, **{name: value})


@every_kind
def test_a_wrong_call_is_refused_by_name(kind):
    layer, x = make(kind), make_input(2, 20)
    wrong = [{"attention_mask": make_mask(20)}, {"cu_seqlens": torch.tensor([0, 20], device=DEVICE)}]
    for call in wrong + ([{"indexer_loss_mask": make_mask(20)}] if kind in INDEXED else []):
        with pytest.raises(ValueError, match=next(iter(call))):
            layer(x, **call)
    with pytest.raises(ValueError, match="hidden_size"):
        layer(x[..., 1:])
