"""Hugging Face models. Importing this package registers them with the Auto classes."""

from transformers import AutoConfig, AutoModel, AutoModelForCausalLM

from fla_layers.models.cache import FLACache
from fla_layers.models.causal_lm import FLAForCausalLM
from fla_layers.models.config import FLAConfig
from fla_layers.models.decoder import FLAModel

__all__ = ["FLACache", "FLAConfig", "FLAForCausalLM", "FLAModel"]

AutoConfig.register(FLAConfig.model_type, FLAConfig)
AutoModel.register(FLAConfig, FLAModel)
AutoModelForCausalLM.register(FLAConfig, FLAForCausalLM)
