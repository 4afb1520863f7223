"""Hugging Face models. Importing this package registers them with the Auto classes."""

from transformers import AutoConfig, AutoModel, AutoModelForCausalLM

from fla_layers.models.cache import FLACache
from fla_layers.models.causal_lm import FLAForCausalLM
from fla_layers.models.config import FLAConfig
from fla_layers.models.decoder import FLAModel
from fla_layers.models.shared_prefix import shared_prefix_generate

__all__ = ["FLACache", "FLAConfig", "FLAForCausalLM", "FLAModel", "shared_prefix_generate"]

AutoConfig.register(FLAConfig.model_type, FLAConfig)
AutoModel.register(FLAConfig, FLAModel)
AutoModelForCausalLM.register(FLAConfig, FLAForCausalLM)
