import random
from collections import Counter

import numpy as np
import pytest

from fla_layers.cli.console import CommandError
from fla_layers.cli.data.token_file import SEPARATOR, TokenFile
from fla_layers.cli.data.windows import (
    MAX_HELD_OUT_TOKENS,
    OrderedSamples,
    Packer,
    ShuffledSamples,
    shuffled,
    split_into_windows,
)
from tests.cli.support import token_file

START, END = 90_000, 90_001


def samples_of(dataset):
    return [dataset[index] for index in range(len(dataset))]


@pytest.mark.parametrize("vocab_size", [257, 2**16 - 1, 2**16, 300_000])
def test_the_lowest_and_highest_ids_come_back_from_disk(tmp_path, vocab_size):
    file = token_file(tmp_path, [[0, vocab_size - 1], [7]], vocab_size)
    assert file.read(0, file.count).tolist() == [SEPARATOR, 0, vocab_size - 1, SEPARATOR, 7, SEPARATOR]
    assert file.is_on_disk()


def test_a_limit_ends_an_endless_stream(tmp_path):
    file = token_file(tmp_path, iter(lambda: [1, 2, 3], None), limit=7)
    assert file.read(0, file.count).tolist() == [SEPARATOR, 1, 2, 3, SEPARATOR, 1, 2]


def test_a_file_that_shrinks_is_noticed(tmp_path):
    file = token_file(tmp_path, [range(50)])
    file.path.write_bytes(file.path.read_bytes()[:60])
    assert not file.is_on_disk()
    with pytest.raises(CommandError, match="cut short"):
        file.read(20, 40)


@pytest.mark.parametrize("count", [40, 41, 1000, 4999])
@pytest.mark.parametrize("length", [2, 16, 2048])
def test_every_token_is_predicted_once_on_its_side_of_the_split(tmp_path, count, length):
    parts = split_into_windows(token_file(tmp_path, [range(count - 1)]), length)
    batches = [Packer(START, END)(samples_of(OrderedSamples(part, 3))) for part in parts]
    training, held_out = (batch["shift_labels"][batch["shift_labels"] != -100].tolist() for batch in batches)
    assert training + held_out == [*range(count - 1), END]
    assert len(held_out) == count // 20
    assert batches[0]["input_ids"].shape[1] == min(length, len(training))


def test_a_large_corpus_holds_out_a_bounded_part(tmp_path):
    _, held_out = split_into_windows(TokenFile(tmp_path, 30 * MAX_HELD_OUT_TOKENS, "<u2", ""), 2048)
    assert held_out.tokens == MAX_HELD_OUT_TOKENS


def test_a_document_has_its_own_start_end_and_boundaries_and_an_end_token_in_it_splits_nothing():
    batch = Packer(START, END)([np.array([5, SEPARATOR, 6, END, 7]), np.array([SEPARATOR, 8, SEPARATOR]), np.empty(0)])
    assert batch["input_ids"][0].tolist() == [5, START, 6, END]
    assert batch["input_ids"][1, :2].tolist() == [START, 8]
    assert batch["shift_labels"].tolist() == [[END, 6, END, 7], [8, END, -100, -100], [-100] * 4]
    assert batch["cu_seqlens"].tolist() == [0, 1, 4, 8, 12]
    assert "cu_seqlens" not in Packer(START, END)([np.array([SEPARATOR, 8, SEPARATOR])])


@pytest.mark.parametrize("seed", range(12))
def test_no_window_comes_twice_in_an_epoch_and_all_come_in_time(tmp_path, seed):
    choose = random.Random(seed).randrange
    windows, _ = split_into_windows(token_file(tmp_path, [range(choose(40, 200))]), 10)
    samples = ShuffledSamples(windows, per_step=choose(1, 24), steps=60, seed=seed)
    firsts = [window[0] if len(window) else None for window in samples_of(samples)]
    per_epoch = samples.steps_per_epoch * samples.per_step
    epochs = [firsts[start : start + per_epoch] for start in range(0, len(firsts) - per_epoch + 1, per_epoch)]
    for epoch in epochs:
        assert len(set(epoch) - {None}) == len(epoch) - epoch.count(None) == min(per_epoch, len(windows))
    assert len(set(firsts) - {None}) == len(windows)
    assert len(set(map(tuple, epochs))) > 1


@pytest.mark.parametrize("count", [1, 2, 3, 64, 65, 1000])
def test_a_shuffle_is_a_permutation(count):
    assert sorted(shuffled(index, count, "seed") for index in range(count)) == list(range(count))


def test_a_shuffle_is_even_over_seeds_and_over_places():
    over_seeds = Counter(shuffled(0, 10, str(seed)) for seed in range(2000))
    over_places = Counter(shuffled(index, 10**12, "seed") // 10**11 for index in range(2000))
    for counts in (over_seeds, over_places):
        assert len(counts) == 10 and all(150 < count < 250 for count in counts.values())
