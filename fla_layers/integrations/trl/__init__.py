"""TRL's GRPO and DPO trainers, computing once the prompt that completions share."""

from importlib.util import find_spec

if find_spec("trl") is None:
    raise ModuleNotFoundError("these trainers need TRL: pip install 'fla-layers[trl]'", name="trl")

from fla_layers.integrations.trl.dpo import SharedPrefixDPOTrainer
from fla_layers.integrations.trl.grpo import SharedPrefixGRPOTrainer

__all__ = ["SharedPrefixDPOTrainer", "SharedPrefixGRPOTrainer"]
