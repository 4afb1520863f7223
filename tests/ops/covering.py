"""A few combinations of parameters, where their full product would take too long."""

from collections import Counter
from itertools import combinations, product

import pytest


def covering(count, **axes):
    """Parametrizes with `count` combinations that have every value, and spread over the pairs of values."""
    candidates, uses, rows = list(product(*(range(len(values)) for values in axes.values()))), Counter(), []

    def repeats(row):
        return sum(uses[x] ** 2 for x in enumerate(row)), sum(uses[x] for x in combinations(enumerate(row), 2))

    assert count >= max(map(len, axes.values())), "too few combinations to have every value"
    for _ in range(count):
        candidates.remove(row := min(candidates, key=repeats))
        uses.update([*enumerate(row), *combinations(enumerate(row), 2)])
        rows.append([values[index] for values, index in zip(axes.values(), row, strict=True)])
    return pytest.mark.parametrize(list(axes), rows, ids=str)
