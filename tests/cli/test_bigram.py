import math

import numpy as np
import pytest

from fla_layers.cli.data.examples import Example
from fla_layers.cli.data.token_file import add_index, write_record_file
from fla_layers.cli.data.windows import Windows, split_into_windows
from scripts.demo import bigram_loss, bigram_probabilities
from tests.cli.support import token_file


def test_every_row_is_a_distribution_without_zeros():
    probabilities = bigram_probabilities(np.array([0, 1, 0, 1, 2]), *np.indices((5, 5)), size=5)
    assert probabilities.min() > 0
    assert probabilities.sum(axis=1) == pytest.approx(np.ones(5))


def test_only_the_predicted_tokens_of_the_held_out_part_are_scored(tmp_path):
    file = token_file(tmp_path, [[0, 1, 0, 1, 0, 1, 1, 0]])
    training, held_out = Windows(file, start=1, tokens=3, length=2), Windows(file, start=5, tokens=2, length=2)
    # With the separator there are three ids, and the unigram of 1 is 3/7.
    expected = -(math.log((2 + 3 / 7) / 3) + math.log((0 + 3 / 7) / 2)) / 2
    assert bigram_loss(training, held_out, 2) == pytest.approx(expected)


def test_of_records_only_the_labels_are_scored(tmp_path):
    examples = [Example(np.array([0, 1, 0]), np.array([-100, 1, -100]))] * 2
    file = add_index(write_record_file(tmp_path / "tokens", examples, 2, None), 8, packs=True)
    # In the training part, 0 is followed by 1 and by the separator, and the unigram of 1 is 2/8.
    assert bigram_loss(*split_into_windows(file, 8), 2) == pytest.approx(-math.log((1 + 2 * 2 / 8) / 4))


def test_smoothing_does_not_handicap_the_baseline(tmp_path):
    walk = np.random.default_rng(0).integers(1, 3, 80_000).cumsum() % 50  # one bit per step
    parts = split_into_windows(token_file(tmp_path, [walk]), 64)
    assert bigram_loss(*parts, vocab_size=257) == pytest.approx(math.log(2), abs=0.01)
