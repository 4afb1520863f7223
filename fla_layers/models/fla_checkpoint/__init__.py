"""Opens checkpoints and configs of flash-linear-attention (fla), which need not be installed."""

from fla_layers.models.fla_checkpoint.configs import from_fla_config
from fla_layers.models.fla_checkpoint.load import is_fla_checkpoint, load_fla_checkpoint

__all__ = ["from_fla_config", "is_fla_checkpoint", "load_fla_checkpoint"]
