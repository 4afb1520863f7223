"""Each of the first blocks states a key's value. Questions follow, each naming a key."""

import pytest
import torch
from torch.nn import functional as F

from fla_layers import CompressedSparseAttention, MiniMaxSparseAttention
from tests.helpers import DEVICE
from tests.layers.sparse.support import indexed_kinds

KEYS, VALUES, BLOCK, QUESTIONS, WIDTH = 12, 8, 4, 12, 32
DENSE_STEPS, SPARSE_STEPS = 120, 40
LAYERS = {
    "csa": lambda: CompressedSparseAttention(WIDTH, num_heads=2, block_size=BLOCK, top_k=1, window=2, rotary_dim=0),
    "msa": lambda: MiniMaxSparseAttention(WIDTH, num_heads=2, block_size=BLOCK, top_k=2, rotary_dim=0),
}


def make_task(batch):
    """One-hot inputs, the answers, and where each answer is stated."""
    keys, values = torch.rand(batch, KEYS).argsort(), torch.randint(VALUES, (batch, KEYS))
    places = torch.arange(KEYS) * BLOCK + torch.randint(BLOCK, (batch, KEYS))
    asked = torch.randint(KEYS, (batch, QUESTIONS))
    x = 0.1 * torch.randn(batch, KEYS * BLOCK + QUESTIONS, WIDTH)
    x[torch.arange(batch)[:, None], places] += F.one_hot(keys, WIDTH) + F.one_hot(KEYS + values, WIDTH)
    x[:, -QUESTIONS:] += F.one_hot(KEYS + VALUES + keys.gather(1, asked), WIDTH)
    return x.to(DEVICE), values.gather(1, asked).to(DEVICE), places.gather(1, asked).to(DEVICE)


def rates(layer):
    """How often the last question sees its statement, which shows in the gradient, and how often it is answered."""
    x, answers, places = make_task(256)
    logits = layer.eval()(x.requires_grad_())[:, -1, :VALUES]
    reached = torch.autograd.grad(logits.sum(), x)[0].any(-1).gather(1, places[:, -1:])
    return reached.float().mean().item(), (logits.argmax(-1) == answers[:, -1]).float().mean().item()


def train(layer):
    optimizer = torch.optim.Adam(layer.train().parameters(), 1e-2)
    for step in range(DENSE_STEPS + SPARSE_STEPS):
        layer.dense_warmup = step < DENSE_STEPS
        x, answers, _ = make_task(16)
        output, indexer_loss = layer(x, return_indexer_loss=True)
        (F.cross_entropy(output[:, -QUESTIONS:, :VALUES].mT, answers) + indexer_loss).backward()
        optimizer.step()
        optimizer.zero_grad()


def rates_trained_and_with_the_untrained_indexer(kind):
    layer = LAYERS[kind]().to(DEVICE)
    untrained = {name: weight.clone() for name, weight in layer.state_dict().items() if "indexer" in name}
    train(layer)
    trained = rates(layer)
    layer.load_state_dict(untrained, strict=False)
    return trained, rates(layer)


@indexed_kinds
@pytest.mark.slow_if(lambda kind: kind == "csa")  # its gradients are checked against the definition anyway
def test_a_trained_indexer_finds_the_block_with_the_answer(kind):
    (found, answered), (found_by_chance, answered_by_chance) = rates_trained_and_with_the_untrained_indexer(kind)
    assert found > 0.8 and answered > 0.8
    assert found_by_chance < 0.3 and answered_by_chance < 0.4
