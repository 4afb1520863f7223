"""Other libraries' models and trainers. No other package knows their private names."""

from fla_layers.integrations.patching.api import patch, unpatch

__all__ = ["patch", "unpatch"]
