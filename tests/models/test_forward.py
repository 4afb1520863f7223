import pytest
import torch
from transformers import AutoModel, DynamicCache

from fla_layers import FLAConfig, FLAForCausalLM, FLAModel
from tests.helpers import DEVICE, TOLERANCE, assert_close
from tests.layers.oracle import float64_weights
from tests.models.oracle import document_logits, next_token_loss
from tests.models.support import (
    EXACT,
    LOSS,
    TINY,
    every_model,
    gradients,
    make_model,
    make_tokens,
    with_and_without_softmax,
)


@pytest.mark.parametrize(
    ("dtype", "options", "layer_options"),
    [
        (torch.float64, {"use_short_conv": False, "tie_word_embeddings": True}, [{}, {}]),
        (torch.float32, {"backend": "triton"}, [{"use_short_conv": True}] * 2),
        (
            torch.float64,
            {
                "num_hidden_layers": 3,
                "clamp_min": -0.05,
                "mixers": ["gla", {"type": "gla", "num_heads": 2, "use_short_conv": False, "clamp_min": None}],
            },
            [
                {"use_short_conv": True, "clamp_min": -0.05},
                {"num_heads": 2},
                {"use_short_conv": True, "clamp_min": -0.05},
            ],
        ),
        (
            torch.float64,
            {"num_hidden_layers": 4, "num_heads": 2, "num_kv_heads": 1, "mixers": ["gla", "gla", "gla", "cascade"]},
            [{"use_short_conv": True, "num_heads": 2, "num_kv_heads": 1}] * 3 + [{"num_heads": 2}],
        ),
    ],
    ids=["tied", "triton", "mixers", "hybrid"],
)
def test_logits_loss_and_gradients_match_the_oracle(dtype, options, layer_options):
    model, tokens = make_model(dtype, **options).train(), make_tokens(2, 14)
    for name, parameter in model.named_parameters():
        if "norm" in name or "bias" in name:
            torch.nn.init.uniform_(parameter, 0.5, 1.5)
    labels = tokens.masked_fill(tokens % 4 == 0, -100)
    output = model(tokens, labels=labels)
    output.loss.backward()

    weights = float64_weights(model)
    logits = torch.stack([document_logits(weights, row, layer_options) for row in tokens.cpu()])
    loss = next_token_loss(logits, labels.cpu())
    loss.backward()
    assert_close(output.logits, logits, TOLERANCE[dtype])
    assert_close(output.loss, loss, LOSS)
    for name, parameter in model.named_parameters():
        assert_close(parameter.grad, weights[name].grad, LOSS, name)


@pytest.mark.parametrize("batch", [1, 3])
@pytest.mark.parametrize("real", [slice(4, None), slice(None, 7), slice(1, None, 2)], ids=["left", "right", "holes"])
@every_model
def test_padding_equals_the_unpadded_row(mixers, batch, real):
    model, tokens = make_model(mixers=mixers), make_tokens(batch, 12)
    mask = torch.ones_like(tokens)
    mask[0] = 0
    mask[0, real] = 1
    logits = model(tokens, mask).logits
    for row in range(batch):
        kept = mask[row].bool()
        assert_close(logits[row, kept], model(tokens[row, kept][None]).logits[0], EXACT)


@every_model
def test_nan_in_padded_embeddings_reaches_no_gradient(mixers):
    model, tokens = make_model(mixers=mixers), make_tokens(1, 9)
    mask = torch.arange(9, device=DEVICE)[None] < 6
    embeddings = model.get_input_embeddings()(tokens).masked_fill(~mask[..., None], torch.nan)
    padded = model(inputs_embeds=embeddings, attention_mask=mask, labels=tokens.masked_fill(~mask, -100)).loss
    assert_close(gradients(model, padded), gradients(model, model(tokens[:, :6], labels=tokens[:, :6]).loss), LOSS)


@with_and_without_softmax
def test_micro_batches_add_up_to_the_joint_batch(mixers):
    model, tokens = make_model(mixers=mixers).train(), make_tokens(2, 30)
    labels = tokens.clone()
    labels[0, 4:] = -100
    parts = sum(model(tokens[[row]], labels=labels[[row]], num_items_in_batch=3 + 29).loss for row in range(2))
    assert_close(gradients(model, parts), gradients(model, model(tokens, labels=labels).loss), LOSS)


@pytest.mark.parametrize("with_labels", [False, True])
def test_shift_labels_are_used_as_they_are(with_labels):
    model, tokens = make_model(), make_tokens(2, 10)
    loss = model(tokens[:, :-1], labels=make_tokens(2, 9) if with_labels else None, shift_labels=tokens[:, 1:]).loss
    assert_close(loss, model(tokens, labels=tokens).loss, LOSS)


@pytest.mark.parametrize("reentrant", [False, True])
@with_and_without_softmax
def test_gradient_checkpointing_recomputes_the_same_gradients(mixers, reentrant):
    model, tokens, calls = make_model(mixers=mixers).train(), make_tokens(2, 10), []
    mask = tokens % 5 != 0
    expected = gradients(model, model(tokens, mask, labels=tokens).loss)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    model.model.layers[0].attn.register_forward_hook(lambda *_: calls.append(1))
    model(tokens, mask, labels=tokens).loss.backward()
    assert len(calls) == 2
    assert_close(torch.cat([p.grad.flatten() for p in model.parameters()]), expected, EXACT)
    with pytest.raises(ValueError, match="gradient checkpointing came with a cache"):
        model(tokens, cache=model.new_cache())


@pytest.mark.parametrize(
    ("mixer", "case", "compiler"),
    [
        *(("gla", case, "aot_eager") for case in ("dense", "packed")),
        *(("cascade", case, "aot_eager") for case in ("dense", "masked")),
        *(pytest.param(mixer, "positions", "inductor", marks=pytest.mark.gpu) for mixer in ("gla", "cascade")),
    ],
)
@pytest.mark.slow_if(lambda case: case == "dense")  # test_fusion.py compiles a dense batch
def test_trains_as_one_compiled_graph(mixer, case, compiler):
    torch.compiler.reset()
    model, tokens = make_model(torch.float32, num_hidden_layers=1, mixers=[mixer]).train(), make_tokens(1, 20)
    call = {
        "dense": {},
        "masked": {"attention_mask": (tokens % 3 != 0).long()},
        "packed": {"cu_seqlens": torch.tensor([0, 7, 20], device=DEVICE)},
        "positions": {"position_ids": torch.arange(20, device=DEVICE)[None] % 7},
    }[case]
    compiled = torch.compile(model, fullgraph=True, backend=compiler)
    actual, expected = (gradients(model, run(tokens, labels=tokens, **call).loss) for run in (compiled, model))
    assert_close(actual, expected, TOLERANCE[torch.float32])


@with_and_without_softmax
def test_optional_outputs(mixers):
    model, tokens = make_model(mixers=mixers), make_tokens(2, 8)
    output = model(tokens, output_hidden_states=True)
    assert len(output.hidden_states) == 3
    assert torch.equal(output.hidden_states[0], model.get_input_embeddings()(tokens))
    assert torch.equal(model(inputs_embeds=output.hidden_states[0]).logits, output.logits)
    assert torch.equal(model.model.layers[0](output.hidden_states[0], None, None), output.hidden_states[1])
    assert torch.equal(model.lm_head(output.hidden_states[-1]), output.logits)
    assert torch.equal(model(tokens, return_dict=False)[0], output.logits)
    assert_close(model(tokens, logits_to_keep=3).logits, output.logits[:, -3:], EXACT)
    assert_close(model(tokens, logits_to_keep=torch.tensor([5, 0])).logits, output.logits[:, [5, 0]], EXACT)
    assert output["past_key_values"].get_seq_length() == 8
    assert list(model.train()(tokens).keys()) == ["logits"]


def test_auto_model_builds_the_decoder():
    decoder = AutoModel.from_config(FLAConfig(**TINY)).to(DEVICE)
    assert type(decoder) is FLAModel
    assert decoder(make_tokens(2, 5)).last_hidden_state.shape == (2, 5, 64)


@pytest.mark.parametrize("tied", [False, True])
@every_model
def test_initialising_after_meta_leaves_nothing_unset(mixers, tied):
    with torch.device("meta"):
        model = FLAForCausalLM(FLAConfig(**TINY, mixers=mixers, conv_bias=True, tie_word_embeddings=tied))
    model.to_empty(device=DEVICE)
    for tensor in (*model.parameters(), *model.buffers()):
        tensor.data.fill_(torch.nan)
    model.init_weights()
    assert [name for name, x in (*model.named_parameters(), *model.named_buffers()) if not x.isfinite().all()] == []
    assert (model.lm_head.weight is model.model.embeddings.weight) == tied


@with_and_without_softmax
def test_set_backend_reaches_every_block(mixers):
    model = make_model(mixers=mixers)
    model.set_backend("triton")
    assert [block.attn.backend for block in model.model.layers] == ["triton"] * 2
    with pytest.raises(ValueError, match="backend is 'gpu'"):
        model.set_backend("gpu")


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        ({"input_ids": None}, ValueError, "neither of input_ids"),
        ({"inputs_embeds": torch.zeros(1, 4, 64)}, ValueError, "both of input_ids"),
        ({"input_ids": torch.ones(4, dtype=torch.int64)}, ValueError, "input_ids has shape"),
        ({"attention_mask": torch.ones(1, 5)}, ValueError, "attention_mask has shape"),
        ({"attention_mask": torch.ones(1, 1, 4, 4)}, ValueError, "attention_mask has shape"),
        ({"labels": torch.ones(4, 1, dtype=torch.int64)}, ValueError, "labels has shape"),
        ({"past_key_values": DynamicCache()}, TypeError, "cache is a DynamicCache"),
        ({"output_attentions": True}, ValueError, "output_attentions"),
        ({"is_causal": False}, ValueError, "is_causal"),
        ({"cu_seq_lens": torch.tensor([0, 4])}, TypeError, "'cu_seq_lens'"),
    ],
)
def test_bad_calls_are_refused_by_name(call, error, message):
    with pytest.raises(error, match=message):
        make_model().cpu()(**{"input_ids": torch.ones(1, 4, dtype=torch.int64), **call})
