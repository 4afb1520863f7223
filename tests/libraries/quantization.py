"""bitsandbytes and torchao, on our models and on patched ones. `make test-libraries` runs this file."""

import pytest
import torch
from bitsandbytes.functional import dequantize_4bit
from bitsandbytes.nn import Linear4bit
from peft import LoraConfig, get_peft_model, prepare_model_for_kbit_training
from torchao.quantization import Int8WeightOnlyConfig, quantize_
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, TorchAoConfig

from fla_layers import patch
from tests.helpers import DEVICE, TOLERANCE, assert_close, relative_error
from tests.integrations.support import stock_model
from tests.models.support import STEPPED_MIXERS, gradients, greedy_by_full_passes, make_model, make_tokens

OURS = {
    "recurrent and cascade": ["gla", *STEPPED_MIXERS, "cascade"],
    "sparse": ["neighborhood", "heavily_compressed", "compressed_sparse", "minimax_sparse"],
}
QUICK = ["recurrent and cascade", "qwen3_5_text"]
every_model = pytest.mark.parametrize(
    "name", [*QUICK, *(pytest.param(x, marks=pytest.mark.slow) for x in ("sparse", "kimi_linear", "granitemoehybrid"))]
)
CLOSE = TOLERANCE[torch.float32]


def plain_model(name):
    if name in OURS:
        return make_model(torch.float32, mixers=OURS[name], num_hidden_layers=len(OURS[name]))
    return stock_model(name)


def loaded(name, folder, quantization):
    """The quantized model, and the plain one that it came from."""
    (plain := plain_model(name)).save_pretrained(folder)
    model = AutoModelForCausalLM.from_pretrained(
        folder, quantization_config=quantization, dtype=torch.float32, device_map=DEVICE
    )
    return model if name in OURS else patch(model), plain


@torch.no_grad()
def assert_equals_its_dequantized_copy(model, plain, dequantized):
    """Gives `plain` the weights that `model` stands for."""
    tokens = make_tokens(2, 9)
    unrounded = plain(tokens).logits
    for path, module in plain.named_modules():
        if isinstance(module, torch.nn.Linear) and path != "lm_head":
            module.weight.copy_(dequantized(model.get_submodule(path)))
    expected = plain(tokens).logits
    assert relative_error(unrounded, expected) > 10 * CLOSE
    assert_close(model(tokens).logits, expected, CLOSE)
    generated = model.generate(tokens, max_new_tokens=10, eos_token_id=None)
    assert torch.equal(generated, greedy_by_full_passes(plain, tokens, 10))


def from_4_bits(layer):
    assert isinstance(layer, Linear4bit)
    return dequantize_4bit(layer.weight.data, layer.weight.quant_state)


def with_lora(model):
    torch.manual_seed(0)
    return get_peft_model(model, LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)).train()


@every_model
def test_4_bit_lora_has_the_gradients_of_the_dequantized_model_and_learns(name, tmp_path):
    options = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.float32)
    model, plain = loaded(name, tmp_path, options)
    for layer in model.modules():
        if isinstance(layer, Linear4bit):
            layer.support_avx512bf16_for_cpu = False  # that kernel takes no narrow layers; the next test has it
    assert_equals_its_dequantized_copy(model, plain, from_4_bits)

    model, plain = with_lora(prepare_model_for_kbit_training(model)), with_lora(plain)
    tokens = make_tokens(2, 140 if name == "sparse" else 12)  # a whole block for each compressor
    adapters = {key: x for key, x in model.named_parameters() if x.requires_grad}
    assert not plain.load_state_dict(adapters, strict=False).unexpected_keys
    optimizer, losses = torch.optim.Adam(adapters.values(), lr=0.01), []
    for step in range(6):
        optimizer.zero_grad()
        losses.append(model(tokens, labels=tokens).loss)
        losses[-1].backward()
        if not step:
            assert [key for key, x in adapters.items() if not x.grad.any()] == []
            actual = torch.cat([x.grad.flatten() for x in adapters.values()])
            assert_close(actual, gradients(plain, plain(tokens, labels=tokens).loss), CLOSE)
        optimizer.step()
    assert losses[-1] < 0.9 * losses[0]


@torch.no_grad()
def test_4_bit_inference_in_bfloat16_without_the_narrow_gates(tmp_path):
    """The options of docs/other-libraries.md."""
    mixers = ["gla", {"type": "gated_delta", "head_dim": 16}, "cascade"]
    plain = make_model(torch.bfloat16, mixers=mixers, num_hidden_layers=3, intermediate_size=64, initializer_range=0.1)
    plain.save_pretrained(tmp_path)
    skipped, tokens = ["lm_head", "gk_proj.0", "gk_proj.1", "a_proj", "b_proj"], make_tokens(2, 9)
    options = BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype="bfloat16", llm_int8_skip_modules=skipped
    )
    model = AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=options, device_map=DEVICE)
    for path, layer in model.named_modules():
        if isinstance(layer, torch.nn.Linear) and not path.endswith(tuple(skipped)):
            plain.get_submodule(path).weight.copy_(from_4_bits(layer))
    output = model.generate(tokens, max_new_tokens=10, return_dict_in_generate=True, output_logits=True)
    rounded, exact = (plain.to(x)(output.sequences).logits[:, 8:-1] for x in (torch.bfloat16, torch.float64))
    assert_close(torch.stack(output.logits, 1), exact, 2 * relative_error(rounded, exact))


@every_model
def test_int8_weights_from_loading_give_the_dequantized_model(name, tmp_path):
    model, plain = loaded(name, tmp_path, TorchAoConfig(Int8WeightOnlyConfig()))
    assert_equals_its_dequantized_copy(model, plain, lambda layer: layer.weight.dequantize())


@pytest.mark.parametrize("name", QUICK)
def test_a_model_that_has_run_can_be_quantized_in_place_with_its_head(name):
    plain, model, tokens = plain_model(name), plain_model(name), make_tokens(2, 9)
    model.load_state_dict(plain.state_dict())
    model = model if name in OURS else patch(model)
    model(tokens, labels=tokens)
    quantize_(model, Int8WeightOnlyConfig())
    plain.lm_head.weight.data = model.lm_head.weight.dequantize()
    assert_equals_its_dequantized_copy(model, plain, lambda layer: layer.weight.dequantize())
    assert_close(model(tokens, labels=tokens, return_logits=False).loss, plain(tokens, labels=tokens).loss, CLOSE)
