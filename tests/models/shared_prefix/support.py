import random
from contextlib import contextmanager

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from fla_layers import shared_prefix_generate
from tests.helpers import DEVICE, TOLERANCE, assert_close
from tests.models.support import VOCAB_SIZE, make_model

# Large weights make the context matter.
LLAMA_STYLE = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 64,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "initializer_range": 0.2,
    "pad_token_id": 0,
    "bos_token_id": None,
    "eos_token_id": None,
}


def llama_style(model_type="llama", **options):
    options = LLAMA_STYLE | options  # ... leaves one out
    config = AutoConfig.for_model(model_type, **{name: value for name, value in options.items() if value is not ...})
    return AutoModelForCausalLM.from_config(config).to(DEVICE).eval()


def ours(**options):
    return make_model(torch.float32, **{"eos_token_id": None} | options)


def random_rows(seed, count=7, longest_piece=9):
    """Each row continues a prefix of an earlier one: none of it or all of it, by nothing or by some tokens."""
    draw = random.Random(seed)
    rows = [[]]
    while len(rows) <= count:
        stem = draw.choice(rows)
        stem = stem[: draw.choice([len(stem), draw.randint(0, len(stem))])]
        row = stem + [draw.randrange(1, VOCAB_SIZE) for _ in range(draw.choice([0, 1, longest_piece, longest_piece]))]
        rows += [row] if row else []
    return draw.sample(rows[1:], count)


def left_padded(rows):
    width = max(map(len, rows))
    input_ids = torch.tensor([[0] * (width - len(row)) + row for row in rows], device=DEVICE)
    return input_ids, (input_ids != 0).long()


def distinct_prefixes(rows):
    return {tuple(row[:length]) for row in rows for length in range(1, len(row) + 1)}


@contextmanager
def counting_tokens(module):
    """The number of tokens in each call of `module`."""
    counts = []
    with module.register_forward_pre_hook(lambda _, args: counts.append(args[0].shape[:2].numel())):
        yield counts


def assert_same_as_generate(model, input_ids, attention_mask, **options):
    options = {"max_new_tokens": 4, "return_dict_in_generate": True, "output_logits": True} | options
    torch.manual_seed(1)
    actual = shared_prefix_generate(model, input_ids, attention_mask, **options)
    torch.manual_seed(1)
    expected = model.generate(input_ids=input_ids, attention_mask=attention_mask, **options)
    assert type(actual) is type(expected) and list(actual) == list(expected)
    assert actual.sequences.tolist() == expected.sequences.tolist()
    assert_close(torch.stack(actual.logits), torch.stack(expected.logits), TOLERANCE[torch.float32], "logits")
    return actual, expected
