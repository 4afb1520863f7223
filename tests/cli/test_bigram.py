import math

import pytest
import torch

from fla_layers.cli.bigram import bigram_loss, bigram_probabilities
from fla_layers.cli.data.windows import Windows, split_into_windows


def test_every_row_is_a_distribution_without_zeros():
    probabilities = bigram_probabilities(torch.tensor([0, 1, 0, 1, 2]), vocab_size=5)
    assert probabilities.min() > 0
    torch.testing.assert_close(probabilities.sum(dim=1), torch.ones(5, dtype=torch.float64))


def test_only_the_predicted_tokens_of_held_out_windows_are_scored():
    training = Windows(torch.tensor([0, 1, 0, 1]), starts=[0], length=4)
    held_out = Windows(torch.tensor([0, 1, 1, 0]), starts=[0], length=3)
    # Both unigrams are 1/2, so P(1|0) = (2 + 1/2) / 3 and P(1|1) = (0 + 1/2) / 2.
    assert bigram_loss(training, held_out, 2) == pytest.approx(-(math.log(5 / 6) + math.log(1 / 4)) / 2)


def test_smoothing_does_not_handicap_the_baseline():
    walk = torch.randint(1, 3, (40_000,)).cumsum(0) % 50  # one bit per step
    assert bigram_loss(*split_into_windows(walk, 64), vocab_size=257) == pytest.approx(math.log(2), abs=0.01)
