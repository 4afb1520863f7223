import random
from contextlib import ExitStack, contextmanager

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from fla_layers import shared_prefix_generate, shared_prefix_logprobs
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


MODELS = {
    "gla": lambda: ours(use_short_conv=False),
    "gla with convolution": ours,
    "hybrid": lambda: ours(mixers=["gla", "cascade"]),
    "hybrid with window": lambda: ours(mixers=[{"type": "cascade", "window": 5}, "gla"]),
    "llama": llama_style,
    "qwen2": lambda: llama_style("qwen2"),
    "qwen3": lambda: llama_style("qwen3"),
    "mistral with window": lambda: llama_style("mistral", sliding_window=5),
    "mixed windows": lambda: llama_style("qwen2", use_sliding_window=True, sliding_window=5, max_window_layers=1),
    "own scale": lambda: llama_style("granite", attention_multiplier=0.1),
}
both_kinds = pytest.mark.parametrize("name", ["hybrid", "llama"])
STEM = [*range(1, 10)]
SHAPES_OF_TREES = [
    pytest.param([STEM], id="one row"),
    pytest.param([[7]], id="one token"),
    pytest.param([STEM] * 3, id="identical"),
    pytest.param([[3], [2], [1]], id="a token each"),
    pytest.param([STEM[2:], STEM, STEM[1:]], id="nothing shared"),
    pytest.param([STEM, STEM[:4], STEM[:1]], id="prefixes of each other"),
    pytest.param([[*STEM[:length], 20] for length in range(10)], id="deeper than the levels"),
    pytest.param(random_rows(9, count=12), id="random"),
]


def left_padded(rows):
    width = max(map(len, rows))
    input_ids = torch.tensor([[0] * (width - len(row)) + row for row in rows], device=DEVICE)
    return input_ids, (input_ids != 0).long()


def distinct_prefixes(rows):
    return {tuple(row[:length]) for row in rows for length in range(1, len(row) + 1)}


@contextmanager
def counting_tokens(*modules):
    """The number of tokens in each call of one of `modules`."""
    counts = []
    with ExitStack() as hooks:
        for module in modules:
            hooks.enter_context(module.register_forward_pre_hook(lambda _, x: counts.append(x[0].shape[:2].numel())))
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


def plain_logprobs(model, input_ids, mask, temperature=1.0):
    """For padding at the ends of the rows."""
    logits = model(input_ids=input_ids, attention_mask=mask, position_ids=(mask.cumsum(1) - 1).clamp_min(0)).logits
    logits = logits[:, :-1].to(torch.promote_types(logits.dtype, torch.float32)) / temperature
    return logits.log_softmax(2).gather(2, input_ids[:, 1:, None])[..., 0] * (mask[:, 1:] * mask[:, :-1])


def named_gradients(model, loss):
    weights = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    return dict(zip(weights, torch.autograd.grad(loss, list(weights.values())), strict=True))


def assert_same_as_plain_batch(model, input_ids, mask, **options):
    """Log-probabilities, and each weight's gradient for another weighting of every row and column."""
    actual, expected = shared_prefix_logprobs(model, input_ids, mask, **options), plain_logprobs(model, input_ids, mask)
    assert_close(actual, expected, TOLERANCE[torch.float32], "logprobs")
    upstream = torch.randn_like(actual)
    found, wanted = (named_gradients(model, (result * upstream).sum()) for result in (actual, expected))
    for name, gradient in found.items():
        assert_close(gradient, wanted[name], TOLERANCE[torch.float32], name)
