"""The tree of shared prefixes: how it is found, walked and kept between calls."""

from fla_layers.models.shared_prefix.errors import CannotSharePrefixes
from fla_layers.models.shared_prefix.prefix_cache import PrefixCache

__all__ = ["CannotSharePrefixes", "PrefixCache"]
