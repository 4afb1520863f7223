"""Other libraries' models and trainers. No other package knows their private names."""

from fla_layers.integrations.conversion.api import convert_model
from fla_layers.integrations.patching.api import patch, unpatch
from fla_layers.integrations.shared_prefix import shared_prefix_generate, shared_prefix_logprobs

__all__ = ["convert_model", "patch", "shared_prefix_generate", "shared_prefix_logprobs", "unpatch"]
