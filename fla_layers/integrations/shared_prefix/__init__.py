"""Runs a padded batch as the tree of its shared prefixes, in this package's models and in transformers'."""

from fla_layers.integrations.shared_prefix.generate import shared_prefix_generate
from fla_layers.integrations.shared_prefix.logprobs import shared_prefix_logprobs

__all__ = ["shared_prefix_generate", "shared_prefix_logprobs"]
