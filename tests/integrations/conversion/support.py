from copy import deepcopy

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.helpers import DEVICE, TOLERANCE
from tests.integrations.support import Oracle, _InFloat64, stock_model

EXACT = TOLERANCE[torch.float64]
# At these lengths, some pairs keep their rate, some are slowed in part and some in full.
LLAMA3 = dict(
    rope_type="llama3", rope_theta=100.0, factor=8.0, original_max_position_embeddings=32, low_freq_factor=1.0,
    high_freq_factor=4.0,
)  # fmt: skip
YARN = dict(rope_type="yarn", rope_theta=100.0, factor=4.0, original_max_position_embeddings=32)


def source_model(name, dtype=torch.float64, **options):
    model = stock_model(name, **options)
    for weight in model.parameters():  # `to` would round the rotary frequencies too
        weight.data = weight.data.to(dtype)
    return model


def oracle_of(source):
    """With rotary frequencies that transformers has computed in float64."""
    oracle = Oracle(source)
    decoder = oracle.model.model
    with _InFloat64():
        decoder.rotary_emb = type(decoder.rotary_emb)(deepcopy(source.config)).to(source.device)
    return oracle


def smollm2_and_text():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    text = "The lighthouse was built in 1871 from grey granite. Its first keeper lived there with two goats and a dog."
    input_ids = AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids
    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(DEVICE), input_ids.to(DEVICE)
