import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from transformers import TrainingArguments

from fla_layers import FLAConfig, FLAForCausalLM
from tests.helpers import DEVICE, TOLERANCE, assert_close
from tests.layers.support import STEPPED

EXACT = TOLERANCE[torch.float64]
# transformers computes the loss in float32, whatever the model's dtype.
LOSS = TOLERANCE[torch.float32]
VOCAB_SIZE = 50
# The head sizes of the layer tests, so that no new kernel is compiled. Large weights make the context matter.
TINY = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "intermediate_size": 48,
    "initializer_range": 0.2,
    "use_short_conv": True,
    "pad_token_id": 0,
}
HYBRID = ["gla", "cascade"]
SOFTMAX = [{"type": "cascade", "window": 4, "num_kv_heads": 2, "qkv_bias": True}, "cascade"]
STEPPED_MIXERS = [{"type": name, **options} for name, (_, options) in STEPPED.items()]
ALL_STEPPED = {"mixers": [*STEPPED_MIXERS, "cascade"], "num_hidden_layers": 4}
SPARSE_MIXERS = {
    "na": {"type": "neighborhood", "kernel_size": 3, "dilation": 2},
    "hca": {"type": "heavily_compressed", "block_size": 4, "window": 3, "o_groups": 2},
    "csa": {"type": "compressed_sparse", "block_size": 4, "window": 3, "top_k": 2},
    "msa": {"type": "minimax_sparse", "block_size": 4, "top_k": 2, "num_kv_heads": 2},
}
ALL_SPARSE = {"mixers": list(SPARSE_MIXERS.values()), "num_hidden_layers": 4}
with_and_without_softmax = pytest.mark.parametrize("mixers", [["gla"], HYBRID], ids=["gla", "hybrid"])
every_model = pytest.mark.parametrize("mixers", [["gla"], HYBRID, SOFTMAX], ids=["gla", "hybrid", "softmax"])


def make_model(dtype=torch.float64, kind=FLAForCausalLM, **options):
    return kind(FLAConfig(**TINY | options)).to(DEVICE, dtype).eval()


def make_tokens(batch, time):
    return torch.randint(1, VOCAB_SIZE, (batch, time)).to(DEVICE)


@torch.no_grad()
def greedy_by_full_passes(model, tokens, new_tokens):
    for _ in range(new_tokens):
        tokens = torch.cat([tokens, model(tokens, use_cache=False).logits[:, -1:].argmax(-1)], 1)
    return tokens


def left_padded(batch, time):
    tokens = make_tokens(batch, time)
    tokens[0, :4] = 0
    return {"input_ids": tokens, "attention_mask": (tokens != 0).long()}


def separate_loss(model, documents):
    """The mean next-token loss, with each document run alone."""
    logits = torch.cat([model(document[None], use_cache=False).logits[0, :-1] for document in documents])
    return torch.nn.functional.cross_entropy(logits, torch.cat([document[1:] for document in documents]))


def one_plain_step(folder, arguments=TrainingArguments, **options):
    """Arguments for a trainer's step that subtracts the gradient from the weights."""
    step = {"max_steps": 1, "optim": "sgd", "learning_rate": 1.0, "max_grad_norm": 0.0}
    quiet = {"save_strategy": "no", "report_to": [], "disable_tqdm": True, "dataloader_pin_memory": False}
    return arguments(str(folder), **step | quiet | options)


def assert_step_follows(trainer, loss):
    """The trainer reports `loss`, and moves the trainable weights by its gradient."""
    expected, before = gradients(trainer.model, loss), trainable_weights(trainer.model)
    assert trainer.train().training_loss == pytest.approx(loss.item(), rel=LOSS)
    assert_close(before - trainable_weights(trainer.model), expected, LOSS)


def trainable_weights(model):
    return torch.cat([weight.detach().flatten() for weight in model.parameters() if weight.requires_grad])


def gradients(model, loss):
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    return torch.cat([gradient.flatten() for gradient in torch.autograd.grad(loss, weights)])


def run_python(source, *arguments, **environment):
    """Runs `source` in a fresh process and fails with its output if it does."""
    if DEVICE == "cpu":  # collecting garbage among torch's modules and taking them apart is a third of the time
        source = f"import gc; gc.disable()\n{source}\nimport os; os._exit(0)"
    result = subprocess.run(
        [sys.executable, "-c", source, *map(str, arguments)],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"HF_HUB_OFFLINE": "1"} | environment,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr
