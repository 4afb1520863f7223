import pytest

from fla_layers.models.shared_prefix import tree


@pytest.fixture
def every_prefix_a_level(monkeypatch):
    """Otherwise prefixes as short as the tests' would be repeated for the mixers."""
    monkeypatch.setattr(tree, "MIN_SAVED_TOKENS", 1)
