"""Opens checkpoints of flash-linear-attention (fla), which need not be installed."""

from fla_layers.models.fla_checkpoint.load import is_fla_checkpoint, load_fla_checkpoint

__all__ = ["is_fla_checkpoint", "load_fla_checkpoint"]
