import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from fla_layers import FLAConfig, FLAForCausalLM
from tests.helpers import DEVICE, TOLERANCE

EXACT = TOLERANCE[torch.float64]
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
with_and_without_softmax = pytest.mark.parametrize("mixers", [["gla"], HYBRID], ids=["gla", "hybrid"])
every_model = pytest.mark.parametrize("mixers", [["gla"], HYBRID, SOFTMAX], ids=["gla", "hybrid", "softmax"])


def make_model(dtype=torch.float64, **options):
    return FLAForCausalLM(FLAConfig(**TINY | options)).to(DEVICE, dtype).eval()


def make_tokens(batch, time):
    return torch.randint(1, VOCAB_SIZE, (batch, time)).to(DEVICE)


def gradients(model, loss):
    return torch.cat([gradient.flatten() for gradient in torch.autograd.grad(loss, list(model.parameters()))])


def run_python(source, *arguments, **environment):
    """Runs `source` in a fresh process and fails with its output if it does."""
    result = subprocess.run(
        [sys.executable, "-c", source, *map(str, arguments)],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"HF_HUB_OFFLINE": "1"} | environment,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr
