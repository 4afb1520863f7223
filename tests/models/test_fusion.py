"""The fused steps of a block against its modules called one by one, and the memory that they save."""

from copy import deepcopy

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.utils.parametrize import register_parametrization

from tests.helpers import DEVICE, assert_close, no_waiting_for_the_gpu, relative_error
from tests.models.support import EXACT, LOSS, gradients, make_model, make_tokens
from tests.models.test_lora import with_lora

PARTS = ["attn_norm", "attn", "mlp_norm", "mlp", "mlp.gate_proj", "mlp.down_proj"]
PARTS += [f"attn.{name}" for name in ("q_proj", "gk_proj", "gk_proj.0", "g_proj", "g_norm", "o_proj", "k_conv1d")]


def gradients_of(model, tokens, **call):
    return gradients(model, model(tokens, labels=tokens, **call).loss)


def unfused_gradients(model, tokens):
    called = set()
    with nn.modules.module.register_module_forward_hook(lambda module, *_: called.add(module)):
        result = gradients_of(model, tokens)
    assert called >= {module for module in model.modules() if isinstance(module, nn.Linear | nn.RMSNorm)}
    return result


def bent(x):
    return (x[0].sin(), *x[1:]) if isinstance(x, tuple) else x.sin()


def replace_forward(module):
    forward = module.forward
    module.forward = lambda *inputs: bent(forward(*inputs))


class Sine(nn.Module):
    forward = staticmethod(bent)


class DoublingWeight(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        if function is nn.functional.linear:
            return 2 * function(args[0], args[1].as_subclass(torch.Tensor))
        return super().__torch_function__(function, types, args, kwargs)


CHANGES = {
    "hook": lambda module: module.register_forward_hook(lambda _, inputs, output: bent(output)),
    "pre-hook": lambda module: module.register_forward_pre_hook(lambda _, inputs: bent(inputs)),
    "backward hook": lambda module: module.register_full_backward_hook(lambda _, d_inputs, __: bent(d_inputs)),
    "backward pre-hook": lambda module: module.register_full_backward_pre_hook(lambda _, d_outputs: bent(d_outputs)),
    "forward": replace_forward,
    "parametrization": lambda module: register_parametrization(module, "weight", Sine()),
    "subclass": lambda module: setattr(module, "weight", nn.Parameter(module.weight.data.as_subclass(DoublingWeight))),
    "bias": lambda module: setattr(module, "bias", nn.Parameter(module.weight.data[:, 0].clone(), False)),
}


@pytest.mark.parametrize(
    ("part", "change"),
    [
        *((part, change) for part in PARTS for change in ("hook", "pre-hook")),
        *(("mlp.down_proj", change) for change in list(CHANGES)[2:]),
    ],
)
def test_a_changed_module_takes_effect(part, change):
    model, tokens = make_model(num_hidden_layers=1), make_tokens(1, 5)
    before = gradients_of(model, tokens)
    CHANGES[change](model.model.layers[0].get_submodule(part))
    actual = gradients_of(model, tokens)
    assert relative_error(actual, before) > LOSS
    assert_close(actual, unfused_gradients(model, tokens), EXACT)


@pytest.mark.parametrize("targets", [["q_proj", "down_proj"], ["gk_proj.1", "up_proj", "o_proj"]], ids=str)
def test_adapters_beside_frozen_weights_in_the_kernels(targets):
    model, tokens = with_lora(make_model(torch.float32, num_hidden_layers=1), targets), make_tokens(1, 5)
    exact = deepcopy(model).double()
    model.set_backend("triton")
    assert_close(gradients_of(model, tokens), unfused_gradients(exact, tokens), LOSS)


@pytest.mark.parametrize("compiled", [False, True])
def test_a_block_keeps_no_result_of_a_norm_or_an_activation(compiled):
    torch.compiler.reset()
    options = {"expand_k": 0.25, "expand_v": 0.5, "gate_low_rank_dim": 3, "use_short_conv": False}
    block = make_model(torch.float32, num_hidden_layers=1, backend="triton", **options).model.layers[0]
    hidden, widths = torch.randn(1, 7, 64, device=DEVICE, requires_grad=True), {}

    def note(x):
        storage = x.untyped_storage()
        widths[storage.data_ptr()] = storage.nbytes() / x.element_size() / 7
        return x

    with torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):
        (torch.compile(block, fullgraph=True, backend="aot_eager") if compiled else block)(hidden, None, None)
    # The inputs of two norms; SwiGLU's gate and up; values, heads and their gate; queries, keys and decays.
    assert [list(widths.values()).count(width) for width in (64, 48, 32, 16)] == [2, 2, 3, 3]


def compile_model(model, scope, **options):
    torch.compiler.reset()
    for module in model.model.layers if scope == "blocks" else [model]:
        module.compile(fullgraph=True, **options)


@pytest.mark.parametrize(
    ("scope", "options"),
    [
        ("checkpointed model", {"backend": "aot_eager"}),
        *(pytest.param(scope, {"mode": "reduce-overhead"}, marks=pytest.mark.gpu) for scope in ("model", "blocks")),
    ],
    ids=str,
)
def test_compiled_steps_without_logits(scope, options):
    model = make_model(torch.float32, num_hidden_layers=1 + (scope == "blocks"), use_short_conv=False).train()
    exact = deepcopy(model).double()
    if scope == "checkpointed model":
        model.gradient_checkpointing_enable()
    compile_model(model, scope, **options)
    for _ in range(3):  # a CUDA graph is warmed up, recorded and then replayed
        tokens = make_tokens(2, 20)
        torch.compiler.cudagraph_mark_step_begin()
        assert_close(gradients_of(model, tokens, return_logits=False), gradients_of(exact, tokens), LOSS)


@pytest.mark.gpu
@pytest.mark.parametrize("return_logits", [True, False])
def test_a_step_never_waits_and_repeats_its_bits(return_logits):
    model, tokens = make_model(torch.float32).train(), make_tokens(2, 70)
    first = gradients_of(model, tokens, return_logits=return_logits)
    with no_waiting_for_the_gpu():
        second = gradients_of(model, tokens, return_logits=return_logits)
    assert torch.equal(first, second)


def test_a_checkpoint_outlives_a_hook():
    model, tokens = make_model(num_hidden_layers=1).train(), make_tokens(1, 5)
    expected = gradients_of(model, tokens)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    with model.model.layers[0].attn.q_proj.register_forward_hook(lambda *_: None):
        loss = model(tokens, labels=tokens).loss
    assert_close(gradients(model, loss), expected, EXACT)


@pytest.mark.parametrize(("backend", "return_logits"), [("triton", True), ("torch", False)])
def test_second_order_gradients_are_refused_where_they_would_be_wrong(backend, return_logits):
    model, tokens = make_model(torch.float32, num_hidden_layers=1, backend=backend), make_tokens(1, 5)
    loss = model(tokens, labels=tokens, return_logits=return_logits).loss
    (gradient,) = torch.autograd.grad(loss, model.lm_head.weight, create_graph=True)
    with pytest.raises(RuntimeError, match=r"only first-order gradients.*; use "):
        torch.autograd.grad(gradient.square().sum(), model.lm_head.weight)


def test_tracers_see_the_fused_steps():
    mlp = make_model(torch.float32, num_hidden_layers=1, backend="triton").model.layers[0].mlp
    x = torch.randn(2, 3, mlp.up_proj.in_features, device=DEVICE)
    with torch.no_grad():
        expected = mlp.down_proj(nn.functional.silu(mlp.gate_proj(x)) * mlp.up_proj(x))
        assert_close(torch.vmap(mlp)(x), expected, LOSS)
        traced = make_fx(lambda x: mlp(x))(torch.zeros_like(x))
        assert "silu" in traced.code
        assert_close(traced(x), expected, LOSS)


def test_set_backend_reaches_the_mlp():
    model = make_model(num_hidden_layers=1)
    model.set_backend("torch")
    assert model.model.layers[0].mlp.backend == "torch"


def test_a_rollback_projects_no_token_twice():
    layer, lengths = make_model(num_hidden_layers=1, share_conv_kernel=True).model.layers[0].attn, []
    layer.o_proj.register_forward_hook(lambda _, inputs, output: lengths.append(output.shape[1]))
    cache = layer.new_cache(rollback=2)
    for length in (5, 1):
        layer(layer.o_proj.weight.new_ones(1, length, layer.hidden_size), cache=cache)
    assert lengths == [5, 1]
