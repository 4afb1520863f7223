from itertools import pairwise

import pytest
import torch

from fla_layers.models.shared_prefix import tree as tree_module
from fla_layers.models.shared_prefix.tree import MAX_SHARED_LEVELS, find_tree
from tests.models.shared_prefix.support import distinct_prefixes, left_padded, random_rows


def tree_of(rows):
    input_ids, mask = left_padded(rows)
    return find_tree(input_ids, mask.bool())


def paths(tree):
    """The tokens, by their places in the tree, that the levels give each row."""
    slots = list(range(len(tree.tokens))) if tree.spread is None else tree.spread.tolist()
    sequences = [[]]
    for level in tree.levels:
        pieces = [slots[start:stop] for start, stop in pairwise(level.cu_seqlens.tolist())]
        sequences = [sequences[parent] + piece for parent, piece in zip(level.parents, pieces, strict=True)]
        slots = slots[level.size :]
    assert slots == []
    return [sequences[leaf] for leaf in tree.leaves]


@pytest.mark.parametrize("min_saved", [1, 8, 1000])
def test_the_levels_spell_each_row_from_one_token_for_each_prefix(monkeypatch, min_saved):
    monkeypatch.setattr(tree_module, "MIN_SAVED_TOKENS", min_saved)
    for seed in range(60):
        rows = [[7] * (seed % 4) + row for row in random_rows(seed, count=1 + seed % 30)]
        mask = torch.zeros(len(rows), 2 + max(map(len, rows)), dtype=torch.bool)
        for row, row_mask in zip(rows, mask, strict=True):
            row_mask[torch.randperm(len(row_mask))[: len(row)]] = True
        input_ids = torch.randint(-5, 50, mask.shape).masked_scatter(mask, torch.tensor([t for r in rows for t in r]))
        tree = find_tree(input_ids, mask)

        assert len(tree.tokens) == len(distinct_prefixes(rows))
        assert (tree.places[~mask] == -1).all()
        for row, path, index in zip(rows, paths(tree), tree.places, strict=True):
            assert tree.tokens[path].tolist() == row
            assert tree.positions[path].tolist() == list(range(len(row)))
            assert index[index >= 0].tolist() == path
        if tree.spread is not None:
            assert tree.spread[tree.collect].tolist() == list(range(len(tree.tokens)))


@pytest.mark.parametrize(
    ("rows", "sizes"),
    [
        ([[1, 2, 3]], [3]),
        ([[1, 2, 3]] * 3, [3]),
        ([[1, 2], [3], [4, 2]], [5]),
        ([[1, 2, 3], [1, 2]], [2, 1]),
        ([[1, 2, 3, 4], [9], [1, 5], [1, 2, 3, 6, 7]], [1, 2, 5]),
    ],
)
def test_level_sizes(every_prefix_a_level, rows, sizes):
    tree = tree_of(rows)
    assert [level.size for level in tree.levels] == sizes
    assert tree.spread is None


def test_a_word_that_two_questions_share_is_not_worth_a_level():
    tree = tree_of([[1] * 100 + question for question in ([2, 3], [2, 4], [5])])
    assert [level.size for level in tree.levels] == [100, 5]
    assert len(tree.tokens) == 104


def test_a_very_deep_tree_gets_few_levels_and_keeps_most_of_its_sharing():
    count = 1500  # deeper than Python may recurse
    input_ids = torch.ones(count, count, dtype=torch.long).tril()
    tree = find_tree(input_ids, input_ids.bool())
    assert len(tree.tokens) == count
    assert len(tree.levels) <= MAX_SHARED_LEVELS + 1
    assert len(tree.spread) < input_ids.sum() / MAX_SHARED_LEVELS
