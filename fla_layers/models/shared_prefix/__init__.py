"""Runs a padded batch as the tree of its shared prefixes, so that each shared token is computed once."""

from fla_layers.models.shared_prefix.generate import shared_prefix_generate
from fla_layers.models.shared_prefix.logprobs import shared_prefix_logprobs
from fla_layers.models.shared_prefix.refusals import CannotSharePrefixes

__all__ = ["CannotSharePrefixes", "shared_prefix_generate", "shared_prefix_logprobs"]
