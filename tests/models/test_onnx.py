"""ONNX Runtime gives the logits of the float64 model, for a prompt and the steps after it.

The quick form for a whole model is the example in docs/other-libraries.md.
"""

from copy import deepcopy

import pytest
import torch
from torch.export import Dim
from torch.utils._pytree import tree_leaves

from fla_layers import ops
from fla_layers.models.compat import CACHE_NAME
from tests.helpers import TOLERANCE, assert_close
from tests.layers.support import with_varied_vectors
from tests.models.support import SOFTMAX, STEPPED_MIXERS, make_model, make_tokens
from tests.models.test_saved_fixtures import BOTH_BLOCKS, SECOND_BLOCK

CLOSE = TOLERANCE[torch.float32]
TEXT = {0: Dim("batch"), 1: Dim("time")}
RECURRENT = {
    "gla": "gla",
    **{entry["type"]: entry for entry in STEPPED_MIXERS},
    "gla, shared convolution": {"type": "gla", "share_conv_kernel": True, "feature_map": "logsigmoid"},
    "gla, no convolution": {"type": "gla", "use_short_conv": False},
    **{f"{x}, options": {"type": x, **BOTH_BLOCKS.get(x, {}), **SECOND_BLOCK[x]} for x in ("gla", *BOTH_BLOCKS)},
}


def in_onnx_runtime(module, arguments, cache=None, shapes=None):
    import onnxruntime  # not while each worker collects

    keywords = {} if cache is None else {"cache": cache}
    program = torch.onnx.export(module.eval(), arguments, kwargs=keywords, dynamic_shapes=shapes, verbose=False)
    session = onnxruntime.InferenceSession(program.model_proto.SerializeToString())

    def run(*tensors):
        inputs = {node.name: x.numpy() for node, x in zip(session.get_inputs(), tensors, strict=True)}
        return [torch.from_numpy(x) for x in session.run(None, inputs)]

    return run


def model_of(*mixers):
    return with_varied_vectors(make_model(torch.float32, mixers=list(mixers), num_hidden_layers=len(mixers))).cpu()


@torch.no_grad()
def exact_logits(model, *inputs):
    return deepcopy(model).double()(*inputs, use_cache=False).logits


@pytest.mark.slow
@pytest.mark.parametrize("name", RECURRENT)
def test_a_prefill_of_any_length_and_the_steps_after_it(name):
    model, tokens = model_of(RECURRENT[name]), make_tokens(2, 156).cpu()
    prefill = in_onnx_runtime(model, (tokens[:, :9].clone(),), shapes=({1: TEXT[1]},))
    step = in_onnx_runtime(model, (tokens[:, :1].clone(),), model(tokens)[CACHE_NAME].for_export())
    expected = exact_logits(model, tokens)
    for length in (1, 2, 150):
        logits, *state = prefill(tokens[:, :length])
        assert_close(logits, expected[:, :length], CLOSE, f"a prefill of {length}")
        for at in range(length, length + 6):
            logits, *state = step(tokens[:, at : at + 1], *state)
            assert_close(logits, expected[:, at : at + 1], CLOSE, f"step {at} after {length}")


@pytest.mark.slow
@pytest.mark.parametrize("mixers", [STEPPED_MIXERS, ["gla", *SOFTMAX]], ids=["recurrent", "hybrid"])
def test_one_graph_serves_padded_prompts_and_steps_from_zeros(mixers):
    model, tokens, mask = model_of(*mixers), make_tokens(3, 80).cpu(), torch.rand(3, 80) < 0.7
    mask[0, :72] = False
    cache = model(tokens[:2, :1])[CACHE_NAME].for_export(80)
    shapes = {"input_ids": TEXT, "attention_mask": TEXT, "cache": [{0: TEXT[0]}] * len(tree_leaves(cache))}
    run = in_onnx_runtime(model, (tokens[:2], mask[:2]), cache, shapes)
    state, logits = [x.new_zeros(3, *x.shape[1:]) for x in tree_leaves(cache)], []
    for part in torch.arange(80).split([70, 1, 1, 1, 7]):
        output, *state = run(tokens[:, part], mask[:, part], *state)
        logits.append(output)
    assert_close(torch.cat(logits, 1)[mask], exact_logits(model, tokens, mask)[mask], CLOSE)


@pytest.mark.slow
def test_a_full_cache_is_an_error_there_too():
    model, tokens = model_of("cascade"), make_tokens(2, 4).cpu()
    cache, token = model(tokens)[CACHE_NAME].for_export(5), tokens[:, :1].clone()
    step = in_onnx_runtime(model, (token,), cache)
    _, *state = step(token, *tree_leaves(cache))
    with pytest.raises(Exception, match=r"ScatterElements.*out of data bounds"):
        step(token, *state)


class DeltaRule(torch.nn.Module):
    def forward(self, q, k, v, g, beta, state):
        return ops.chunk_kda(q, k, v, g, beta, None, state, True, True)


def test_the_delta_rule_at_any_length():
    def inputs(time):
        q, k, v, g = (torch.randn(2, time, heads, 8) for heads in (2, 2, 4, 4))
        return q, k, v, -g.abs(), torch.rand(2, time, 4), torch.randn(2, 4, 8, 8)

    run = in_onnx_runtime(DeltaRule(), inputs(9), shapes=(*[{1: TEXT[1]}] * 5, None))
    for tensors in map(inputs, (1, 150)):
        for actual, expected in zip(run(*tensors), DeltaRule()(*(x.double() for x in tensors)), strict=True):
            assert_close(actual, expected, CLOSE)


class Decay(torch.nn.Module):
    def forward(self, logits):
        return ops.log_decay(logits)


def test_steep_gates_keep_their_value():
    logits = torch.linspace(-200, 5, 206)
    (actual,) = in_onnx_runtime(Decay(), (logits,))(logits)
    torch.testing.assert_close(actual.double(), ops.log_decay(logits.double()), rtol=CLOSE, atol=0)


class Packed(torch.nn.Module):
    def forward(self, x, cu_seqlens):
        return ops.chunk_gla(x, x, x, None, cu_seqlens=cu_seqlens)[0]


@pytest.mark.slow
def test_packed_sequences_are_refused():
    with pytest.raises(torch.onnx.OnnxExporterError, match="packed sequences came to an ONNX export"):
        in_onnx_runtime(Packed(), (torch.randn(1, 5, 1, 4), torch.tensor([0, 2, 5])))
